"""Quantizing the linear layers of any `torch.nn.Module`, with no ComfyUI."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..linear import QuantLinear
from ..runner import Runner
from .options import Options
from .policy import LayerInfo, plan_layers
from .report import Report
from .weight import quantize_layer

# These read a child's weight and never call the child.
_WEIGHT_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def _obstacle(layer: nn.Linear | QuantLinear, parent: nn.Module, owners: dict[int, set[int]]) -> str:
    if isinstance(layer, QuantLinear):
        return "already quantized"
    if type(layer.weight) not in (nn.Parameter, Tensor) or not layer.weight.is_floating_point():
        return f"foreign weight type ({type(layer.weight).__name__}, {layer.weight.dtype})"
    if layer.weight.dtype == torch.float64:
        return "computes in float64"
    if {*layer._parameters, *layer._buffers} != {"weight", "bias"}:
        return "has tensors besides its weight and bias"
    if layer.weight.shape != (layer.out_features, layer.in_features):
        return "its weight does not have the shape that the layer states"
    if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer) or layer._modules:
        return "has a forward of its own"
    if isinstance(parent, _WEIGHT_READERS):
        return f"{type(parent).__name__} uses its weight directly"
    return "shares its weight with another module" if len(owners[id(layer.weight)]) > 1 else ""


def _keep_hooks(old: nn.Module, new: nn.Module) -> None:
    # The same dictionaries, so that the user's handles still remove their hooks.
    vars(new).update({name: hooks for name, hooks in vars(old).items() if name.startswith("_forward_")})


def quantize_model(module: nn.Module, **options: Any) -> Report:
    """Replace the module's linear layers by `QuantLinear`, in place. If anything raises, none is replaced.

    Takes the options that the nodes take. The report names the backend for the device that each layer is on now.
    """
    chosen = Options.of(**options)
    if isinstance(module, nn.Linear):
        raise ValueError("A bare nn.Linear cannot be replaced in place. Use QuantLinear.from_linear.")
    owners: dict[int, set[int]] = defaultdict(set)
    paths: dict[nn.Linear | QuantLinear, list[str]] = defaultdict(list)
    for path, child in module.named_modules(remove_duplicate=False):
        for parameter in child.parameters(recurse=False):
            owners[id(parameter)].add(id(child))
        if isinstance(child, nn.Linear | QuantLinear):
            paths[child].append(path)
    infos = []
    for layer, (name, *_) in paths.items():
        parent = module.get_submodule(name.rpartition(".")[0])
        infos.append(LayerInfo(name, layer.out_features, layer.in_features, _obstacle(layer, parent, owners)))
    plans, warnings = plan_layers(infos, chosen)

    report = Report(warnings=warnings)
    replacements = {}
    for layer, plan in zip(paths, plans, strict=True):
        if isinstance(layer, QuantLinear):
            kept = layer.quant_weight
            report.warn("Some layers were already quantized, and keep their scheme and backend.")
            report.add_quantized(layer.runner, kept, kept.nbytes, kept.codes.device, plan.reason)
        elif plan.format is None:
            report.add_float(plan, layer.weight.nbytes)
        else:
            weight = quantize_layer(layer.weight, plan, chosen, report=report)
            runner = Runner(plan.name, weight.format, plan.backend, chosen.situ)
            replacements[layer] = QuantLinear(weight, layer.bias, runner, layer.weight.dtype).train(layer.training)
            report.add_quantized(runner, weight, layer.weight.nbytes, layer.weight.device, plan.reason)
    report.other_bytes = sum(t.nbytes for t in chain(module.parameters(), module.buffers())) - report.bytes_before

    for layer, replacement in replacements.items():
        _keep_hooks(layer, replacement)
        for path in paths[layer]:
            module.set_submodule(path, replacement)
    report.log_warnings()
    return report
