"""The 2:4 INT8 GEMM: `gemm_hopper.cu` on Hopper, `gemm_mma.cu` on other NVIDIA cards from Ampere on."""

from __future__ import annotations

import struct
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..gemm.epilogue import HALF_NAMES, Epilogue
from ..runtime.device import card
from ..runtime.driver import NO_TENSOR_MAP, Kernel, tensor_map
from .tiles import BLOCK_FEATURES, SLAB, MmaTile, Tile, Variant, band, best_tile

_SIZES = struct.Struct("<7i")  # the end of `Problem`
_MMA_PARAMS = struct.Struct("<5Q6Q3q32s")
_WGMMA_PARAMS = struct.Struct("<896s6Q3q56s")


def fits(epilogue: Epilogue, out: Tensor) -> bool:
    """Whether the kernels take these operands: one dtype, and distinct rows that each start on a 16-byte boundary.

    A float32 output takes a bias and no other term.
    """
    dtype, (bias, *terms) = out.dtype, epilogue
    for matrix in (out, *terms):
        if matrix is not None:
            row, column = matrix.stride()
            if matrix.dtype != dtype or column != 1 or not row or (matrix.data_ptr() | row * dtype.itemsize) & 15:
                return False
    if bias is not None and bias.dtype != dtype:
        return False
    return dtype in HALF_NAMES or (dtype == torch.float32 and all(term is None for term in terms))


def gemm_sparse(
    x: Tensor,
    x_scale: Tensor,
    values: Tensor,
    meta: Tensor,
    w_scale: Tensor,
    epilogue: Epilogue,
    out: Tensor,
    tile: Tile | None = None,
) -> Tensor:
    """out [M, N] = epilogue((x w^T) * x_scale [M] * w_scale [N or 1]), for an epilogue and output that `fits` accepts.

    `x` is int8 [M, K]; `values` int8 [N, K/2] and `meta` uint8 [N, K/8] hold w; the scales are float32. All are
    contiguous and start on 16-byte boundaries, with M > 0, K a multiple of 128 and N of 32. `tile` forces a kernel.
    """
    bias, t, up, gate, residual = epilogue
    device, dtype = x.device, out.dtype
    shape = (*out.shape, x.size(1), 0 if t is None else t.size(1))
    gates = 0 if gate is None else gate.size(0)
    plan = _plan(device, dtype, shape, w_scale.numel(), gates, residual is not None, tile)
    operands = x.data_ptr(), values.data_ptr(), meta.data_ptr(), _address(t), _address(up)
    (out_at, out_row), (gate_at, gate_row), (residual_at, residual_row) = _rows(out), _rows(gate), _rows(residual)
    pointers = out_at, x_scale.data_ptr(), w_scale.data_ptr(), _address(bias), gate_at, residual_at
    problem = *pointers, out_row, gate_row, residual_row, plan.sizes
    if isinstance(plan.tile, MmaTile):
        plan.kernel(plan.blocks, _MMA_PARAMS.pack(*operands, *problem))
    else:
        outputs = (residual_at, residual_row), (out_at, out_row)
        maps = _tensor_maps(device.index, shape, dtype.itemsize, plan.tile.tokens, operands, outputs)
        plan.kernel(plan.blocks, _WGMMA_PARAMS.pack(maps, *problem))
    return out


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rows(matrix: Tensor | None) -> tuple[int, int]:
    """Where a matrix starts, and the bytes from one row to the next."""
    return (0, 0) if matrix is None else (matrix.data_ptr(), matrix.stride(0) * matrix.element_size())


class _Plan(NamedTuple):
    tile: Tile
    kernel: Kernel
    blocks: int
    sizes: bytes


@lru_cache(maxsize=512)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int, int, int],
    scales: int,
    gates: int,
    has_residual: bool,
    tile: Tile | None,
) -> _Plan:
    """All that follows from (M, N, K, rank). Addresses are no part of it, so weights may move between calls."""
    m, n, k, rank = shape
    tile = tile or best_tile(card(device), m, n, k)
    kernel = _kernel(device, tile, Variant(dtype, rank > 0, gates > 0 or has_residual))
    count = tile.count(m, n)
    blocks = count if isinstance(tile, MmaTile) else 2 * min(count, kernel.resident_clusters(2))
    return _Plan(tile, kernel, blocks, _SIZES.pack(m // max(gates, 1), m, n, k, rank, scales > 1, band(n)))


@cache
def _kernel(device: torch.device, tile: Tile, variant: Variant) -> Kernel:
    if isinstance(tile, MmaTile):
        return Kernel(tile.source(variant), "w8a8_sparse_mma", device, 256, tile.shared)
    return Kernel(tile.source(variant), "w8a8_sparse_wgmma", device, 384, tile.shared, overlap=True)


@lru_cache(maxsize=4096)
def _tensor_maps(
    index: int,
    shape: tuple[int, int, int, int],
    out_bytes: int,
    tokens: int,
    operands: tuple[int, int, int, int, int],
    outputs: tuple[tuple[int, int], ...],
) -> bytes:
    """The maps of the Hopper kernel's `Params`. All count in bytes, and swizzle by the width of their box."""
    (m, n, k, rank), (x, values, meta, t, up) = shape, operands

    def by_token(address: int, row: int, pitch: int, box: tuple[int, int]) -> bytes:
        return tensor_map(index, address, 1, (row, m), (pitch,), box, box[0]) if address else NO_TENSOR_MAP

    def by_slab(address: int, row: int, width: int) -> bytes:
        layout = (row, 8, 4, n // SLAB), (4 * row, row, SLAB * row), (width, 8, 4, BLOCK_FEATURES // 2 // SLAB)
        return tensor_map(index, address, 1, *layout, width) if address else NO_TENSOR_MAP

    product = by_token(x, k, k, (128, tokens)) + by_slab(values, k // 2, 64) + by_slab(meta, k // 8, 32)
    side = by_token(t, 2 * rank, 2 * rank, (64, tokens)) + by_slab(up, 2 * rank, 64)
    return product + side + b"".join(by_token(at, out_bytes * n, pitch, (128, 16)) for at, pitch in outputs)
