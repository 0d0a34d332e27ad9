"""Plain PyTorch layers as the sources of a conversion."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .layers import LayerInfo, LayerSource, Placement


def torch_source(name: str, layer: Any, obstacle: str = "") -> LayerSource:
    """The quantized layer will stay where the float one is."""
    weight = layer.weight if isinstance(layer.weight, Tensor) else torch.empty(0)
    dtype = weight.dtype if weight.element_size() > 1 else torch.bfloat16  # nothing computes in FP8
    info = LayerInfo(name, layer.out_features, layer.in_features, obstacle)
    return LayerSource(info, weight.nbytes, lambda _: weight, Placement(weight.device, (weight.device, dtype)))


def own_obstacle(layer: nn.Module) -> str:
    """Why a `QuantLinear` would not compute what this layer does, wherever it stands."""
    if not isinstance(layer, nn.Linear):
        return f"not an nn.Linear ({type(layer).__name__})"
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
    return ""
