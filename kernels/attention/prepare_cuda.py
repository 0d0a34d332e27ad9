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
from .layout import BLOCK, LEAST_PEAK, LOG2E, SAMPLE, TINY, Quantized, padded, quantized_allocator
from .passes import TwoPasses
from .table import Attention

SAMPLERS, THREADS = 512, 256
_SIZES = ("int", "batch heads kv_heads queries keys head_dim")
PARAMS = Params(
    ("const IN::Bits*", "q k v"),
    ("i64", " ".join(f"{name}_{step}_stride" for name in "qkv" for step in ("item", "head", "token"))),
    ("u8*", "q_codes k_codes v_codes"),
    ("float*", "q_scale k_scale v_scale v_mean bias factors"),
    ("u32*", "flags"),
    ("float", "scale"),
    ("int", "flag_count"),
    _SIZES,
)
# An attention kernel's fields, after those for the codes of q, k and v.
FIELDS = (("const float*", "q_scale k_scale v_scale v_mean bias"), ("OUT::Bits*", "out"), ("u32*", "flags"), _SIZES)


def source(problem: Attention, unsigned_v: bool = False) -> str:
    return nvrtc.source(
        PARAMS,
        *("attention/common.cuh", "attention/prepare_cuda.cu"),
        IN=FLOAT_NAMES[problem.dtype],
        WIDTH=problem.width,
        HALF_PV=problem.half_pv,
        UNSIGNED_V=unsigned_v,
        TINY=TINY,
        SAMPLE=SAMPLE,
        LEAST_PEAK=LEAST_PEAK,
        SAMPLERS=SAMPLERS,
        THREADS=THREADS,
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


def build_prepare(
    problem: Attention, device: torch.device, flags: int = 0, unsigned_v: bool = False
) -> Callable[..., tuple[Quantized, Tensor]]:
    """As `prepare_ref`. With `unsigned_v`, the codes of v are 128 larger.

    It also gives memory that starts with `flags` words of zeros, which saves a launch to clear them.
    """
    batch, heads, kv_heads, queries, keys, _ = sizes = problem[:6]
    text, width = source(problem, unsigned_v), problem.width
    rounders = batch * (kv_heads * width // 32 + (heads * padded(queries) + kv_heads * padded(keys)) // BLOCK)
    starts = [
        driver.Function(text, f"w8a8_attention_{name}", device, threads, shared, overlap=True).bind(blocks, PARAMS)
        for name, threads, shared, blocks in (
            ("factors", SAMPLERS, SAMPLERS // 32 * width * 16, batch * kv_heads),
            ("codes", THREADS, THREADS * 16, rounders),
        )
    ]
    new_quantized, before = quantized_allocator(sizes, problem.half_pv, device), padded(flags)
    new_scratch = allocator((before + batch * kv_heads * 3 * width,), torch.float32, device)

    def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Quantized, Tensor]:
        q, k, v = _readable(q), _readable(k), _readable(v)
        to, scratch = new_quantized(mask), new_scratch()
        fields = (
            *(q.data_ptr(), k.data_ptr(), v.data_ptr(), *q.stride()[:3], *k.stride()[:3], *v.stride()[:3]),
            *(
                *_addresses(to),
                scratch.data_ptr() + 4 * before,
                scratch.data_ptr(),
                scale * LOG2E / width,
                flags,
                *sizes,
            ),
        )
        for start in starts:
            start(*fields)
        return to, scratch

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

    return TwoPasses(build_prepare(problem, device, flags, unsigned_v), attend)
