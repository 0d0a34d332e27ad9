"""Symmetric INT8 with a scale per channel or per tensor, in the layout of ComfyUI's own files."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ...kernels.quantize.prologue import PLAIN, SCALE_FLOOR
from ...kernels.quantize.ref import act_quant_ref
from ...kernels.quantize.rotation import rotation_group
from ...kernels.quantize.table import QUANTIZE_WEIGHT, Quantize
from .. import sparsity
from ..select import NoKernelError, select
from ..weights import QuantWeight, WeightFormat
from .base import Scheme

W8A8_SCHEMES = ("int8_convrot", "int8_row", "int8_tensor")


def _plan_rotated(n: int, k: int) -> WeightFormat:
    group = rotation_group(k)
    return WeightFormat("int8_convrot" if group else "int8_row", n, k, rotation=group)


def _round_rows(w: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """In one pass where there is a kernel. A conversion that has none is slower, which is not worth a warning."""
    problem = Quantize(w.shape[0], w.shape[1], w.dtype, rotation=rotation, exact=True)
    with suppress(NoKernelError):
        return select(QUANTIZE_WEIGHT, problem, w.device).launch(w.contiguous(), PLAIN, None)
    return act_quant_ref(w, PLAIN, rotation)


def quantize(w: Tensor, fmt: WeightFormat) -> QuantWeight:
    if fmt.scheme == "int8_tensor":
        low, high = torch.aminmax(w)
        scale = (torch.maximum(-low, high).float() / 127).clamp_min(SCALE_FLOOR)
        codes, _ = act_quant_ref(w, PLAIN, fmt.rotation, static_scale=scale)
    else:
        codes, scale = _round_rows(w, fmt.rotation)
        scale = scale[:, None]
    if fmt.sparse:
        values, meta = sparsity.compress(codes)
        return QuantWeight(fmt, values, scale, meta=meta)
    return QuantWeight(fmt, codes, scale)


def decode(weight: QuantWeight, rows: slice) -> Tensor:
    codes = weight.codes[rows] if weight.meta is None else sparsity.expand(weight.codes[rows], weight.meta[rows])
    scale = weight.scale.reshape(-1, 1)
    return codes.float().mul_(scale if len(scale) == 1 else scale[rows])


_W8A8_BACKENDS = ("tc", "sparse", "int_mm", "dequant", "bnb")
SCHEMES = (
    Scheme("int8_convrot", _plan_rotated, quantize, decode, _W8A8_BACKENDS),
    Scheme("int8_row", partial(WeightFormat, "int8_row"), quantize, decode, _W8A8_BACKENDS),
    Scheme("int8_tensor", partial(WeightFormat, "int8_tensor"), quantize, decode, _W8A8_BACKENDS),
)
