"""The block-scaled INT8 GEMM for Hopper: `gemm_hopper.cu`.

Triton waits for each block's product before it scales it, which leaves its version no faster than bf16 on the H100.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ..gemm.dense_hopper import SHARED_BYTES, launch
from ..gemm.epilogue import HALF_NAMES, Epilogue
from ..include.wgmma import wgmma_wrapper
from ..runtime import nvrtc
from ..runtime.driver import Kernel

BLOCK = 128


def source(dtype: torch.dtype, rank_steps: int) -> str:
    out = HALF_NAMES[dtype]
    defines = {"OUT": out, "WIDTH": BLOCK, "STAGES": 5, "RANK_STEPS": rank_steps, "SHARED_BYTES": SHARED_BYTES}
    prelude = wgmma_wrapper("mma_int8", BLOCK, "s8") + wgmma_wrapper("mma_float", BLOCK, out)
    return nvrtc.source("include/hopper_ring.cuh", "blockscale/gemm_hopper.cu", defines=defines, prelude=prelude)


@cache
def _kernels(device: torch.device, dtype: torch.dtype, rank_steps: int) -> tuple[dict[int, Kernel], int]:
    kernel = Kernel(source(dtype, rank_steps), "w8a8_gemm_block_hopper", device, 384, SHARED_BYTES, overlap=True)
    return {BLOCK: kernel}, kernel.resident_clusters(2)


def gemm_block_hopper(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor
) -> Tensor | None:
    """As `gemm_block_ref` for blocks of 128, with contiguous scales; None for operands that it does not take."""
    return launch(_kernels, a, a_scale, b, b_scale, epilogue, out, BLOCK)
