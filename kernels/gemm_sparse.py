"""The 2:4 INT8 GEMM: `cuda/sparse_wgmma.cu` on Hopper, `cuda/sparse_mma.cu` on other NVIDIA cards from Ampere on."""

from __future__ import annotations

import struct
from functools import cache

import torch
from torch import Tensor

from .device import card
from .driver import NO_TENSOR_MAP, Kernel, tensor_map
from .epilogue import HALF_NAMES, Epilogue
from .sparse_tiles import BLOCK_FEATURES, SLAB, MmaTile, Variant, WgmmaTile, band, best_tile

_PROBLEM = struct.Struct("<6Q3q7i4x")
_MMA_OPERANDS = struct.Struct("<5Q")
_WGMMA_PADDING = bytes(-_PROBLEM.size % 64)


def fits(epilogue: Epilogue, out: Tensor) -> bool:
    """Whether the kernels take these operands: one dtype, and every row on a 16-byte boundary.

    A float32 output takes a bias and no other term.
    """
    dtype, (bias, *terms) = out.dtype, epilogue
    for matrix in (out, *terms):
        if matrix is not None:
            row, column = matrix.stride()
            if matrix.dtype != dtype or column != 1 or (matrix.data_ptr() | row * dtype.itemsize) & 15:
                return False
    if (bias is not None and bias.dtype != dtype) or (
        epilogue.residual is not None and not epilogue.residual.stride(0)
    ):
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
    tile: MmaTile | WgmmaTile | None = None,
) -> Tensor:
    """out [M, N] = epilogue((x w^T) * x_scale [M] * w_scale [N or 1]), for an epilogue and output that `fits` accepts.

    `x` is int8 [M, K]; `values` int8 [N, K/2] and `meta` uint8 [N, K/8] hold w; the scales are float32. All are
    contiguous and start on 16-byte boundaries, with M > 0, K a multiple of 128 and N of 32. `tile` forces a kernel.
    """
    _, t, up, gate, residual = epilogue
    device, (m, k), n = x.device, x.shape, values.shape[0]
    tile = tile or best_tile(card(device), m, n, k)
    variant = Variant(out.dtype, t is not None, gate is not None or residual is not None)
    problem = _problem(k, x_scale, w_scale, epilogue, out)
    if isinstance(tile, MmaTile):
        operands = _MMA_OPERANDS.pack(*map(_address, (x, values, meta, t, up)))
        _mma_kernel(device, tile, variant)(tile.count(m, n), operands + problem)
    else:
        kernel, clusters = _wgmma_kernel(device, tile, variant)
        operands = _tensor_maps(x, values, meta, epilogue, out, tile.tokens)
        kernel(2 * min(tile.count(m, n), clusters), operands + problem + _WGMMA_PADDING)
    return out


@cache
def _mma_kernel(device: torch.device, tile: MmaTile, variant: Variant) -> Kernel:
    return Kernel(tile.source(variant), "w8a8_sparse_mma", device, 256, tile.shared)


@cache
def _wgmma_kernel(device: torch.device, tile: WgmmaTile, variant: Variant) -> tuple[Kernel, int]:
    """The kernel, and how many of its clusters the card holds at once."""
    kernel = Kernel(tile.source(variant), "w8a8_sparse_wgmma", device, 384, tile.shared, overlap=True)
    return kernel, kernel.resident_clusters(2)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _problem(k: int, x_scale: Tensor, w_scale: Tensor, epilogue: Epilogue, out: Tensor) -> bytes:
    bias, t, _, gate, residual = epilogue
    (m, n), size = out.shape, out.element_size()
    return _PROBLEM.pack(
        *map(_address, (out, x_scale, w_scale, bias, gate, residual)),
        size * out.stride(0),
        0 if gate is None else size * gate.stride(0),
        0 if residual is None else size * residual.stride(0),
        m if gate is None else m // gate.shape[0],
        *(m, n, k, 0 if t is None else t.shape[1], w_scale.numel() > 1, band(n)),
    )


def _tensor_maps(x: Tensor, values: Tensor, meta: Tensor, epilogue: Epilogue, out: Tensor, tokens: int) -> bytes:
    """The maps of the Hopper kernel's `Params`. All count in bytes, and swizzle by the width of their box."""
    index = x.device.index

    def by_row(matrix: Tensor | None, width: int, height: int) -> bytes:
        if matrix is None:
            return NO_TENSOR_MAP
        (rows, columns), size = matrix.shape, matrix.element_size()
        shape = (size * columns, rows), (size * matrix.stride(0),), (width, height)
        return tensor_map(index, matrix.data_ptr(), 1, *shape, width)

    def by_slab(matrix: Tensor | None, width: int) -> bytes:
        if matrix is None:
            return NO_TENSOR_MAP
        rows, columns = matrix.shape
        row = columns * matrix.element_size()
        shape = (row, 8, 4, rows // SLAB), (4 * row, row, SLAB * row), (width, 8, 4, BLOCK_FEATURES // 2 // SLAB)
        return tensor_map(index, matrix.data_ptr(), 1, *shape, width)

    product = by_row(x, 128, tokens) + by_slab(values, 64) + by_slab(meta, 32)
    side = by_row(epilogue.t, 64, tokens) + by_slab(epilogue.up, 64)
    return product + side + by_row(epilogue.residual, 128, 16) + by_row(out, 128, 16)
