"""Quantizing the linear layers of any `torch.nn.Module`, with no ComfyUI."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from typing import Any

from torch import nn

from ..linear import QuantLinear
from ..linear_layers import is_linear
from .layers import LayerSource, StoredCodes
from .options import Options
from .pipeline import Conversion
from .report import Report
from .torch_layers import own_obstacle, torch_source

# These read a child's weight and never call the child.
_WEIGHT_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def _source(name: str, layer: Any, parent: nn.Module, owners: dict[int, set[int]]) -> LayerSource:
    if isinstance(layer, QuantLinear):
        weight, reason = layer.quant_weight, "already quantized"
        stored = StoredCodes(weight.format, lambda: weight, reason, backend=layer.runner.backend)
        return torch_source(name, layer, reason)._replace(nbytes=weight.nbytes, stored=stored)
    obstacle = own_obstacle(layer)
    if not obstacle and isinstance(parent, _WEIGHT_READERS):
        obstacle = f"{type(parent).__name__} uses its weight directly"
    if not obstacle and len(owners[id(layer.weight)]) > 1:
        obstacle = "shares its weight with another module"
    return torch_source(name, layer, obstacle)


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
    paths: dict[Any, list[str]] = defaultdict(list)
    for path, child in module.named_modules(remove_duplicate=False):
        for parameter in child.parameters(recurse=False):
            owners[id(parameter)].add(id(child))
        if is_linear(child, wrappers=isinstance(child, nn.Linear)):
            paths[child].append(path)
    layers = {names[0]: layer for layer, names in paths.items()}
    sources = [
        _source(name, layer, module.get_submodule(name.rpartition(".")[0]), owners) for name, layer in layers.items()
    ]
    conversion = Conversion(sources, chosen)
    replacements = {}
    for name, plan in conversion.plans.items():
        layer = layers[name]
        if plan.as_stored:
            conversion.report.warn("Some layers were already quantized, and keep their scheme and backend.")
            conversion.weight(name)
        elif plan.format is not None:
            replacements[layer] = QuantLinear._replacing(layer, layer.bias, conversion, name).train(layer.training)
    report = conversion.finish()
    report.other_bytes = sum(t.nbytes for t in chain(module.parameters(), module.buffers())) - report.bytes_before

    for layer, replacement in replacements.items():
        _keep_hooks(layer, replacement)
        for path in paths[layer]:
            module.set_submodule(path, replacement)
    report.log_warnings()
    return report
