"""The per-token quantizer for NVIDIA cards from Ampere on: `cuda/act_quant.cu`. It needs no Triton."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import nvrtc
from .device import card
from .driver import Kernel
from .epilogue import HALF_NAMES
from .prologue import ACTIVATIONS, NORMS, PLAIN, Prologue
from .rotation import GROUPS

MAX_FEATURES = 32768  # what one block's registers hold
_PARAMS = struct.Struct("<7Q4q2i2f")
_CODES = {torch.int8: 1, torch.float8_e4m3fn: 2}
_ROTATIONS = (0, *GROUPS)


def block_shape(k: int, norm: str | None) -> tuple[int, int]:
    """Warps in a block and spans of 256 features for each."""
    spans = -(-k // 256)
    # Measured on an H100: three spans a warp stream best, and a norm's extra reductions favour fewer warps.
    warps = min(-(-spans // (5 if norm else 3)), 32)
    return warps, -(-spans // warps)


def source(
    dtype: torch.dtype,
    k: int,
    rotation: int,
    codes: torch.dtype,
    static: bool = False,
    act: str | None = None,
    norm: str | None = None,
    scale: torch.dtype | None = None,
    shift: torch.dtype | None = None,
    head: int = 0,
) -> str:
    warps, spans = block_shape(k, norm)
    defines = {
        "IN": HALF_NAMES[dtype],
        "MOD": HALF_NAMES.get(scale or shift or dtype, "f32"),
        "K": k,
        "HEAD": head,
        "WARPS": warps,
        "SPANS": spans,
        "ACT": ACTIVATIONS[act].code if act else 0,
        "GATED": act is not None and ACTIVATIONS[act].gated,
        "NORM": NORMS[norm],
        "SCALE": scale is not None,
        "SHIFT": shift is not None,
        "ROTATION": rotation,
        "STATIC_SCALE": static,
        "CODES": _CODES.get(codes, 0),
    }
    return nvrtc.source("act_quant.cu", defines=defines)


@cache
def _kernel(device: torch.device, *variant: Any) -> Kernel:
    _, k, _, _, _, _, norm, *_ = variant
    return Kernel(source(*variant), "w8a8_act_quant", device, 32 * block_shape(k, norm)[0], overlap=True)


def fits(x: Tensor, prologue: Prologue, rotation: int, dtype: torch.dtype, static_scale: Tensor | None) -> bool:
    """Whether the kernel takes this call: 16-bit input, rows on 16-byte boundaries, and a row that fits a block."""
    k = x.shape[1]
    bits = x.data_ptr() | 2 * x.stride(0)
    if prologue is not PLAIN:
        k = prologue.features(k)
        _, _, _, scale, shift, _, head = prologue
        for tensor in (scale, shift, head):
            if tensor is not None:
                bits |= tensor.data_ptr() | 2 * tensor.stride(0) | 2 * tensor.shape[1]
        if scale is not None and shift is not None and scale.dtype != shift.dtype:
            return False
    if dtype == torch.float8_e4m3fn:
        if card(x.device).sm < 89:
            return False
    elif static_scale is not None or (dtype != torch.int8 and dtype != x.dtype):
        return False
    return x.dtype in HALF_NAMES and not (bits | 2 * k) & 15 and k <= MAX_FEATURES and rotation in _ROTATIONS


def act_quant_cuda(
    x: Tensor, prologue: Prologue, rotation: int, dtype: torch.dtype, static_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `act_quant_ref`, for a call that `fits` accepts."""
    act, norm, eps, scale, shift, offset, head = prologue
    m, k = x.shape
    k = prologue.features(k)
    device = x.device
    codes = torch.empty(m, k, dtype=dtype, device=device)
    scales = torch.empty(m, dtype=torch.float32, device=device)
    if not m:
        return codes, scales
    scale_at, scale_stride, scale_rows, scale_dtype = _describe(scale)
    shift_at, shift_stride, shift_rows, shift_dtype = _describe(shift)
    head_at, head_stride, head_width = (0, 0, 0) if head is None else (head.data_ptr(), head.stride(0), head.shape[1])
    static_at = 0 if static_scale is None else static_scale.data_ptr()
    kernel = _kernel(
        device, x.dtype, k, rotation, dtype, bool(static_at), act, norm, scale_dtype, shift_dtype, head_width
    )
    params = _PARAMS.pack(
        *(x.data_ptr(), head_at, scale_at, shift_at, static_at, codes.data_ptr(), scales.data_ptr()),
        *(x.stride(0), head_stride, scale_stride, shift_stride, m // scale_rows, m // shift_rows, eps, offset),
    )
    kernel(m, params)
    return codes, scales


def _describe(rows: Tensor | None) -> tuple[int, int, int, torch.dtype | None]:
    return (0, 0, 1, None) if rows is None else (rows.data_ptr(), rows.stride(0), rows.shape[0], rows.dtype)
