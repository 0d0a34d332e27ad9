"""Weight-only formats in Triton, for any card and dtype: a matmul for a few tokens, and dequantizing for many."""

from __future__ import annotations

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import card
from ..runtime.triton_launch import Launcher
from .packing import Layout
from .unpack_triton import weight_tile

BLOCK_M, BLOCK_N = 16, 32
DEQUANTIZE_N, DEQUANTIZE_K = 8, 512
_INTERPRETED_PROCESSORS = 4


@triton.jit(do_not_specialize=["m"])
def _weight_only_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    meta: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    x_stride: int,
    scale_stride: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Weights are the dot's left operand, which tensor cores take from registers. `out` is [splits, M, N].
    tokens = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    outputs = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    channels = tl.minimum(outputs, n - 1)
    split = tl.program_id(2)
    y = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for i in range(STEPS):
        step = split * STEPS + i
        columns = (step * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        wanted = tokens < m
        if K % BLOCK_K:
            wanted &= columns < K
        inputs = tl.load(x + tokens * x_stride + columns, mask=wanted, other=0.0)
        w = weight_tile(codes, scale, zero, meta, channels, step, BITS, GROUP, K, BLOCK_K)
        y = tl.dot(w.to(inputs.dtype), inputs, y, input_precision="ieee")
    if not GROUP:
        y *= tl.load(scale + channels * scale_stride)
    if bias is not None:
        y += tl.where(split == 0, tl.load(bias + channels).to(tl.float32), 0.0)
    tl.store(out + (split * m + tokens) * n + outputs, y, mask=(tokens < m) & (outputs < n))


@triton.jit(do_not_specialize=["first", "count"])
def _dequantize_kernel(
    codes: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    meta: tl.tensor,
    out: tl.tensor,
    first: int,
    count: int,
    scale_stride: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    step = tl.program_id(0) % STEPS
    rows = (tl.program_id(0) // STEPS * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    columns = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    channels = first + tl.minimum(rows, count - 1)
    w = weight_tile(codes, scale, zero, meta, channels, step, BITS, GROUP, K, BLOCK_K).to(tl.float32)
    if not GROUP:
        w *= tl.load(scale + channels * scale_stride)
    tl.store(out + rows * K + columns, w, mask=(rows < count) & (columns < K))


def matmul_config(layout: Layout, dtype: torch.dtype, processors: int) -> tuple[dict[str, int], int]:
    """The kernel's constants, and the number of parts that K is split in so that a narrow layer fills the card."""
    block_k = 64 if dtype == torch.float32 else 256  # a float32 dot is unrolled into scalar instructions
    steps = triton.cdiv(layout.k, block_k)
    most = 4 * processors // triton.cdiv(layout.n, BLOCK_N)
    splits = next((parts for parts in range(min(most, 8), 1, -1) if steps % parts == 0), 1)
    constants = {"BITS": layout.bits, "GROUP": layout.group, "K": layout.k, "STEPS": steps // splits}
    tile = {"BLOCK_M": BLOCK_M, "BLOCK_N": BLOCK_N, "BLOCK_K": block_k, "num_warps": 2, "num_stages": 3}
    return constants | tile, splits


def dequantize_config(layout: Layout) -> dict[str, int]:
    return {"BITS": layout.bits, "GROUP": layout.group, "K": layout.k, "BLOCK_N": DEQUANTIZE_N, "BLOCK_K": DEQUANTIZE_K}


@cache
def _matmul(layout: Layout, dtype: torch.dtype, device: torch.device) -> tuple[Launcher, int]:
    processors = card(device).processors if device.type == "cuda" else _INTERPRETED_PROCESSORS
    constants, splits = matmul_config(layout, dtype, processors)
    return Launcher(_weight_only_kernel, **constants), splits


@cache
def _dequantizer(layout: Layout) -> Launcher:
    return Launcher(_dequantize_kernel, **dequantize_config(layout))


def weight_only(
    x: Tensor,
    layout: Layout,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    meta: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """`x W^T + bias` as [M, N] in x's dtype. x is [M, K] with adjacent columns; the other tensors are contiguous."""
    m, n, device = x.shape[0], layout.n, x.device
    launch, splits = _matmul(layout, x.dtype, device)
    out = x.new_empty((m, n)) if splits == 1 else x.new_empty((splits, m, n), dtype=torch.float32)
    grid = (-(-m // BLOCK_M), -(-n // BLOCK_N), splits)
    launch(device, grid, x, codes, scale, zero, meta, bias, out, m, n, x.stride(0), int(scale.numel() > 1))
    return out if splits == 1 else out.sum(0).to(x.dtype)


def dequantize_rows(
    out: Tensor, first: int, layout: Layout, codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None
) -> Tensor:
    """Fill the contiguous float `out` [R, K] with rows [first, first + R) of W, and return it."""
    count = out.shape[0]
    grid = (-(-count // DEQUANTIZE_N) * -(-layout.k // DEQUANTIZE_K),)
    _dequantizer(layout)(out.device, grid, codes, scale, zero, meta, out, first, count, int(scale.numel() > 1))
    return out
