"""Symmetric INT8 with a scale per channel or per tensor, in the layout of ComfyUI's own files."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ...kernels.quantize.prologue import PLAIN, SCALE_FLOOR
from ...kernels.quantize.ref import act_quant_ref
from ...kernels.quantize.rotation import rotation_group
from .. import sparsity
from ..weights import QuantWeight, WeightFormat
from .base import Scheme

W8A8_SCHEMES = ("int8_convrot", "int8_row", "int8_tensor")


def _plan_rotated(n: int, k: int) -> WeightFormat:
    group = rotation_group(k)
    return WeightFormat("int8_convrot" if group else "int8_row", n, k, rotation=group)


def quantize(w: Tensor, fmt: WeightFormat) -> QuantWeight:
    if fmt.scheme == "int8_tensor":
        low, high = torch.aminmax(w)
        scale = (torch.maximum(-low, high).float() / 127).clamp_min(SCALE_FLOOR)
        codes, _ = act_quant_ref(w, PLAIN, fmt.rotation, static_scale=scale)
    else:
        codes, scale = act_quant_ref(w, PLAIN, fmt.rotation)
        scale = scale[:, None]
    if fmt.sparse:
        values, meta = sparsity.compress(codes)
        return QuantWeight(fmt, values, scale, meta=meta)
    return QuantWeight(fmt, codes, scale)


def dense_codes(weight: QuantWeight, rows: slice) -> Tensor:
    """Int8 [rows, K], with the zeros of a 2:4 weight put back."""
    return weight.codes[rows] if weight.meta is None else sparsity.expand(weight.codes[rows], weight.meta[rows])


def row_scales(weight: QuantWeight, rows: slice) -> Tensor:
    """[rows, 1], or [1, 1] for a scale per tensor."""
    scale = weight.scale.reshape(-1, 1)
    return scale if scale.shape[0] == 1 else scale[rows]


def decode(weight: QuantWeight, rows: slice) -> Tensor:
    return dense_codes(weight, rows).float().mul_(row_scales(weight, rows))


_W8A8_BACKENDS = ("tc", "sparse", "int_mm", "dequant", "bnb")
SCHEMES = (
    Scheme("int8_convrot", _plan_rotated, quantize, decode, _W8A8_BACKENDS),
    Scheme("int8_row", partial(WeightFormat, "int8_row"), quantize, decode, _W8A8_BACKENDS),
    Scheme("int8_tensor", partial(WeightFormat, "int8_tensor"), quantize, decode, _W8A8_BACKENDS),
)
