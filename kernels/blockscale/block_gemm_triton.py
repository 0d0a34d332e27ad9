"""The portable block-scaled INT8 GEMM in Triton: each K block is summed in int32, then scaled into a float32 tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.epilogue import Epilogue
from ..gemm.epilogue_triton import TritonTile, epilogue_arguments, tile_position, write_tile
from ..gemm.table import Gemm
from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .table import BLOCKS


@triton.jit(do_not_specialize=["m", "tokens_per_gate"])
def _gemm_block_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    t: tl.tensor,
    up: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    out_stride: tl.tensor,
    gate_stride: tl.tensor,
    residual_stride: tl.tensor,
    tokens_per_gate: tl.tensor,
    rank: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:
    # The tile lies in one row of weight scales, so the two scales fold into one factor for each token.
    tl.static_assert(BLOCK_N <= BLOCK_K)
    top, left = tile_position(m, n, BLOCK_M, BLOCK_N)
    rows, columns, depths = top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    # Rows past the edge read the last one again.
    near_rows = tl.minimum(rows, m - 1)
    a += top.to(tl.int64) * k + ((near_rows - top)[:, None] * k + depths[None, :])
    b += left.to(tl.int64) * k + ((tl.minimum(columns, n - 1) - left)[None, :] * k + depths[:, None])
    blocks = tl.cdiv(k, BLOCK_K)
    b_scale += left // BLOCK_K * blocks
    token_step, weight_step = tl.load(a_scale + near_rows), tl.load(b_scale)
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block in range(blocks):
        start = block * BLOCK_K
        if EVEN_K:
            a_tile, b_tile = tl.load(a + start), tl.load(b + start)
        else:
            a_tile = tl.load(a + start, depths[None, :] < k - start, 0)
            b_tile = tl.load(b + start, depths[:, None] < k - start, 0)
        factor = token_step * weight_step.to(tl.float32)
        # Triton prefetches only what feeds a dot, so the next block's scales are asked for here.
        a_scale += m
        token_step = tl.load(a_scale + near_rows, block + 1 < blocks, 0.0)
        weight_step = tl.load(b_scale + block + 1, block + 1 < blocks, 0.0)
        y += tl.dot(a_tile, b_tile, out_dtype=tl.int32).to(tl.float32) * factor[:, None]
    write_tile(
        y, rows, columns, m, n, out, bias, t, up, gate, residual,
        out_stride, gate_stride, residual_stride, tokens_per_gate, rank,
    )  # fmt: skip


def configs(problem: Gemm, card: Card) -> list[TritonTile]:
    """Two accumulators, one int32 and one float32, halve the tile that fits in registers. Timed on the H100 only."""
    block = problem.block
    if block not in BLOCKS:
        return []
    if not card.sm:
        return [TritonTile(64, 64, block, 4, 2)]
    if problem.m <= 128:
        return [TritonTile(64, 64, block, 4, 4)]
    return [TritonTile(128, block, block, block // 16, 4 if card.shared_memory > 128 << 10 else 3)]


def build(tile: TritonTile, problem: Gemm, device: torch.device) -> Launch:
    m, n, k = problem[:3]
    start, grid = launcher(_gemm_block_kernel, **tile.constants(k)), tile.grid(m, n)

    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
        start(device, grid, a, a_scale, b, b_scale, m, n, k, *epilogue_arguments(epilogue, out))
        return out

    return launch
