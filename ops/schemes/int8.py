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
_CPU_ELEMENTS = 1 << 19  # at a time: larger temporaries would be fresh pages, which cost as much as the arithmetic


def _plan_rotated(n: int, k: int) -> WeightFormat:
    group = rotation_group(k)
    return WeightFormat("int8_convrot" if group else "int8_row", n, k, rotation=group)


def _round_rows(w: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """In one pass where there is a kernel. A conversion that has none is slower, which is not worth a warning."""
    problem = Quantize(w.shape[0], w.shape[1], w.dtype, rotation=rotation, exact=True)
    with suppress(NoKernelError):
        return select(QUANTIZE_WEIGHT, problem, w.device).launch(w.contiguous(), PLAIN, None)
    count = min(w.numel() // _CPU_ELEMENTS, len(w)) if w.is_cpu else 0
    if count < 2:
        return act_quant_ref(w, PLAIN, rotation)
    codes, scale = w.new_empty(w.shape, dtype=torch.int8), w.new_empty(len(w), dtype=torch.float32)
    for rows, *parts in zip(*(tensor.tensor_split(count) for tensor in (w, codes, scale)), strict=True):
        for part, result in zip(parts, act_quant_ref(rows, PLAIN, rotation), strict=True):
            part.copy_(result)
    return codes, scale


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
