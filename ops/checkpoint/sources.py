"""Deciding, for each weight of a file, whether to keep its codes or to make new ones."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..convert import quantize_layer
from ..options import Options
from ..policy import LayerPlan
from ..report import Report
from ..schemes import SCHEMES, dequantize
from ..schemes.block import TILED
from ..schemes.fp8 import FP8_SCHEMES
from ..weights import QuantWeight
from .container import CheckpointError, Entry
from .contents import Checkpoint, StoredLayer

Source = Entry | StoredLayer

# glibc keeps the holes that each layer's temporaries leave between the results, which can double a load's memory.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def keeps_codes(source: Source, plan: LayerPlan, requantize: bool) -> bool:
    return isinstance(source, StoredLayer) and (not requantize or plan.format == source.format)


def settle(checkpoint: Checkpoint, source: Source, plan: LayerPlan, options: Options, requantize: bool) -> LayerPlan:
    """The plan with the format that the layer will really have. Unless asked to, no option changes a quantized file."""
    if not isinstance(source, StoredLayer):
        as_chosen = checkpoint.quantized and not requantize and plan.format is not None
        return replace(plan, format=None, reason="as stored") if as_chosen else plan
    if not keeps_codes(source, plan, requantize):
        return replace(plan, reason="; ".join(filter(None, (plan.reason, f"decoded from {source.layout}"))))
    fmt = source.format
    if options.scheme == TILED and fmt.scheme == "int8_block128":  # the same weights; only activations differ
        fmt = replace(fmt, scheme=TILED)
    runs = options.backend in SCHEMES[fmt.scheme].backends and (fmt.sparse or options.backend != "sparse")
    return replace(plan, format=fmt, backend=options.backend if runs else "auto", reason=f"as stored, {source.layout}")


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
    weight = dequantize(source.load().to(device)) if isinstance(source, StoredLayer) else source.read()
    try:
        return quantize_layer(weight, plan, options, device, report).to("cpu")
    except ValueError as error:
        raise CheckpointError(checkpoint.path, str(error)) from error


def explain_kept(layers: Iterable[StoredLayer], options: Options, switch: str, report: Report) -> None:
    """Say that the options did not apply to the stored layers, and that `switch` would make them."""
    schemes = [layer.format.scheme for layer in layers]
    other = sum(scheme != options.scheme for scheme in schemes)
    asked = (other and options.scheme not in (Options().scheme, TILED)) or options.backend == "sparse"
    if schemes and (asked or options.exclude or options.overrides or options.calibration):
        report.warn(f"{len(schemes)} layers are already quantized and stay so. {switch} applies the options to them.")
    elif other and (fp8 := sum(scheme in FP8_SCHEMES for scheme in schemes)):
        report.notes.append(f"{fp8} layers stay in the file's FP8. {switch} makes them {options.scheme}.")
