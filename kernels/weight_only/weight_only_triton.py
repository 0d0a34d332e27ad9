"""The few-token matmul in Triton, for any card and dtype."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .table import Matmul
from .unpack_triton import weight_tile

BLOCK_M, BLOCK_N = 16, 32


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
    GAIN: tl.constexpr,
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
    y *= GAIN
    if bias is not None:
        y += tl.where(split == 0, tl.load(bias + channels).to(tl.float32), 0.0)
    tl.store(out + (split * m + tokens) * n + outputs, y, mask=(tokens < m) & (outputs < n))


def configs(problem: Matmul, card: Card) -> list[tuple[int, int]]:
    """The columns in a step, and the number of parts that K is split in so that a narrow layer fills the card."""
    depth = 64 if problem.dtype is torch.float32 else 256  # a float32 dot is unrolled into scalar instructions
    steps, most = triton.cdiv(problem.layout.k, depth), 4 * card.processors // triton.cdiv(problem.layout.n, BLOCK_N)
    splits = next((parts for parts in range(min(most, 8), 1, -1) if steps % parts == 0), 1)
    return [] if problem.layout.fp8 else [(depth, splits)]


def build(config: tuple[int, int], problem: Matmul, device: torch.device) -> Launch:
    (depth, splits), m, (n, k, bits, group, *_) = config, problem.m, problem.layout
    sizes = {"STEPS": triton.cdiv(k, depth) // splits, "BLOCK_M": BLOCK_M, "BLOCK_N": BLOCK_N, "BLOCK_K": depth}
    start = launcher(
        _weight_only_kernel, BITS=bits, GROUP=group, K=k, GAIN=problem.gain, **sizes, num_warps=2, num_stages=3
    )
    grid = (-(-m // BLOCK_M), -(-n // BLOCK_N), splits)

    def launch(
        x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        out = x.new_empty((m, n)) if splits == 1 else x.new_empty((splits, m, n), dtype=torch.float32)
        start(device, grid, x, codes, scale, zero, meta, bias, out, m, n, x.stride(0), int(scale.numel() > 1))
        return out if splits == 1 else out.sum(0).to(x.dtype)

    return launch
