"""The quantizer in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.memory import row_chunks
from .prologue import ACTIVATIONS, CODE_LIMITS, PLAIN, SCALE_FLOOR, Prologue, headroom, per_token
from .rotation import rotate


def prologue_ref(x: Tensor, prologue: Prologue, rows: slice) -> Tensor:
    """The prologue's result for some rows of x [M, *], in float32."""
    y = x[rows].float()
    if prologue.act is not None:
        y = ACTIVATIONS[prologue.act].reference(y)
    if prologue.norm == "layer":
        y = y - y.mean(1, keepdim=True)
    if prologue.norm is not None:
        y = y * torch.rsqrt(y.square().mean(1, keepdim=True) + prologue.eps)
    if prologue.scale is not None:
        y = y * (per_token(prologue.scale, x.shape[0], rows).float() + prologue.offset)
    if prologue.shift is not None:
        y = y + per_token(prologue.shift, x.shape[0], rows)
    return y if prologue.head is None else torch.cat([prologue.head[rows].float(), y], 1)


def round_rows(y: Tensor, dtype: torch.dtype = torch.int8, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Float32 [M, K] -> codes and float32 scales [M, 1]: absmax over the code range, unless `scale` is given."""
    limit = CODE_LIMITS[dtype]
    if scale is None:
        scale = (y.abs().amax(1, keepdim=True) / limit).clamp_min(SCALE_FLOOR)
    y = (y / scale).clamp_(-limit, limit)
    return (y if dtype.is_floating_point else y.round_()).to(dtype), scale


def act_quant_ref(
    x: Tensor,
    prologue: Prologue = PLAIN,
    rotation: int = 0,
    dtype: torch.dtype = torch.int8,
    static_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Prologue, rotation, then rounding per token: x [M, *] -> codes [M, K] and float32 scales [M].

    With a `dtype` of 16 or 32 bits values are only divided by their `headroom`, and the scales are not written.
    """
    codes = x.new_empty((x.shape[0], prologue.features(x.shape[1])), dtype=dtype)
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    for rows in row_chunks(x.shape[0], max(x.shape[1], codes.shape[1])):
        y = rotate(prologue_ref(x, prologue, rows), rotation)
        if dtype in CODE_LIMITS:
            y, scale = round_rows(y, dtype, static_scale)
            scales[rows] = scale.reshape(-1)
        codes[rows] = y if headroom(rotation, dtype) == 1 else y / headroom(rotation, dtype)
    return codes, scales
