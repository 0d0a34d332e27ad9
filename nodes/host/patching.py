"""Converting a loaded model or text encoder. The input keeps its own tree, and stays usable whatever happens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

import comfy.model_management
import torch

from ...ops.checkpoint.gguf_file import compare_sizes
from ...ops.checkpoint.overlap import Downloads
from ...ops.convert.layers import Placement
from ...ops.convert.options import Options
from ...ops.convert.pipeline import Conversion
from ...ops.convert.report import Report
from . import compat, lending, reuse
from .carry_over import carry_over, check_order
from .copy_tree import clone_onto, copy_tree, make_pristine
from .files.misreading import source_warnings
from .gguf_layers import decoded, gguf_bytes, make_stock
from .layer import QLinear, quantized_layers
from .linears import describe, is_flagged_fp8, linears, loaded_source, weight_bytes
from .patcher import adopt
from .progress import Progress, conversion_device, may_pin


def patch_model(patcher: Any, options: Options) -> tuple[Any, Report]:
    """A patcher with the same LoRAs and settings, over a tree whose linear layers are quantized."""
    if quantized_layers(patcher.model):
        raise ValueError(
            "W8A8: this model is already quantized by a W8A8 node. Connect the model from before that node, "
            "or remove one of the two."
        )
    make_pristine(patcher)
    check_order(patcher)
    layers, where = linears(patcher.model), placement(patcher)
    sources = [loaded_source(info, layers[info.name], where) for info in describe(patcher.model)]
    conversion = Conversion(sources, options)
    conversion.report.warnings[:0] = source_warnings(patcher)
    if flagged := sum(is_flagged_fp8(layers[name]) for name, plan in conversion.plans.items() if plan.format):
        conversion.report.notes.append(
            f"{flagged} FP8 layers were marked for a full-precision matmul, and are converted like the others. "
            "Scheme int8_weight keeps their activations in float."
        )
    if options.calibration is not None and (kept := sum(plan.as_stored for plan in conversion.plans.values())):
        conversion.report.warn(
            f"{kept} layers keep the INT8 codes that they came with, so the calibration and quality_target do not "
            "apply to them. Start from the float model."
        )
    replacements, report = reuse.converted(patcher, (options, where), lambda: convert_layers(patcher, conversion))
    report.other_bytes = comfy.model_management.module_size(patcher.model) - report.bytes_before
    if not replacements:
        return patcher.clone(), report
    copies = copy_tree(patcher.model, replacements)
    clone = clone_onto(patcher, copies[id(patcher.model)])
    if make_stock(clone, torch.bfloat16 if compute_dtype(patcher) == torch.bfloat16 else torch.float16):
        report.other_bytes += comfy.model_management.module_size(clone.model) - report.bytes_after
        compare_sizes(report, gguf_bytes(patcher.model))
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


def placement(patcher: Any) -> Placement:
    return Placement(patcher.offload_device, (patcher.load_device, compute_dtype(patcher)))


def convert_layers(
    patcher: Any, conversion: Conversion, leave: Callable[[Any], None] = lambda layer: None
) -> tuple[dict[torch.nn.Module, torch.nn.Module], Report]:
    """The replacement for each layer that is quantized, and the report. `leave` is called with each other layer."""
    layers, dtype = linears(patcher.model), compute_dtype(patcher)
    device, progress = conversion_device(conversion.workspace_bytes), Progress(len(conversion.plans))
    replacements: dict[torch.nn.Module, Any] = {}
    lends = patcher.is_dynamic() and patcher.offload_device.type == "cpu" and compat.can_lend()
    gathered = set(conversion.pending if lends else ())
    with conversion.reading_ahead(device, may_pin()), closing(Downloads(device, may_pin())) as downloads:
        for name, plan in conversion.plans.items():
            progress.step()
            layer = layers[name]
            if plan.format is None:
                leave(layer)
            else:
                weight = conversion.weight(name, device, stay=name in gathered)
                bias = None if layer.bias is None else decoded(layer.bias)
                replacements[layer] = QLinear(name, weight, bias, dtype, plan.backend, conversion.options.situ)
                if name in gathered:
                    lending.gather(replacements[layer], downloads)
    return replacements, conversion.finish(lambda name: weight_bytes(layers[name]))
