"""The dense INT8 GEMM for Hopper: `dense_hopper.cu`, and the choice of its tile."""

from __future__ import annotations

import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..include.wgmma import wgmma_wrapper
from ..runtime import nvrtc
from ..runtime.driver import Kernel, tensor_map
from .epilogue import HALF_NAMES, Epilogue

WIDTHS = (256, 224, 192, 160, 128, 64)
SHARED_BYTES = 227 << 10
_EPILOGUE_BYTES = 128 * 80 + 128  # staging and barriers
_PARAMS, _SIZES = struct.Struct("<128s128s128s128s6Q3q56s"), struct.Struct("<7i")
# (device, dtype, RANK_STEPS) -> the kernels by width, and how many clusters the device holds
Loader = Callable[[torch.device, torch.dtype, int], tuple[dict[int, Kernel], int]]
BAND = 8  # row tiles; a wave of 66 clusters then covers a near square, which reads the least


def source(dtype: torch.dtype, width: int, rank_steps: int) -> str:
    stages = min((SHARED_BYTES - _EPILOGUE_BYTES - 16 * width) // (128 * (128 + width)), 8)
    out = HALF_NAMES[dtype]
    defines = {"OUT": out, "WIDTH": width, "STAGES": stages, "RANK_STEPS": rank_steps, "SHARED_BYTES": SHARED_BYTES}
    prelude = wgmma_wrapper("mma_int8", width, "s8") + wgmma_wrapper("mma_float", width, out)
    return nvrtc.source("include/hopper_ring.cuh", "gemm/dense_hopper.cu", defines=defines, prelude=prelude)


@cache
def _kernels(device: torch.device, dtype: torch.dtype, rank_steps: int) -> tuple[dict[int, Kernel], int]:
    """Every width at once, so that no later token count waits for the compiler; and how many clusters fit."""
    texts = [source(dtype, width, rank_steps) for width in WIDTHS]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda text: nvrtc.compile_cubin(text, "sm_90a"), texts))
    kernels = [Kernel(text, "w8a8_gemm_hopper", device, 384, SHARED_BYTES, overlap=True) for text in texts]
    return dict(zip(WIDTHS, kernels, strict=True)), kernels[0].resident_clusters(2)


def schedule(m: int, n: int, clusters: int, width: int = 0) -> tuple[int, int, int]:
    """The tile width, the number of blocks and the band height that should finish first."""
    down = -(-m // 256)

    def cost(width: int) -> int:
        waves = -(-down * -(-n // width) // clusters)
        # A narrow tile loads the same activations for less work, which costs about as much as 32 more columns.
        return waves * (width + 32)

    width = width or min(WIDTHS, key=cost)
    bands = max(round(down / BAND), 1)
    return width, 2 * min(down * -(-n // width), clusters), -(-down // bands)


def gemm_hopper(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor, width: int = 0
) -> Tensor | None:
    """As `gemm_dense_ref`, or None for operands that the kernel does not take. `width` forces a tile."""
    return launch(_kernels, a, a_scale, b, b_scale, epilogue, out, width)


class _Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    operand_map: Callable[[int, bool], bytes]  # (address, whether it is b) -> its tensor map
    side_map: Callable[[int, bool], bytes]  # the same for t and up
    sizes: bytes  # the end of the parameters


@lru_cache(maxsize=512)
def _plan(
    load: Loader,
    device: torch.device,
    dtype: torch.dtype,
    shapes: tuple[torch.Size, torch.Size],
    strides: tuple[int, int],
    rank: int,
    scales: int,
    gates: int,
    width: int,
) -> _Plan | None:
    """All that follows from the shapes. Addresses are no part of it, so weights may move between calls."""
    (m, k), (n, _) = shapes
    if dtype not in HALF_NAMES or (strides[0] | strides[1] | 2 * n) & 15:
        return None
    kernels, clusters = load(device, dtype, 4 if rank > 32 else 2 if rank else 0)
    width, blocks, band = schedule(m, n, clusters, width)

    def maps(element_bytes: int, depth: int, pitches: tuple[int, int]) -> Callable[[int, bool], bytes]:
        @lru_cache(maxsize=1024)
        def describe(address: int, weights: bool) -> bytes:
            rows, box = (n, width // 2) if weights else (m, 128)
            layout = (depth, rows), (pitches[weights],), (128 // element_bytes, box)
            return tensor_map(device.index, address, element_bytes, *layout)

        return describe

    sizes = _SIZES.pack(m, n, k, rank, scales > 1, m // gates, band)
    return _Plan(kernels[width], blocks, maps(1, k, strides), maps(2, rank, (2 * rank, 2 * rank)), sizes)


def launch(
    load: Loader, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor, width: int
) -> Tensor | None:
    """Run a kernel built on `hopper_ring.cuh`, if all floats have one 16-bit dtype and all rows start on 16 bytes."""
    bias, t, up, gate, residual = epilogue
    dtype = out.dtype
    fit = b.dtype is torch.int8 and b_scale.dtype is torch.float32
    bias_at = gate_at = residual_at = t_at = up_at = gate_stride = residual_stride = rank = 0
    gates = 1
    if bias is not None:
        bias_at, fit = bias.data_ptr(), fit and bias.dtype is dtype
    if gate is not None:
        gate_at, gates, fit = gate.data_ptr(), gate.size(0), fit and gate.dtype is dtype
        gate_stride = gate.stride(0) if gates > 1 else 0
    if residual is not None:
        residual_at, residual_stride, fit = residual.data_ptr(), residual.stride(0), fit and residual.dtype is dtype
    if t is not None and up is not None:
        t_at, up_at, rank, fit = t.data_ptr(), up.data_ptr(), t.size(1), fit and t.dtype is up.dtype is dtype
    a_at, b_at, out_at, out_stride = a.data_ptr(), b.data_ptr(), out.data_ptr(), out.stride(0)
    addresses = a_at | b_at | out_at | bias_at | gate_at | residual_at | t_at | up_at
    if not fit or addresses & 15 or (out_stride | gate_stride | residual_stride) & 7:
        return None
    plan = _plan(
        load, a.device, dtype, (a.shape, b.shape), (a.stride(0), b.stride(0)), rank, b_scale.numel(), gates, width
    )
    if plan is None:
        return None
    kernel, blocks, operand_map, side_map, sizes = plan
    params = _PARAMS.pack(
        operand_map(a_at, False), operand_map(b_at, True),
        side_map(t_at, False) if rank else b"", side_map(up_at, True) if rank else b"",
        a_scale.data_ptr(), b_scale.data_ptr(), bias_at, gate_at, residual_at, out_at,
        gate_stride, residual_stride, out_stride, sizes,
    )  # fmt: skip
    kernel(blocks, params)
    return out
