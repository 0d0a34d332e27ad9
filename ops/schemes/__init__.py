"""The number formats. A new one is a module with a `SCHEMES` tuple, listed here."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.quantize.rotation import apply_blocks, rotate
from ...kernels.runtime.memory import row_chunks
from ..weights import QuantWeight, WeightFormat
from . import block, fp8, int8, weight_only
from .base import Scheme

SCHEMES: dict[str, Scheme] = {
    scheme.name: scheme for module in (int8, block, fp8, weight_only) for scheme in module.SCHEMES
}


def plan_format(scheme: str, out_features: int, in_features: int) -> WeightFormat:
    return SCHEMES[scheme].plan(out_features, in_features)


def quantize(w: Tensor, fmt: WeightFormat) -> QuantWeight:
    """Round a float [N, K] weight to nearest, on its own device."""
    return SCHEMES[fmt.scheme].quantize(w.detach(), fmt)


def decode(weight: QuantWeight, rows: slice = slice(None)) -> Tensor:
    """Float32 rows as stored: still rotated, and without the low-rank correction."""
    return SCHEMES[weight.format.scheme].decode(weight, rows)


def dequantize(weight: QuantWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The float [N, K] weight that computes the same as `weight`."""
    fmt = weight.format
    out = weight.codes.new_empty((fmt.out_features, fmt.in_features), dtype=dtype)
    for rows in row_chunks(fmt.out_features, fmt.in_features):
        w = rotate(decode(weight, rows), fmt.rotation)
        if weight.basis is not None:
            w = apply_blocks(w, weight.basis.T)
        if weight.input_gain is not None:
            w = w * weight.input_gain
        if weight.down is not None and weight.up is not None:
            w = w + weight.up[rows].float() @ weight.down.float()
        out[rows] = w
    return out
