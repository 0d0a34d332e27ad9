"""The dense GEMM in Triton: the path of Radeon cards, a candidate on others, and for any shape or dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .epilogue import Epilogue
from .epilogue_triton import TritonTile, epilogue_arguments, tile_position, write_tile
from .table import Gemm

# One list for each bucket of token counts, the likeliest first. NVIDIA's fit 99 KiB of shared memory, AMD's 64 KiB.
_FEW = (TritonTile(64, 64, 128, 4, 4), TritonTile(32, 64, 256, 4, 3))
_NVIDIA = (
    _FEW,
    (TritonTile(128, 128, 128, 4, 3), TritonTile(64, 128, 128, 4, 3)),
    (TritonTile(128, 128, 128, 4, 3), TritonTile(256, 128, 128, 8, 3)),
)
# For these cards Triton 3.8 reads operands ahead into registers, and spills its main loop past 64 sums a thread.
_AMPERE = (
    _FEW,
    (TritonTile(64, 128, 128, 4, 3), TritonTile(128, 128, 128, 8, 3)),
    (TritonTile(128, 128, 128, 8, 3), TritonTile(64, 128, 128, 4, 3)),
)
_AMD = (  # never timed
    (TritonTile(64, 64, 64, 4, 2), TritonTile(32, 64, 128, 4, 2)),
    (TritonTile(128, 128, 64, 8, 2), TritonTile(64, 128, 64, 4, 2), TritonTile(64, 64, 64, 4, 2)),
    (
        TritonTile(128, 128, 64, 8, 2),
        TritonTile(128, 256, 64, 8, 2),
        TritonTile(128, 128, 32, 4, 2),
        TritonTile(64, 128, 64, 4, 2),
    ),
)


@triton.jit(do_not_specialize=["m", "tokens_per_gate"])
def _gemm_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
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
    a += top.to(tl.int64) * k
    b += left.to(tl.int64) * k
    a_offsets = (near_rows - top)[:, None] * k + depths[None, :]
    b_offsets = (near_columns - left)[None, :] * k + depths[:, None]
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


def configs(problem: Gemm, card: Card) -> tuple[TritonTile, ...]:
    if problem.codes.is_floating_point and not card.e4m3_units:
        return ()
    if card.sm and problem.k % 16:  # rows are then read a byte at a time, and a larger tile's addresses spill
        return (TritonTile(64, 64, 32, 4, 2),)
    return (_AMD if not card.sm else _AMPERE if card.sm < 90 else _NVIDIA)[problem.bucket]


def build(tile: TritonTile, problem: Gemm, device: torch.device) -> Launch:
    m, n, k = problem[:3]
    start, grid = launcher(_gemm_kernel, **tile.constants(k)), tile.grid(m, n)

    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
        start(
            device, grid, a, a_scale, b, b_scale, m, n, k, int(b_scale.numel() > 1), *epilogue_arguments(epilogue, out)
        )
        return out

    return launch
