"""The portable 8-bit GEMM in Triton, for Ampere, Ada, Blackwell and ROCm, and any shape or dtype on Hopper."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.triton_launch import Launcher
from .epilogue import Epilogue
from .epilogue_triton import epilogue_arguments, tile_position, write_tile
from .tuning import Tile


@triton.jit(do_not_specialize=["m", "tokens_per_gate"])
def _gemm_dense_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    b_scale_stride: tl.tensor,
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
    top, left = tile_position(m, n, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)
    columns = left + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    # Rows past the edge read the last one again, so that the loop needs no mask. Only the tile's base is 64-bit.
    near_rows = tl.minimum(rows, m - 1)
    near_columns = tl.minimum(columns, n - 1)
    a += top.to(tl.int64) * a_stride
    b += left.to(tl.int64) * b_stride
    a_offsets = (near_rows - top)[:, None] * a_stride + depths[None, :]
    b_offsets = (near_columns - left)[None, :] * b_stride + depths[:, None]
    SUM: tl.constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for start in range(0, k, BLOCK_K):
        if EVEN_K:
            a_tile = tl.load(a + a_offsets)
            b_tile = tl.load(b + b_offsets)
        else:
            a_tile = tl.load(a + a_offsets, depths[None, :] < k - start, 0.0)
            b_tile = tl.load(b + b_offsets, depths[:, None] < k - start, 0.0)
        sums = tl.dot(a_tile, b_tile, sums, out_dtype=SUM)
        a += BLOCK_K
        b += BLOCK_K
    y = sums.to(tl.float32) * tl.load(a_scale + near_rows)[:, None]
    y *= tl.load(b_scale + near_columns * b_scale_stride).to(tl.float32)[None, :]
    write_tile(
        y, rows, columns, m, n, out, bias, t, up, gate, residual,
        out_stride, gate_stride, residual_stride, tokens_per_gate, rank,
    )  # fmt: skip


@cache
def _launcher(tile: Tile, even_k: bool) -> Launcher:
    return Launcher(
        _gemm_dense_kernel,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        EVEN_K=even_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def gemm_dense(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor, tile: Tile
) -> Tensor:
    """As `gemm_dense_ref`. `a` and `b` are both int8, summed in int32, or both E4M3, summed in float32."""
    (m, k), n = a.shape, b.shape[0]
    _launcher(tile, k % tile.depth == 0)(
        a.device,
        (-(-m // tile.rows) * -(-n // tile.columns),),
        *(a, a_scale, b, b_scale, m, n, k, a.stride(0), b.stride(0), int(b_scale.numel() > 1)),
        *epilogue_arguments(epilogue, out),
    )
    return out
