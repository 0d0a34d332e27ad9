"""Formats for float activations: INT8 and INT4, by channel or in groups, dense or 2:4; FP6 (E3M2) and FP5 (E2M2)."""

from __future__ import annotations

from functools import cache, partial

import torch
from torch import Tensor

from ...kernels.quantize.prologue import SCALE_FLOOR
from ...kernels.runtime.memory import row_chunks
from ...kernels.weight_only.packing import Layout, pack
from ...kernels.weight_only.ref import MIDDLE, dequantize_ref, in_groups, minifloat_values
from .. import sparsity
from ..weights import QuantWeight, WeightFormat
from . import int8
from .base import Scheme

BITS = {"int8_weight": 8, "int4_weight": 4, "fp6_weight": 6, "fp5_weight": 5}
# The schemes whose group can be chosen, and the choices as people write them.
GROUPED = ("int4_weight", "int8_weight")
GROUP_SIZES = {"32": 32, "64": 64, "128": 128, "256": 256, "channel": 0}
_SHRUNK = (0.95, 0.9, 0.85)  # narrower INT4 grids to try: they clip a group's extremes, and round the rest more finely


@cache
def layout_of(fmt: WeightFormat) -> Layout:
    """For a weight-only format, or a W8A8 one, whose weights are those of `int8_weight`."""
    if fmt.group not in (GROUP_SIZES.values() if fmt.scheme in GROUPED else (0,)):
        raise ValueError(f"{fmt.scheme} cannot have groups of {fmt.group}")
    bits = BITS.get(fmt.scheme, 8)
    if fmt.sparse and (bits in (5, 6) or fmt.in_features % 8):
        raise ValueError(f"{fmt.scheme} has no 2:4 form for {fmt.in_features} input features")
    return Layout(fmt.out_features, fmt.in_features, bits, fmt.group, fmt.sparse)


def mismatch(weight: QuantWeight) -> str | None:
    """How tensors from outside differ from what their format needs, or None. Kernels trust them to fit."""
    layout = layout_of(weight.format)
    table = (layout.n, layout.groups)
    per_tensor = layout.bits == 8 and not layout.group and weight.scale.numel() == 1
    needs = {
        "codes": (torch.int8 if layout.bits == 8 else torch.uint8, (layout.n, layout.row_bytes)),
        "scale": (torch.bfloat16 if layout.group else torch.float32, weight.scale.shape if per_tensor else table),
        "zero": (torch.uint8, table) if layout.bits == 4 and not layout.sparse else None,
        "meta": (torch.uint8, (layout.n, layout.k // 8)) if layout.sparse else None,
    }
    for name, needed in needs.items():
        tensor = getattr(weight, name)
        found = None if tensor is None else (tensor.dtype, tuple(tensor.shape))
        if found != needed:
            return f"{name} should be {needed or 'absent'}, but is {found or 'absent'}"
    return None


def _stored_scale(step: Tensor, layout: Layout) -> Tensor:
    """Codes are rounded against the scale as it will be stored, so that rounding the scale costs nothing."""
    step = step.clamp_min(SCALE_FLOOR)
    # Rounded up: a smaller step would clip the group's largest value.
    return (step * (1 + 2**-8)).bfloat16() if layout.group else step


def _round_minifloat(w: Tensor, layout: Layout) -> dict[str, Tensor]:
    levels = minifloat_values(layout.bits, w.device).chunk(2)[0]
    scale = _stored_scale(w.abs().amax(1, keepdim=True) / levels[-1], layout)
    magnitude = torch.bucketize(w.abs() / scale, (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8)
    return {"codes": pack(magnitude | (w < 0).to(torch.uint8) << layout.bits - 1, layout.bits), "scale": scale}


def _round_integer(w: Tensor, layout: Layout) -> dict[str, Tensor]:
    fields = {}
    if layout.sparse:
        w, fields["meta"] = sparsity.compress(w)
    groups = in_groups(w, layout)
    low, high = torch.aminmax(groups, dim=2, keepdim=True)
    low, high = low.clamp_max(0), high.clamp_min(0)
    if layout.bits == 8:
        scale = _stored_scale(torch.maximum(-low, high) / 127, layout)
        codes = (groups / scale).round_().to(torch.int8).flatten(1)[:, : layout.stored]
        return fields | {"codes": codes, "scale": scale[..., 0]}
    codes, scale, zero, error = _int4_grid(groups, low, high, 1.0, layout)
    for share in _SHRUNK:
        *other, other_error = _int4_grid(groups, low, high, share, layout)
        codes, scale, zero = (b.where(other_error < error, a) for a, b in zip((codes, scale, zero), other, strict=True))
        error = error.minimum(other_error)
    if not layout.sparse:
        fields["zero"] = zero[..., 0].to(torch.uint8)
    return fields | {"codes": pack(codes.flatten(1)[:, : layout.stored], 4), "scale": scale[..., 0]}


def _int4_grid(
    groups: Tensor, low: Tensor, high: Tensor, share: float, layout: Layout
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, scales, zero points and errors for sixteen levels that span `share` of each group's range."""
    full = (torch.maximum(-low / 8, high / 7) if layout.sparse else (high - low) / 15).clamp_min(SCALE_FLOOR)
    scale = _stored_scale(full * share, layout)
    zero = torch.full_like(full, MIDDLE) if layout.sparse else (7.5 - (low + high) / scale / 2).round_().clamp_(0, 15)
    exact = (groups / scale).add_(zero)
    codes = exact.round().clamp_(0, 15)
    # The fourth power spares the largest weights, and gives better models than the square does.
    error = exact.sub_(codes).square_().square_().sum(2, keepdim=True) * (scale / full) ** 4
    return codes.to(torch.uint8), scale, zero, error


def quantize(w: Tensor, fmt: WeightFormat) -> QuantWeight:
    layout = layout_of(fmt)
    if layout.bits == 8 and not layout.group:
        return int8.quantize(w, fmt)
    round_rows = _round_minifloat if layout.bits in (5, 6) else _round_integer
    parts = [round_rows(w[rows].float().contiguous(), layout) for rows in row_chunks(*w.shape)]
    return QuantWeight(fmt, **{name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def decode(weight: QuantWeight, rows: slice) -> Tensor:
    return dequantize_ref(layout_of(weight.format), weight.codes, weight.scale, weight.zero, weight.meta, rows)


_PRUNABLE = ("tc", "sparse", "dequant")
SCHEMES = (
    Scheme("int8_weight", partial(WeightFormat, "int8_weight"), quantize, decode, _PRUNABLE),
    Scheme("int4_weight", partial(WeightFormat, "int4_weight", group=128), quantize, decode, _PRUNABLE),
    Scheme("fp6_weight", partial(WeightFormat, "fp6_weight"), quantize, decode),
    Scheme("fp5_weight", partial(WeightFormat, "fp5_weight"), quantize, decode),
)
