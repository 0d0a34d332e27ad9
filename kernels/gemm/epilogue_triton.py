"""Triton functions that our tiled GEMMs share: their tiles, the order of those, and the epilogue."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .epilogue import Epilogue

BAND = tl.constexpr(8)


class TritonTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def constants(self, k: int) -> dict[str, int]:
        sizes = {"BLOCK_M": self.rows, "BLOCK_N": self.columns, "BLOCK_K": self.depth, "EVEN_K": k % self.depth == 0}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}

    def grid(self, m: int, n: int) -> tuple[int]:
        return (-(-m // self.rows) * -(-n // self.columns),)


@triton.jit
def tile_position(m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """This program's first row and column. Bands of rows are walked together, so that operands stay in L2."""
    across = tl.cdiv(n, BLOCK_N)
    band = tl.program_id(0) // (BAND * across)
    within = tl.program_id(0) % (BAND * across)
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - band * BAND, BAND)
    return (band * BAND + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def write_tile(
    y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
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
) -> None:
    """Apply an `Epilogue` to the float32 tile y and store it. From `out` on, the arguments are `epilogue_arguments`."""
    wide_rows = rows.to(tl.int64)[:, None]
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    if bias is not None:
        y += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)[None, :]
    if t is not None:
        for start in tl.range(0, rank, 16, num_stages=1):
            ranks = start + tl.arange(0, 16)
            left = tl.load(t + wide_rows * rank + ranks[None, :], (rows < m)[:, None], 0.0)
            right = tl.load(up + columns[None, :] * rank + ranks[:, None], (columns < n)[None, :], 0.0)
            y = tl.dot(left, right, y)
    if gate is not None or residual is not None:
        y = y.to(out.dtype.element_ty)  # halves the registers and the traffic of moving the tile into row order
    if gate is not None:
        item = (rows // tokens_per_gate).to(tl.int64)[:, None]
        y = y.to(tl.float32) * tl.load(gate + item * gate_stride + columns[None, :], inside, 0.0).to(tl.float32)
    if residual is not None:
        y = y.to(tl.float32) + tl.load(residual + wide_rows * residual_stride + columns[None, :], inside, 0.0).to(
            tl.float32
        )
    tl.store(out + wide_rows * out_stride + columns[None, :], y.to(out.dtype.element_ty), inside)


def epilogue_arguments(epilogue: Epilogue, out: Tensor) -> tuple[Any, ...]:
    """What a kernel passes on to `write_tile`. It must not specialize on `tokens_per_gate`."""
    _, t, _, gate, residual = epilogue
    return (
        out,
        *epilogue,
        out.stride(0),
        0 if gate is None else gate.stride(0),
        0 if residual is None else residual.stride(0),
        0 if gate is None else out.shape[0] // gate.shape[0],
        0 if t is None else t.shape[1],
    )
