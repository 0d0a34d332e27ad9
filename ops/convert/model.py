"""Quantizing the linear layers of any `torch.nn.Module`, with no ComfyUI."""

from __future__ import annotations

from itertools import chain
from typing import Any

from torch import nn

from ..linear import QuantLinear
from .layers import LayerSource, StoredCodes
from .options import Options, idle_options
from .pipeline import Conversion
from .report import Report
from .torch_layers import LinearTree, torch_source


def check_module(module: Any, function: str) -> None:
    """Raises ValueError unless `module` can have its layers replaced."""
    if isinstance(module, nn.Linear) and not isinstance(module, QuantLinear):
        raise ValueError("A bare nn.Linear cannot be replaced in place. Use QuantLinear.from_linear.")
    if isinstance(module, nn.Module):
        return
    names = [name for name, part in getattr(module, "__dict__", {}).items() if isinstance(part, nn.Module)]
    names.sort(key=lambda name: name not in ("transformer", "unet"))
    hint = f" Pass one of its parts, usually the first: {', '.join(f'.{name}' for name in names)}." if names else ""
    raise ValueError(f"{function} takes a torch.nn.Module, not a {type(module).__name__}.{hint}")


def module_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))


def _source(tree: LinearTree, name: str) -> LayerSource:
    layer = tree.layers[name]
    if not isinstance(layer, QuantLinear):
        return torch_source(name, layer, tree.obstacle(name))
    weight, reason = layer.quant_weight, "already quantized"
    stored = StoredCodes(weight.format, lambda: weight, reason, backend=layer.runner.backend)
    return torch_source(name, layer, reason)._replace(nbytes=weight.nbytes, stored=stored)


def quantize_model(module: nn.Module, **options: Any) -> Report:
    """Replace the module's linear layers by `QuantLinear`, in place. If anything raises, none is replaced.

    Takes the options that the nodes take. The report names the backend for the device that each layer is on now.
    """
    chosen = Options.of(**options)
    check_module(module, "quantize_model")
    tree = LinearTree(module)
    conversion = Conversion([_source(tree, name) for name in tree.layers], chosen)
    conversion.report.warnings += idle_options(chosen, options)
    replacements: dict[str, nn.Module] = {}
    for name, plan in conversion.plans.items():
        if plan.as_stored:
            conversion.report.warn("Some layers were already quantized, and keep their scheme and backend.")
            conversion.weight(name)
        elif plan.format is not None:
            replacements[name] = QuantLinear._replacing(tree.layers[name], tree.layers[name].bias, conversion, name)
    report = conversion.finish()
    report.other_bytes = module_bytes(module) - report.bytes_before
    tree.replace(replacements)
    report.log_warnings()
    return report
