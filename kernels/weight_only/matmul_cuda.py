"""The few-token matmul for NVIDIA cards from Ampere on: `matmul_cuda.cu`. It needs no Triton."""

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
from .packing import Layout

TOKENS, CHANNELS, STEP = 16, 32, 128  # of a block, and the columns that one of its warps takes at a time
_RESIDENT_WARPS = 20  # on a multiprocessor, at 96 registers a thread
_PARAMS = struct.Struct("<7Qq3i4x")


def split_warps(layout: Layout, processors: int) -> int:
    """The warps of a block, which split K between them: as many as leave all blocks resident at once.

    Measured on an H100 only, where odd counts and a second wave of blocks were both slower.
    """
    blocks_each = -(-layout.n // (CHANNELS * processors))
    return min(max(_RESIDENT_WARPS // blocks_each // 2 * 2, 4), 16, -(-layout.k // STEP))


def source(layout: Layout, dtype: torch.dtype, warps: int) -> str:
    defines = {
        **{"HALF": HALF_NAMES[dtype], "BITS": layout.bits, "GROUP": layout.group, "SPARSE": layout.sparse},
        **{"K": layout.k, "ROW_BYTES": layout.row_bytes, "GROUPS": layout.groups},
        **{"WARPS": warps, "MIN_BLOCKS": _RESIDENT_WARPS // max(warps, 4)},
    }
    return nvrtc.source("weight_only/matmul_cuda.cu", defines=defines)


@cache
def _kernel(layout: Layout, dtype: torch.dtype, device: torch.device) -> Kernel:
    warps = split_warps(layout, card(device).processors)
    return Kernel(source(layout, dtype, warps), "w8a8_weight_only", device, 32 * warps, warps * TOKENS * STEP * 2)


def fits(x: Tensor, layout: Layout, codes: Tensor, meta: Tensor | None) -> bool:
    """Whether the kernel takes this call: 16-bit input, a block's worth of channels, and whole, aligned loads."""
    n, k, _, _, sparse = layout
    addresses = x.data_ptr() | 2 * x.stride(0) | codes.data_ptr() | (0 if meta is None else meta.data_ptr())
    return x.dtype in HALF_NAMES and n >= CHANNELS and not addresses & 15 and not k % (STEP if sparse else 32)


def weight_only_cuda(
    x: Tensor,
    layout: Layout,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    meta: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """As `weight_only`, for a call that `fits` accepts."""
    m, n, dtype, device = x.shape[0], layout.n, x.dtype, x.device
    out = empty((m, n), dtype, device)
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (x, codes, scale, zero, meta, bias, out)]
    params = _PARAMS.pack(*addresses, 2 * x.stride(0), m, n, scale.numel() > 1)
    _kernel(layout, dtype, device)(-(-m // TOKENS) * -(-n // CHANNELS), params)
    return out
