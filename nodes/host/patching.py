"""Converting a loaded model or text encoder. The input keeps its own tree, and stays usable whatever happens."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch

from ...ops.convert.globs import matches
from ...ops.convert.options import Options
from ...ops.convert.policy import LayerPlan, plan_layers
from ...ops.convert.report import Report
from ...ops.convert.weight import quantize_layer
from ...ops.weights import QuantWeight
from .carry_over import carry_over, check_order
from .copy_tree import clone_onto, copy_tree, make_pristine
from .layer import QLinear, quantized_layers
from .linears import describe, float_weight, linears, stored_int8, weight_bytes
from .patcher import adopt
from .progress import Progress, conversion_device, offloaded

_KEPT = "stored codes kept"


def patch_model(patcher: Any, options: Options) -> tuple[Any, Report]:
    """A patcher with the same LoRAs and settings, over a tree whose linear layers are quantized."""
    if quantized_layers(patcher.model):
        raise ValueError(
            "W8A8: this model is already quantized by a W8A8 node. Connect the model from before that node, "
            "or remove one of the two."
        )
    make_pristine(patcher)
    check_order(patcher)
    layers = linears(patcher.model)
    plans, warnings = plan_layers(describe(patcher.model), options)
    report = Report(warnings=warnings)
    replacements = _convert(patcher, layers, plans, options, report)
    report.other_bytes = comfy.model_management.module_size(patcher.model) - report.bytes_before
    if not replacements:
        return patcher.clone(), report
    copies = copy_tree(patcher.model, replacements)
    clone = clone_onto(patcher, copies[id(patcher.model)])
    carry_over(clone, copies)
    return adopt(clone, options, report), report


def patch_clip(clip: Any, options: Options) -> tuple[Any, Report]:
    patcher, report = patch_model(clip.patcher, options)
    result = clip.clone()
    result.patcher, result.cond_stage_model = patcher, patcher.model
    return result, report


def compute_dtype(patcher: Any) -> torch.dtype:
    """The type of the activations that the patcher's layers will get."""
    forced = patcher.object_patches.get("manual_cast_dtype")
    if forced is None and hasattr(patcher.model, "get_dtype_inference"):
        forced = patcher.model.get_dtype_inference()
    return forced if forced in (torch.float16, torch.bfloat16) else torch.float32


def _convert(
    patcher: Any, layers: dict[str, Any], plans: list[LayerPlan], options: Options, report: Report
) -> dict[torch.nn.Module, torch.nn.Module]:
    device = conversion_device(plans, options)
    dtype = compute_dtype(patcher)
    progress = Progress(len(plans))
    replacements: dict[torch.nn.Module, torch.nn.Module] = {}
    kept = 0
    for plan in plans:
        progress.step()
        source = layers[plan.name]
        if plan.format is None:
            report.add_float(plan, weight_bytes(source))
            continue
        weight, reason = _weight_for(source, plan, options, device, report)
        weight = offloaded(weight, patcher.offload_device)
        layer = QLinear(plan.name, weight, source.bias, dtype, plan.backend, options.situ)
        report.add_quantized(layer.runner, layer.quant, weight_bytes(source), patcher.load_device, reason)
        replacements[source] = layer
        kept += reason == _KEPT
    if kept and options.calibration is not None:
        report.warn(
            f"{kept} layers keep the INT8 codes that they came with, so the calibration and quality_target do not "
            "apply to them. Start from the float model."
        )
    return replacements


def _weight_for(
    source: Any, plan: LayerPlan, options: Options, device: torch.device, report: Report
) -> tuple[QuantWeight, str]:
    """The layer's quantized weight, and what the report should say about it."""
    stored = stored_int8(source)
    if stored is not None and not _asks_for_new_codes(plan, stored, options):
        return stored, _KEPT
    weight = quantize_layer(float_weight(source, device), plan, options, device, report)
    return weight, "; ".join(filter(None, (plan.reason, "" if stored is None else "requantized from INT8")))


def _asks_for_new_codes(plan: LayerPlan, stored: QuantWeight, options: Options) -> bool:
    """Default options ask for nothing: they must not change what a quantized file computes."""
    assert plan.format is not None
    chosen = options.scheme != Options().scheme or any(matches(glob, plan.name) for glob, _ in options.overrides)
    return plan.format.sparse or (chosen and plan.format.scheme != stored.format.scheme)
