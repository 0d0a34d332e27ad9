"""The pre-pass in CUDA, `prepare_cuda.cu`, and what the CUDA attention kernels' launchers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import driver, nvrtc
from ..runtime.memory import allocator
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .layout import BLOCK, LEAST_PEAK, LOG2E, SAMPLE, TINY, Quantized, padded, quantized_allocator
from .passes import Needs, TwoPasses
from .table import Attention

SAMPLERS, THREADS = 512, 256
_SIZES = ("int", "batch heads kv_heads queries keys head_dim")
SHARED_FIELDS = (  # after those for q and k
    ("const IN::Bits*", "v"),
    ("i64", "v_item_stride v_head_stride v_token_stride"),
    ("u8*", "q_codes k_codes v_codes"),
    ("float*", "q_scale k_scale v_scale v_mean bias factors"),
    ("u32*", "flags"),
    ("float", "scale"),
    ("int", "flag_count"),
    _SIZES,
)
PARAMS = Params(
    ("const IN::Bits*", "q k"),
    ("i64", " ".join(f"{name}_{step}_stride" for name in "qk" for step in ("item", "head", "token"))),
    *SHARED_FIELDS,
)
# An attention kernel's fields, after those for the codes of q, k and v.
FIELDS = (("const float*", "q_scale k_scale v_scale v_mean bias"), ("OUT::Bits*", "out"), ("u32*", "flags"), _SIZES)


def macros(needs: Needs, folded: bool) -> dict[str, Any]:
    return {
        "IN": FLOAT_NAMES[needs.attention.dtype],
        "WIDTH": needs.attention.width,
        "HALF_PV": needs.attention.half_pv,
        "UNSIGNED_V": needs.unsigned_v,
        "FOLDED": folded,
        "TINY": TINY,
        "SAMPLE": SAMPLE,
        "LEAST_PEAK": LEAST_PEAK,
        "SAMPLERS": SAMPLERS,
        "THREADS": THREADS,
    }


def source(needs: Needs) -> str:
    return nvrtc.source(PARAMS, "attention/common.cuh", "attention/prepare_cuda.cu", **macros(needs, folded=False))


def readable(x: Tensor) -> Tensor:
    """With adjacent channels, and every token on 16 bytes. Unlike a weight, it may repeat along a stride of zero."""
    item, head, token, channel = x.stride()
    if channel != 1 or (x.data_ptr() | (item | head | token) * x.element_size()) & 15:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _addresses(x: Quantized) -> list[int]:
    tensors = x.q, x.k, x.v, x.q_scale, x.k_scale, x.v_scale, x.v_mean, x.bias
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def launcher(
    needs: Needs, text: str, params: Params, blocks: int, room: int, device: torch.device
) -> Callable[..., tuple[Quantized, Tensor]]:
    """Both launches, from the fields for q and k. Those are rounded by `blocks` blocks, in `room` shared bytes each."""
    problem, flags, _ = needs
    batch, _, kv_heads, *_ = sizes = problem[:6]
    width = problem.width
    starts = [
        driver.Function(text, f"w8a8_attention_{name}", device, threads, shared, overlap=True).bind(count, params)
        for name, threads, shared, count in (
            ("factors", SAMPLERS, SAMPLERS // 32 * width * 16, batch * kv_heads),
            ("codes", THREADS, max(THREADS * 16, room), batch * kv_heads * width // 32 + blocks),
        )
    ]
    new_quantized, before = quantized_allocator(sizes, problem.half_pv, device), padded(flags)
    new_scratch = allocator((before + batch * kv_heads * 3 * width,), torch.float32, device)

    def launch(first: Sequence[float], v: Tensor, mask: Tensor | None, scale: float) -> tuple[Quantized, Tensor]:
        v, to, scratch = readable(v), new_quantized(mask), new_scratch()
        fields = (
            *(*first, v.data_ptr(), *v.stride()[:3], *_addresses(to)),
            *(scratch.data_ptr() + 4 * before, scratch.data_ptr(), scale * LOG2E / width, flags, *sizes),
        )
        for start in starts:
            start(*fields)
        return to, scratch

    return launch


def build_prepare(needs: Needs, device: torch.device) -> Callable[..., tuple[Quantized, Tensor]]:
    """As `prepare_ref`. It also gives the memory that starts with the flags."""
    batch, heads, kv_heads, queries, keys, _ = needs.attention[:6]
    blocks = batch * (heads * padded(queries) + kv_heads * padded(keys)) // BLOCK
    start = launcher(needs, source(needs), PARAMS, blocks, 0, device)

    def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Quantized, Tensor]:
        q, k = readable(q), readable(k)
        return start((q.data_ptr(), k.data_ptr(), *q.stride()[:3], *k.stride()[:3]), v, mask, scale)

    return prepare


def after_prepare(
    problem: Attention, device: torch.device, start: Callable[..., None], flags: int = 0, unsigned_v: bool = False
) -> Launch:
    """The operation's launch. `start` takes the addresses of the codes of q, k and v, then FIELDS."""
    batch, heads, _, queries, _, head_dim = sizes = problem[:6]
    new_out = allocator((batch, queries, heads, head_dim), problem.dtype, device)

    def attend(prepared: tuple[Quantized, Tensor]) -> Tensor:
        (quantized, scratch), out = prepared, new_out()
        start(*_addresses(quantized), out.data_ptr(), scratch.data_ptr(), *sizes)
        return out.transpose(1, 2)

    needs = Needs(problem, flags, unsigned_v)
    return TwoPasses(build_prepare(needs, device), attend, needs)
