"""The pre-pass in CUDA, `prepare_cuda.cu`, and what the CUDA attention kernels' launchers share."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime import driver, nvrtc
from ..runtime.memory import allocator
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .layout import BLOCK, LOG2E, TINY, Quantized, padded, quantized_allocator, statistics_parts
from .passes import TwoPasses
from .table import Attention

THREADS = 256
_SIZES = ("int", "batch heads kv_heads queries keys head_dim")
PARAMS = Params(
    ("const IN::Bits*", "q k v"),
    ("i64", " ".join(f"{name}_{step}_stride" for name in "qkv" for step in ("item", "head", "token"))),
    ("u8*", "q_codes k_codes v_codes"),
    ("float*", "q_scale k_scale v_scale v_mean bias statistics factors"),
    ("float", "scale"),
    ("int", "parts"),
    _SIZES,
)
# An attention kernel's fields, after those for the codes of q, k and v.
FIELDS = (("const float*", "q_scale k_scale v_scale v_mean bias"), ("OUT::Bits*", "out"), _SIZES)


def source(problem: Attention) -> str:
    return nvrtc.source(
        PARAMS,
        *("attention/common.cuh", "attention/prepare_cuda.cu"),
        IN=FLOAT_NAMES[problem.dtype],
        WIDTH=problem.width,
        HALF_PV=problem.half_pv,
        TINY=TINY,
    )


def _readable(x: Tensor) -> Tensor:
    """With adjacent channels, and every token on 16 bytes. Unlike a weight, it may repeat along a stride of zero."""
    item, head, token, channel = x.stride()
    if channel != 1 or (x.data_ptr() | (item | head | token) * x.element_size()) & 15:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _addresses(x: Quantized) -> list[int]:
    tensors = x.q, x.k, x.v, x.q_scale, x.k_scale, x.v_scale, x.v_mean, x.bias
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def build_prepare(problem: Attention, device: torch.device) -> Callable[..., Quantized]:
    """As `prepare_ref`."""
    batch, heads, kv_heads, queries, keys, _ = sizes = problem[:6]
    text, width, parts = source(problem), problem.width, statistics_parts(queries, keys)
    slots = batch * (heads + 2 * kv_heads)
    starts = [
        driver.Function(text, f"w8a8_attention_{name}", device, threads, shared, overlap=True).bind(blocks, PARAMS)
        for name, threads, shared, blocks in (
            ("statistics", THREADS, THREADS * 8 * 3 * 4, slots * parts),
            ("factors", width, 0, batch * kv_heads),
            ("codes", THREADS, 0, batch * (heads * padded(queries) + 2 * kv_heads * padded(keys)) // BLOCK),
            *[("means", width, 0, batch * kv_heads)] * (not problem.half_pv),
        )
    ]
    new_quantized = quantized_allocator(sizes, problem.half_pv, device)
    new_statistics = allocator((slots, parts, 3, width), torch.float32, device)
    new_factors = allocator((batch, kv_heads, 6, width), torch.float32, device)

    def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Quantized:
        q, k, v = _readable(q), _readable(k), _readable(v)
        to, statistics, factors = new_quantized(mask), new_statistics(), new_factors()
        fields = (
            *(q.data_ptr(), k.data_ptr(), v.data_ptr(), *q.stride()[:3], *k.stride()[:3], *v.stride()[:3]),
            *(*_addresses(to), statistics.data_ptr(), factors.data_ptr(), scale * LOG2E / width, parts, *sizes),
        )
        for start in starts:
            start(*fields)
        return to

    return prepare


def after_prepare(problem: Attention, device: torch.device, start: Callable[..., None]) -> Launch:
    """The operation's launch. `start` takes the addresses of the codes of q, k and v, then FIELDS."""
    batch, heads, _, queries, _, head_dim = sizes = problem[:6]
    new_out = allocator((batch, queries, heads, head_dim), problem.dtype, device)

    def attend(quantized: Quantized) -> Tensor:
        out = new_out()
        start(*_addresses(quantized), out.data_ptr(), *sizes)
        return out.transpose(1, 2)

    return TwoPasses(build_prepare(problem, device), attend)
