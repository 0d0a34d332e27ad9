"""The dense INT8 GEMM for Hopper: `cuda/gemm_hopper.cu`, and the choice of its tile."""

from __future__ import annotations

import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

import torch
from torch import Tensor

from . import nvrtc
from .driver import NO_TENSOR_MAP, Kernel, tensor_map
from .epilogue import HALF_NAMES, Epilogue
from .wgmma import wgmma_wrapper

WIDTHS = (256, 224, 192, 160, 128, 64)
SHARED_BYTES = 227 << 10
_EPILOGUE_BYTES = 128 * 80 + 4 * 256 * 16 + 128  # staging, operand slots and barriers
_PARAMS = struct.Struct("<128s128s128s128s6Q3q7i28x")
EXTRA: dict[str, object] = {"STORE(p,v)": "*(p)=(v)"}
BAND = 8


def source(dtype: torch.dtype, width: int, rank_steps: int) -> str:
    stages = min((SHARED_BYTES - _EPILOGUE_BYTES - 16 * width) // (128 * (128 + width)), 8)
    defines = {"OUT": HALF_NAMES[dtype], "WIDTH": width, "STAGES": stages, "RANK_STEPS": rank_steps}
    prelude = wgmma_wrapper("mma_int8", width, "s8") + wgmma_wrapper("mma_float", width, HALF_NAMES[dtype])
    return nvrtc.source(
        "hopper_ring.cuh", "gemm_hopper.cu", defines={**defines, "SHARED_BYTES": SHARED_BYTES, **EXTRA}, prelude=prelude
    )


@cache
def _kernels(device: torch.device, dtype: torch.dtype, rank_steps: int) -> tuple[dict[int, Kernel], int]:
    """Every width at once, so that no later token count waits for the compiler; and how many clusters fit."""
    texts = [source(dtype, width, rank_steps) for width in WIDTHS]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda text: nvrtc.compile_cubin(text, "sm_90a"), texts))
    kernels = [Kernel(text, "w8a8_gemm_hopper", device, 384, SHARED_BYTES, overlap=True) for text in texts]
    return dict(zip(WIDTHS, kernels, strict=True)), kernels[0].resident_clusters(2)


@lru_cache(maxsize=4096)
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


def fits(a: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> bool:
    """Whether the kernel takes these operands: one 16-bit dtype, and every row on a 16-byte boundary."""
    dtype = out.dtype
    bits = a.data_ptr() | b.data_ptr() | a.stride(0) | b.stride(0) | 2 * b.shape[0]
    for tensor in (out, *epilogue):
        if tensor is not None:
            if tensor.dtype != dtype:
                return False
            bits |= tensor.data_ptr() | (2 * tensor.stride(0) if tensor.dim() == 2 else 0)
    return dtype in HALF_NAMES and not bits & 15 and b.dtype == torch.int8 and b_scale.dtype == torch.float32


def gemm_hopper(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor, width: int = 0
) -> Tensor:
    """As `gemm_dense_ref`, for operands that `fits` accepts. `width` forces a tile."""
    return launch(_kernels(a.device, out.dtype, rank_steps_for(epilogue)), a, a_scale, b, b_scale, epilogue, out, width)


def rank_steps_for(epilogue: Epilogue) -> int:
    rank = 0 if epilogue.t is None else epilogue.t.shape[1]
    return 4 if rank > 32 else 2 if rank else 0


def launch(
    loaded: tuple[dict[int, Kernel], int],
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    epilogue: Epilogue,
    out: Tensor,
    width: int,
) -> Tensor:
    """Run a kernel built on `hopper_ring.cuh`. `loaded` is the kernels by width, and how many clusters fit."""
    bias, t, up, gate, residual = epilogue
    index, (m, k), n = a.device.index, a.shape, b.shape[0]
    rank = 0 if t is None else t.shape[1]
    kernels, clusters = loaded
    width, blocks, band = schedule(m, n, clusters, width)
    t_map = up_map = NO_TENSOR_MAP
    if t is not None and up is not None:
        t_map = tensor_map(index, t.data_ptr(), 2, (rank, m), (2 * rank,), (64, 128))
        up_map = tensor_map(index, up.data_ptr(), 2, (rank, n), (2 * rank,), (64, width // 2))
    gates = 1 if gate is None else gate.shape[0]
    params = _PARAMS.pack(
        tensor_map(index, a.data_ptr(), 1, (k, m), (a.stride(0),), (128, 128)),
        tensor_map(index, b.data_ptr(), 1, (k, n), (b.stride(0),), (128, width // 2)),
        t_map,
        up_map,
        a_scale.data_ptr(),
        b_scale.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if gate is None else gate.data_ptr(),
        0 if residual is None else residual.data_ptr(),
        out.data_ptr(),
        0 if gate is None or gates == 1 else gate.stride(0),
        0 if residual is None else residual.stride(0),
        out.stride(0),
        *(m, n, k, rank, b_scale.numel() > 1, m // gates, band),
    )
    kernels[width](blocks, params)
    return out
