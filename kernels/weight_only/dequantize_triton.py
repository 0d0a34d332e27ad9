"""Dequantizing in Triton."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .table import Dequantize
from .unpack_triton import weight_tile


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


def configs(problem: Dequantize, card: Card) -> list[tuple[int, int]]:
    """The rows and columns that a program takes."""
    return [] if problem.layout.fp8 else [(8, 512)]


def build(tile: tuple[int, int], problem: Dequantize, device: torch.device) -> Launch:
    (rows, columns), (_, k, bits, group, *_) = tile, problem.layout
    start = launcher(_dequantize_kernel, BITS=bits, GROUP=group, K=k, BLOCK_N=rows, BLOCK_K=columns)

    def launch(
        out: Tensor, first: int, codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None
    ) -> Tensor:
        grid = (-(-len(out) // rows) * -(-k // columns),)
        start(device, grid, codes, scale, zero, meta, out, first, len(out), int(scale.numel() > 1))
        return out

    return launch
