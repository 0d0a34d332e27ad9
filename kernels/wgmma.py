"""CUDA text for `wgmma` wrappers, whose operand lists grow with the tile width and cannot be templated."""

from __future__ import annotations


def wgmma_wrapper(name: str, width: int, operand: str) -> str:
    """`name(u32 (&d)[width / 2], u64 a, u64 b, bool add)`: d = a b^T (+ d) over 32 bytes of K, for 64 rows.

    `operand` is "s8", "bf16" or "f16". Float sums are kept in the same untyped registers as integer ones.
    """
    count = width // 2
    shape, flags = ("k32.s32", "") if operand == "s8" else ("k16.f32", ", 1, 1, 0, 0")
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+r"(d[{i}])' for i in range(count))
    return f"""
DEVICE void {name}(u32 (&d)[{count}], u64 a, u64 b, bool add) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0;"
                 " wgmma.mma_async.sync.aligned.m64n{width}{shape}.{operand}.{operand}"
                 " {{{sums}}}, %{count}, %{count + 1}, p{flags}; }}"
                 : {outputs} : "l"(a), "l"(b), "r"((u32)add));
}}"""
