"""Plain PyTorch layers as the sources of a conversion, and what a replacement must take over from them."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..linear_layers import is_linear
from ..weights import TENSOR_FIELDS
from .layers import LayerInfo, LayerSource, Placement

# These read a child's weight and never call the child.
_WEIGHT_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_ADAPTER = re.compile(r"(^|[._])(lora[._](A|B|down|up|linear_layer)|modules_to_save)(\.|$)", re.IGNORECASE)
_STOCK = frozenset({*dir(nn.Linear), *vars(nn.Module()), "in_features", "out_features", "weight", "bias"})
_TAKEN = frozenset({*TENSOR_FIELDS, "runner", "dtype", "side", "quant_weight"})  # by QuantLinear


def torch_source(name: str, layer: Any, obstacle: str = "") -> LayerSource:
    """The quantized layer will stay where the float one is."""
    weight = layer.weight if isinstance(layer.weight, Tensor) else torch.empty(0)
    dtype = weight.dtype if weight.element_size() > 1 else torch.bfloat16  # nothing computes in FP8
    info = LayerInfo(name, layer.out_features, layer.in_features, obstacle)
    return LayerSource(info, weight.nbytes, lambda _: weight, Placement(weight.device, (weight.device, dtype)))


def _class_members(layer: nn.Module) -> dict[str, Any]:
    """What a subclass adds to `nn.Linear`. What libraries add to torch's classes, `QuantLinear` inherits."""
    own = [cls for cls in reversed(type(layer).__mro__) if cls not in nn.Linear.__mro__]
    members = {name: value for cls in own for name, value in vars(cls).items()}
    return {name: value for name, value in members.items() if name not in _STOCK and not name.startswith("__")}


def added_attributes(layer: nn.Module) -> dict[str, Any]:
    """The values that a model keeps on its layer, and may read back."""
    constants = {name: value for name, value in _class_members(layer).items() if not hasattr(value, "__get__")}
    return constants | {name: value for name, value in vars(layer).items() if name not in _STOCK}


def function_obstacle(layer: nn.Module) -> str:
    """Why a `QuantLinear` would compute something else than this layer."""
    if not isinstance(layer, nn.Linear):
        return f"not an nn.Linear ({type(layer).__name__})"
    kind = type(layer)
    if kind.forward is not nn.Linear.forward or kind.__call__ is not nn.Linear.__call__ or "forward" in vars(layer):
        return "has a forward of its own"
    if taken := sorted(_TAKEN & added_attributes(layer).keys()):
        return f"has an attribute {taken[0]!r}, a name that QuantLinear uses"
    return ""


def _layer_obstacle(layer: Any) -> str:
    """Why a model that holds the layer might miss it."""
    if reason := function_obstacle(layer):
        return reason
    if type(layer.weight) not in (nn.Parameter, Tensor) or not layer.weight.is_floating_point():
        return f"foreign weight type ({type(layer.weight).__name__}, {layer.weight.dtype})"
    if layer.weight.dtype == torch.float64:
        return "computes in float64"
    if {*layer._parameters, *layer._buffers} != {"weight", "bias"}:
        return "has tensors besides its weight and bias"
    if layer.weight.shape != (layer.out_features, layer.in_features):
        return "its weight does not have the shape that the layer states"
    if layer._modules or _class_members(layer).keys() - added_attributes(layer).keys():
        return "has methods or modules of its own"
    return ""


class LinearTree:
    """The linear layers of a module by their first names, and why some cannot be replaced."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._paths: dict[Any, list[str]] = defaultdict(list)
        self._owners: dict[int, set[int]] = defaultdict(set)
        self._adapters: set[nn.Module] = set()
        for path, module in root.named_modules(remove_duplicate=False):
            for parameter in module.parameters(recurse=False):
                self._owners[id(parameter)].add(id(module))
            for name in getattr(type(module), "adapter_layer_names", ()):  # PEFT's layers list their own parts
                self._adapters.update(module._modules.get(name, nn.Module()).modules())  # type: ignore[union-attr]
            if is_linear(module, wrappers=isinstance(module, nn.Linear)):
                self._paths[module].append(path)
        self.layers = {paths[0]: layer for layer, paths in self._paths.items()}

    def paths(self, name: str) -> list[str]:
        """All the names of a layer, which may be used in several places."""
        return self._paths[self.layers[name]]

    def obstacle(self, name: str) -> str:
        layer = self.layers[name]
        if layer in self._adapters or _ADAPTER.search(name):
            return "part of a LoRA or another adapter"
        if reason := _layer_obstacle(layer):
            return reason
        for path in self.paths(name):
            if isinstance(parent := self._root.get_submodule(path.rpartition(".")[0]), _WEIGHT_READERS):
                return f"{type(parent).__name__} uses its weight directly"
        return "shares its weight with another module" if len(self._owners[id(layer.weight)]) > 1 else ""

    def replace(self, replacements: dict[str, nn.Module]) -> None:
        for name, new in replacements.items():
            vars(new).update(call_hooks(self.layers[name]))  # the same tables, so that handles still remove hooks
            for path in self.paths(name):
                self._root.set_submodule(path, new)


def call_hooks(layer: nn.Module) -> dict[str, Any]:
    """The attributes that hold a layer's forward and backward hooks."""
    kinds = "_forward_", "_backward_", "_is_full_backward_hook"
    return {name: value for name, value in vars(layer).items() if name in _STOCK and name.startswith(kinds)}


def copy_hooks(old: nn.Module, new: nn.Module) -> None:
    """All but those by which torch's pruning and norms compute `weight`."""
    for name, hooks in call_hooks(old).items():
        if isinstance(hooks, dict):
            hooks = type(hooks)(item for item in hooks.items() if "torch.nn.utils" not in type(item[1]).__module__)
        vars(new)[name] = hooks
