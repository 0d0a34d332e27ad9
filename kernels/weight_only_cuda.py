"""The few-token matmul for NVIDIA cards from Ampere on: `cuda/weight_only.cu`. It needs no Triton."""

from __future__ import annotations

import struct
from functools import cache

import torch
from torch import Tensor

from . import nvrtc
from .device import card
from .driver import Kernel
from .epilogue import HALF_NAMES
from .packing import Layout

TOKENS = 16
TILES = 2
_PARAMS = struct.Struct("<7Qq5i4x")


def source(dtype: torch.dtype, bits: int, group: int, sparse: bool) -> str:
    defines = {"HALF": HALF_NAMES[dtype], "BITS": bits, "GROUP": group, "SPARSE": sparse, "TILES": TILES}
    defines |= {"PREFETCH": 0, "FAKE": 0, "MAX_THREADS": 512 if sparse else 640}
    return nvrtc.source("weight_only.cu", defines=defines, prelude="constexpr int UNROLL = 1;")


def split_warps(layout: Layout, processors: int) -> int:
    """The warps of a block, which split K between them: enough that a narrow layer still fills the card."""
    blocks = -(-layout.n // (16 * TILES))
    return max(min(20 * processors // blocks, layout.k // 128, 16), 2)


@cache
def _kernel(layout: Layout, dtype: torch.dtype, device: torch.device) -> Kernel:
    warps = split_warps(layout, card(device).processors)
    text = source(dtype, layout.bits, layout.group, layout.sparse)
    text += f"// {warps} warps"  # a module of its own, since the shared-memory limit is set on the function
    return Kernel(text, "weight_only", device, 32 * warps, warps * TOKENS * (16 * TILES + 4) * 4)


def fits(x: Tensor, layout: Layout, codes: Tensor, meta: Tensor | None) -> bool:
    """Whether the kernel takes this call: 16-bit input, and rows made of whole, aligned 16-byte loads."""
    addresses = x.data_ptr() | 2 * x.stride(0) | codes.data_ptr() | (0 if meta is None else meta.data_ptr())
    return x.dtype in HALF_NAMES and not addresses & 15 and not layout.k % (128 if layout.sparse else 32)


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
    m, n = x.shape[0], layout.n
    out = x.new_empty((m, n))
    if bias is not None and bias.dtype != x.dtype:
        bias = bias.to(x.dtype)
    params = _PARAMS.pack(
        *[0 if tensor is None else tensor.data_ptr() for tensor in (x, codes, scale, zero, meta, bias, out)],
        *(2 * x.stride(0), m, n, layout.k, codes.shape[1], scale.numel() // n),
    )
    _kernel(layout, x.dtype, x.device)(-(-m // TOKENS) * -(-n // (16 * TILES)), params)
    return out
