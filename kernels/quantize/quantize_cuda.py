"""The per-token quantizer for NVIDIA cards from Ampere on: `quantize_cuda.cu`. It needs no Triton."""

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
from .prologue import ACTIVATIONS, NORMS, Prologue
from .rotation import GROUPS

MAX_FEATURES = 32768  # what one block's registers hold
_PARAMS = struct.Struct("<7Q4q3i2f4x")
_CODES = {torch.int8: 1, torch.float8_e4m3fn: 2}
_ROTATIONS = (0, *GROUPS)
_ABSENT = (0, 0, 1, None)


def block_shape(k: int, norm: str | None) -> tuple[int, int, int]:
    """Warps for a token, spans of 256 features for a warp, and tokens in a block."""
    spans = -(-k // 256)
    if spans <= 5:  # blocks this small would finish faster than the GPU can start them
        return 1, spans, 4
    # Measured on an H100: three spans a warp stream best, and a norm's extra reductions favour fewer warps.
    warps = min(-(-spans // (5 if norm else 3)), 32)
    return warps, -(-spans // warps), 1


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
    warps, spans, tokens = block_shape(k, norm)
    defines = {
        "IN": HALF_NAMES[dtype],
        "MOD": HALF_NAMES.get(scale or shift or dtype, "f32"),
        "K": k,
        "HEAD": head,
        "WARPS": warps,
        "SPANS": spans,
        "TOKENS": tokens,
        "ACT": ACTIVATIONS[act].code if act else 0,
        "GATED": act is not None and ACTIVATIONS[act].gated,
        "NORM": NORMS[norm],
        "SCALE": scale is not None,
        "SHIFT": shift is not None,
        "ROTATION": rotation,
        "STATIC_SCALE": static,
        "CODES": _CODES.get(codes, 0),
    }
    return nvrtc.source("quantize/quantize_cuda.cu", defines=defines)


@cache
def _kernel(
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    rotation: int,
    codes: torch.dtype,
    static: bool,
    act: str | None = None,
    norm: str | None = None,
    scale: torch.dtype | None = None,
    shift: torch.dtype | None = None,
    head: int = 0,
) -> tuple[Kernel, int, int] | None:
    """The kernel for an input of this `width`, the features that it writes, and the tokens in a block."""
    k = Prologue(act).features(width) + head
    rounds = card(device).sm >= 89 if codes == torch.float8_e4m3fn else codes in (torch.int8, dtype) and not static
    shaped = not (k | head) & 7 and 0 < k <= MAX_FEATURES and rotation in _ROTATIONS
    if not (rounds and shaped and dtype in HALF_NAMES and (scale is None or shift is None or scale == shift)):
        return None
    warps, _, tokens = block_shape(k, norm)
    text = source(dtype, k, rotation, codes, static, act, norm, scale, shift, head)
    return Kernel(text, "w8a8_act_quant", device, 32 * warps * tokens, overlap=True), k, tokens


def act_quant_cuda(
    x: Tensor, prologue: Prologue, rotation: int, dtype: torch.dtype, static_scale: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """As `act_quant_ref`, or None unless the input has 16 bits, its rows start on 16 bytes and one fits a block."""
    act, norm, eps, scale, shift, offset, head = prologue
    (m, width), device, x_at, x_stride = x.shape, x.device, x.data_ptr(), x.stride(0)
    scale_at, scale_stride, scale_rows, scale_dtype = _ABSENT if scale is None else _describe(scale)
    shift_at, shift_stride, shift_rows, shift_dtype = _ABSENT if shift is None else _describe(shift)
    head_at, head_stride, head_width = (0, 0, 0) if head is None else (head.data_ptr(), head.stride(0), head.size(1))
    if (x_at | scale_at | shift_at | head_at) & 15 or (x_stride | scale_stride | shift_stride | head_stride) & 7:
        return None
    static_at = 0 if static_scale is None else static_scale.data_ptr()
    found = _kernel(
        device, x.dtype, width, rotation, dtype, static_at > 0, act, norm, scale_dtype, shift_dtype, head_width
    )
    if found is None:
        return None
    kernel, k, tokens = found
    codes, scales = empty((m, k), dtype, device), empty((m,), torch.float32, device)
    if m:
        params = _PARAMS.pack(
            x_at, head_at, scale_at, shift_at, static_at, codes.data_ptr(), scales.data_ptr(),
            x_stride, head_stride, scale_stride, shift_stride, m, m // scale_rows, m // shift_rows, eps, offset,
        )  # fmt: skip
        kernel(-(-m // tokens), params)
    return codes, scales


def _describe(rows: Tensor) -> tuple[int, int, int, torch.dtype | None]:
    if rows.dim() == 1:
        return rows.data_ptr(), 0, 1, rows.dtype
    return rows.data_ptr(), rows.stride(0), rows.size(0), rows.dtype
