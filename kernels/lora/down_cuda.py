"""A side branch's down-projection for NVIDIA cards from Ampere on: `down_cuda.cu`."""

from __future__ import annotations

import struct
from functools import cache

import torch
from torch import Tensor

from ..gemm.epilogue import HALF_NAMES
from ..runtime import nvrtc
from ..runtime.device import card
from ..runtime.driver import Kernel
from ..runtime.memory import empty

TOKENS, RANKS, WARPS = 40, 32, 16  # 40 tokens make one full wave of an image's 4,000 to 5,000 on a large card
_PARAMS = struct.Struct("<4Q3i4x")


def source(dtype: torch.dtype) -> str:
    defines = {"TYPE": HALF_NAMES[dtype], "TOKENS": TOKENS, "RANKS": RANKS, "WARPS": WARPS}
    return nvrtc.source("lora/down_cuda.cu", defines=defines)


@cache
def _kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    return Kernel(source(dtype), "w8a8_project", device, 32 * WARPS, overlap=True)


def project_codes_cuda(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor | None:
    """As `project_codes_ref` for contiguous operands, or None unless `down` has 16 bits and K is a multiple of 64.

    Also None past two waves of blocks. Each block reads its own copy of `down`, and Triton's larger tiles then win.
    """
    (m, k), rank, dtype, device = a.shape, down.size(0), down.dtype, a.device
    a_at, down_at = a.data_ptr(), down.data_ptr()
    blocks = -(-m // TOKENS) * -(-rank // RANKS)
    if dtype not in HALF_NAMES or k & 63 or (a_at | down_at) & 15 or blocks > 2 * card(device).processors:
        return None
    t = empty((m, rank), dtype, device)
    params = _PARAMS.pack(a_at, a_scale.data_ptr(), down_at, t.data_ptr(), m, k, rank)
    _kernel(device, dtype)(blocks, params)
    return t
