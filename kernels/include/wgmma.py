"""CUDA text for `wgmma` wrappers, whose operand lists grow with the tile width and cannot be templated."""

from __future__ import annotations


def _wrapper(name: str, width: int, opcode: str, flags: str, sparse: bool, held: bool = False) -> str:
    count = width // 2
    inputs = {"const u32* a": ", ".join(f'"r"(a[{i}])' for i in range(4))} if held else {"u64 a": '"l"(a)'}
    inputs |= {"u64 b": '"l"(b)'} | ({"u32 meta": '"r"(meta)'} if sparse else {})
    sums = ", ".join(f"%{i}" for i in range(count))
    *numbers, add = (f"%{count + i}" for i in range(len(inputs) + 3 * held + 1))
    operands = ", ".join([f"{{{', '.join(numbers[:4])}}}", *numbers[4:]] if held else numbers)
    outputs = ", ".join(f'"+r"(d[{i}])' for i in range(count))
    return f"""
DEVICE void {name}(u32 (&d)[{count}], {", ".join(inputs)}, bool add) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, {add}, 0;"
                 " wgmma.mma_async.{opcode}"
                 " {{{sums}}}, {operands}, {flags}; }}"
                 : {outputs} : {", ".join(inputs.values())}, "r"((u32)add));
}}"""


def wgmma_wrapper(name: str, width: int, operand: str) -> str:
    """`name(u32 (&d)[width / 2], u64 a, u64 b, bool add)`: d = a b^T (+ d) over 32 bytes of K, for 64 rows.

    `operand` is "s8", "bf16" or "f16". Float sums are kept in the same untyped registers as integer ones.
    """
    shape, flags = ("k32.s32", "p") if operand == "s8" else ("k16.f32", "p, 1, 1, 0, 0")
    return _wrapper(name, width, f"sync.aligned.m64n{width}{shape}.{operand}.{operand}", flags, sparse=False)


def sparse_wgmma_wrapper(name: str, width: int) -> str:
    """The same for INT8 with a 2:4 `a`, over 64 of K. It takes `u32 meta` before `add`."""
    return _wrapper(name, width, f"sp.sync.aligned.m64n{width}k64.s32.s8.s8", "0, p", sparse=True)


def uint8_wgmma_wrapper(name: str, width: int) -> str:
    """`name(d, const u32* a, u64 b, bool add)`: both unsigned, with `a` in four registers as for `mma_int8`."""
    return _wrapper(name, width, f"sync.aligned.m64n{width}k32.s32.u8.u8", "p", sparse=False, held=True)
