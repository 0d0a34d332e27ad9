"""Deciding, for each weight of a file, whether to keep its codes or to make new ones."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..convert.options import Options
from ..convert.policy import LayerPlan
from ..convert.report import Report
from ..convert.weight import quantize_layer
from ..schemes import SCHEMES
from ..schemes.block import TILED
from ..schemes.fp8 import FP8_SCHEMES
from ..weights import QuantWeight
from .container import CheckpointError, Entry
from .contents import Checkpoint, StoredLayer

Source = Entry | StoredLayer
_AS_STORED = "as stored"
_CONVERSION_OPTIONS = ("exclude", "overrides", "min_features", "group_size", "calibration")

# glibc keeps the holes that each layer's temporaries leave between the results, which can double a load's memory.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def keeps_codes(source: Source, plan: LayerPlan, requantize: bool) -> bool:
    return isinstance(source, StoredLayer) and (not requantize or plan.format == source.format)


def settle(checkpoint: Checkpoint, source: Source, plan: LayerPlan, options: Options, requantize: bool) -> LayerPlan:
    """The plan with the format that the layer will really have. Unless asked to, no option changes a quantized file."""
    if not isinstance(source, StoredLayer):
        as_chosen = checkpoint.quantized and not requantize and plan.format is not None
        return replace(plan, format=None, reason=_AS_STORED) if as_chosen else plan
    if not keeps_codes(source, plan, requantize):
        return replace(plan, reason="; ".join(filter(None, (plan.reason, f"decoded from {source.layout}"))))
    fmt = source.format
    if options.scheme == TILED and fmt.scheme == "int8_block128":  # the same weights; only activations differ
        fmt = replace(fmt, scheme=TILED)
    runs = options.backend in SCHEMES[fmt.scheme].backends and (fmt.sparse or options.backend != "sparse")
    reason = f"{_AS_STORED}, {source.layout}"
    if runs or options.backend == "auto":
        return replace(plan, format=fmt, backend=options.backend, reason=reason)
    return replace(plan, format=fmt, backend="auto", reason=f"{reason}; not {options.backend}")


def quantized_weight(
    checkpoint: Checkpoint,
    source: Source,
    plan: LayerPlan,
    options: Options,
    requantize: bool,
    device: torch.device,
    report: Report,
) -> QuantWeight:
    """The weight, on the CPU, for a settled plan that has a format. New codes are made on `device`."""
    assert plan.format is not None
    if isinstance(source, StoredLayer) and keeps_codes(source, plan, requantize):
        return replace(source.load(), format=plan.format)
    if _trim_heap is not None:
        _trim_heap(0)
    weight = (source.decoded(device) if isinstance(source, StoredLayer) else source).read()
    try:
        return quantize_layer(weight, plan, options, device, report).to("cpu")
    except ValueError as error:
        raise CheckpointError(checkpoint.path, str(error)) from error


def explain_kept(plans: Iterable[LayerPlan], options: Options, switch: str, report: Report) -> None:
    """Say which options did not apply to a quantized file's settled plans, and that `switch` would make them."""
    default = Options()
    as_stored = [plan for plan in plans if plan.reason.startswith(_AS_STORED)]
    schemes = [plan.format.scheme for plan in as_stored if plan.format]
    other = [scheme for scheme in schemes if scheme != options.scheme]
    asked = (other and options.scheme != default.scheme) or options.backend == "sparse"
    asked = asked or any(getattr(options, name) != getattr(default, name) for name in _CONVERSION_OPTIONS)
    if as_stored and asked:
        report.warn(f"This file is already quantized and stays as it is. {switch} applies the options to it.")
    elif fp8 := sum(scheme in FP8_SCHEMES for scheme in other):
        report.warn(
            f"{fp8} layers stay in the file's FP8 and are not INT8. {switch} makes them {options.scheme}, "
            "which rounds them again and needs no FP8 hardware."
        )
    moved = sorted({plan.format.scheme for plan in as_stored if plan.format and plan.backend != options.backend})
    if moved and options.backend != "sparse":
        report.warn(f"backend {options.backend} cannot run the file's {', '.join(moved)} layers; they run as on auto.")
    if floats := len(as_stored) - len(schemes):
        report.notes.append(f"{floats} layers that the file holds in float stay so. {switch} quantizes them.")
