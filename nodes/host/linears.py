"""The linear layers of a ComfyUI model as its loader left them: float, FP8, ComfyUI's own INT8, GGUF or other."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout, TensorWiseINT8Layout
from torch import Tensor

from ...ops.convert.layers import LayerInfo, LayerSource, Placement, StoredCodes
from ...ops.convert.report import Report
from ...ops.device_types import device_holds
from ...ops.linear_layers import linear_layers
from ...ops.weights import QuantWeight, WeightFormat
from .combined import is_group
from .compat import asks_for_float_input
from .gguf_layers import decoded, is_gguf_weight
from .layer import unhooked

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def linears(root: torch.nn.Module) -> dict[str, Any]:
    """Every linear layer under `root` by name, without the groups that ComfyUI joins some of them into."""
    return {name: layer for name, layer in linear_layers(root).items() if not is_group(layer)}


def describe(root: torch.nn.Module) -> list[LayerInfo]:
    """`linears(root)` for the planner, each with the reason why it cannot be replaced, if there is one."""
    owners = Counter(id(parameter) for module in root.modules() for parameter in module._parameters.values())
    return [
        LayerInfo(name, layer.out_features, layer.in_features, _obstacle(layer, owners[id(layer.weight)] > 1))
        for name, layer in linears(root).items()
    ]


def loaded_source(info: LayerInfo, layer: Any, placement: Placement) -> LayerSource:
    """A layer whose weight ComfyUI has loaded, as the source of a conversion."""
    codes, stored = None if info.obstacle else stored_int8(layer), None
    if codes is not None:
        stored = StoredCodes(codes.format, lambda: codes, "stored codes kept", "requantized from INT8")
    return LayerSource(info, weight_bytes(layer), partial(float_weight, layer), placement, stored)


def stored_int8(layer: Any) -> QuantWeight | None:
    """The layer's codes and scales, uncopied, if it is one of ComfyUI's own INT8 layers."""
    weight = layer.weight
    if not _has_layout(weight, TensorWiseINT8Layout):
        return None
    params = weight.params
    rotation = params.convrot_groupsize if params.convrot else 0
    scale = params.scale.float()
    scheme = "int8_convrot" if rotation else "int8_tensor" if scale.numel() == 1 else "int8_row"
    fmt = WeightFormat(scheme, layer.out_features, layer.in_features, rotation)
    return QuantWeight(fmt, _codes(weight), scale.reshape(()) if scale.numel() == 1 else scale.reshape(-1, 1))


def float_weight(layer: Any, device: torch.device) -> Tensor:
    """The layer's [N, K] weight, decoded if it has a scale. It is on `device`, unless that lacks its type."""
    weight = decoded(layer.weight).detach()
    if device_holds(device, (_codes(weight) if isinstance(weight, QuantizedTensor) else weight).dtype):
        weight = weight.to(device)
    return weight.to(torch.float32).dequantize() if isinstance(weight, QuantizedTensor) else weight


def weight_bytes(layer: Any) -> int:
    """What the layer's weight takes now, scales included."""
    weight = layer.weight
    if isinstance(weight, QuantizedTensor):
        return sum(tensor.nbytes for tensor in weight.state_dict().values())
    return 0 if weight is None else int(weight.nbytes)


def float32_notes(patcher: Any, report: Report) -> list[str]:
    if patcher.model_dtype() != torch.float32 or report.packed_bytes:
        return []
    return ["ComfyUI holds this model in float32, so the size before can be more than its file's."]


def is_flagged_fp8(layer: Any) -> bool:
    """Whether its file asks for a full-precision matmul. For FP8 that is set against FP8 activations, not INT8 ones."""
    return asks_for_float_input(layer) and _has_layout(layer.weight, TensorCoreFP8Layout)


def _codes(weight: QuantizedTensor) -> Tensor:
    return weight.state_dict()[""]  # type: ignore[no-any-return]


def _has_layout(weight: Any, layout: type) -> bool:
    return isinstance(weight, QuantizedTensor) and issubclass(weight.layout_cls, layout)


def _obstacle(layer: Any, tied: bool) -> str:
    weight = layer.weight
    if weight is None or weight.is_meta:
        return "has no weights loaded"
    if isinstance(weight, QuantizedTensor):
        if reason := _quantized_obstacle(layer):
            return reason
    elif not is_gguf_weight(weight) and (type(weight) not in _PLAIN_TYPES or not weight.is_floating_point()):
        return f"left in another pack's format ({type(weight).__name__}, {weight.dtype})"
    if tuple(weight.shape) != (layer.out_features, layer.in_features):
        return "not a single matrix"
    if not hasattr(layer, "comfy_cast_weights"):
        return "not one of ComfyUI's layers"
    if not _runs_stock_code(layer):
        return "has a forward of its own"
    return "shares its weight with another module" if tied else ""


def _quantized_obstacle(layer: Any) -> str:
    weight = layer.weight
    if not (_has_layout(weight, TensorWiseINT8Layout) or _has_layout(weight, TensorCoreFP8Layout)):
        return f"left to ComfyUI in its stored format ({getattr(layer, 'quant_format', weight.layout_cls.__name__)})"
    if getattr(weight.params, "transposed", False) or getattr(weight.params, "tiled", False):
        return "left to ComfyUI, which has reordered its codes"
    if getattr(layer, "pre_quant_scale", None) is not None:
        return "left to ComfyUI, which scales its input"
    flagged_int8 = asks_for_float_input(layer) and not is_flagged_fp8(layer)
    return "its file asks for a full-precision matmul" if flagged_int8 else ""


def _runs_stock_code(layer: Any) -> bool:
    names = ["forward"] if is_gguf_weight(layer.weight) else ["forward", "forward_comfy_cast_weights", "_forward"]
    methods = (getattr(type(layer), name, None) for name in names)
    stock = all(method is None or method.__module__ == comfy.ops.__name__ for method in methods)
    return stock and unhooked(layer) and not layer._modules
