"""The 2:4 INT8 GEMM: `cuda/sparse_wgmma.cu` on Hopper, `cuda/sparse_mma.cu` on other NVIDIA cards from Ampere on."""

from __future__ import annotations

import struct
from functools import cache

import torch
from torch import Tensor

from .device import card
from .driver import NO_TENSOR_MAP, Kernel, tensor_map
from .epilogue import HALF_NAMES, Epilogue
from .sparse_tiles import SLAB, MmaTile, Variant, WgmmaTile, band, mma_tile, wgmma_tile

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
    tile: MmaTile | WgmmaTile | None = None,
) -> Tensor:
    """out [M, N] = epilogue((x w^T) * x_scale [M] * w_scale [N or 1]), for an epilogue and output that `fits` accepts.

    `x` is int8 [M, K]; `values` int8 [N, K/2] and `meta` uint8 [N, K/8] hold w; the scales are float32. All are
    contiguous and start on 16-byte boundaries, with M > 0, K a multiple of 128 and N of 32. `tile` forces a kernel.
    """
    _, t, up, gate, residual = epilogue
    device, (m, k), n = x.device, x.shape, values.shape[0]
    if tile is None:
        facts = card(device)
        processors = facts.processors
        tile = wgmma_tile(m, n, processors) if facts.sm == 90 else mma_tile(m, n, processors, facts.shared_memory)
    variant = Variant(out.dtype, t is not None, gate is not None or residual is not None)
    if isinstance(tile, MmaTile):
        across = -(-n // 256)
        operands = _MMA_OPERANDS.pack(*map(_address, (x, values, meta, t, up)))
        problem = _problem(k, x_scale, w_scale, epilogue, out, band(across, 256))
        _mma_kernel(device, tile, variant)(across * -(-m // tile.tokens), operands + problem)
    else:
        kernel, clusters = _wgmma_kernel(device, tile, variant)
        across, down = tile.counts(m, n)
        problem = _problem(k, x_scale, w_scale, epilogue, out, band(across, tile.features * tile.cluster[0]))
        blocks = min(across * down, clusters) * tile.cluster[0] * tile.cluster[1]
        kernel(blocks, _tensor_maps(x, values, meta, t, up, out, tile) + problem + _WGMMA_PADDING)
    return out


@cache
def _mma_kernel(device: torch.device, tile: MmaTile, variant: Variant) -> Kernel:
    return Kernel(tile.source(variant), "w8a8_sparse_mma", device, 256, tile.shared)


@cache
def _wgmma_kernel(device: torch.device, tile: WgmmaTile, variant: Variant) -> tuple[Kernel, int]:
    """The kernel, and how many of its clusters the card holds at once."""
    threads = 128 * (tile.consumers + 1)
    kernel = Kernel(tile.source(variant), "w8a8_sparse_wgmma", device, threads, tile.shared, overlap=True)
    return kernel, kernel.resident_clusters(tile.cluster[0] * tile.cluster[1])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _problem(k: int, x_scale: Tensor, w_scale: Tensor, epilogue: Epilogue, out: Tensor, band: int) -> bytes:
    bias, t, _, gate, residual = epilogue
    (m, n), size = out.shape, out.element_size()
    return _PROBLEM.pack(
        *map(_address, (out, x_scale, w_scale, bias, gate, residual)),
        size * out.stride(0),
        0 if gate is None else size * gate.stride(0),
        0 if residual is None else size * residual.stride(0),
        m if gate is None else m // gate.shape[0],
        *(m, n, k, 0 if t is None else t.shape[1], w_scale.numel() > 1, band),
    )


def _tensor_maps(
    x: Tensor, values: Tensor, meta: Tensor, t: Tensor | None, up: Tensor | None, out: Tensor, tile: WgmmaTile
) -> bytes:
    index, (m, k), n = x.device.index, x.shape, values.shape[0]
    tokens, slabs = tile.tokens // tile.cluster[0], tile.features // tile.cluster[1] // SLAB

    def by_slab(matrix: Tensor, row: int, box: int, swizzle: int) -> bytes:
        sizes, strides = (row, 8, 4, n // SLAB), (4 * row, row, SLAB * row)
        return tensor_map(index, matrix.data_ptr(), 1, sizes, strides, (box, 8, 4, slabs), swizzle)

    t_map = up_map = NO_TENSOR_MAP
    if t is not None and up is not None:
        row = 2 * t.shape[1]
        t_map, up_map = tensor_map(index, t.data_ptr(), 1, (row, m), (row,), (64, tokens), 64), by_slab(up, row, 64, 64)
    x_map = tensor_map(index, x.data_ptr(), 1, (k, m), (k,), (128, tokens))
    size = out.element_size()
    out_map = tensor_map(index, out.data_ptr(), 1, (size * n, m), (size * out.stride(0),), (64, 16), 64)
    return b"".join((x_map, by_slab(values, k // 2, 64, 64), by_slab(meta, k // 8, 16, 0), t_map, up_map, out_map))
