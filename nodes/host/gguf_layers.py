"""A model from ComfyUI-GGUF's loaders, whose weights are bytes with a GGML type and a shape attached.

Its converted copy is made of ComfyUI's own classes, so LoRAs, saving and offloading treat it like any other.
"""

from __future__ import annotations

from typing import Any

import comfy.model_patcher
import comfy.ops
import torch
from torch import Tensor

from ...ops.checkpoint.gguf_file import decode


def is_gguf_weight(tensor: Any) -> bool:
    return getattr(tensor, "tensor_type", None) is not None


def decoded(tensor: Tensor) -> Tensor:
    """A GGUF weight as a plain float tensor; any other as it is."""
    weight: Any = tensor
    if not is_gguf_weight(weight):
        return tensor
    data = tensor.as_subclass(Tensor).detach()
    return decode(data, weight.tensor_type, weight.shape) if data.dtype == torch.uint8 else data


def gguf_bytes(root: torch.nn.Module) -> int:
    """The size of the model's parameters if any of them is in GGUF's blocks, else 0."""
    packed = any(is_gguf_weight(weight) and weight.dtype == torch.uint8 for weight in root.parameters())
    return sum(weight.nbytes for weight in root.parameters()) if packed else 0


def make_stock(patcher: Any, dtype: torch.dtype) -> bool:
    """Take ComfyUI-GGUF out of a patcher that has a tree of its own, decoding to `dtype`. False if it is not in it."""
    layers = [module for module in patcher.model.modules() if hasattr(module, "is_ggml_quantized")]
    for layer in layers:
        layer.__class__ = _first_from(comfy.ops, type(layer))
    for module in patcher.model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if is_gguf_weight(weight):
                values = decoded(weight).to(weight.device, weight.dtype if weight.is_floating_point() else dtype)
                setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
    if is_gguf := type(patcher).__name__ == "GGUFModelPatcher":
        patcher.__class__ = _first_from(comfy.model_patcher, type(patcher))
    return is_gguf or bool(layers)


def _first_from(module: Any, cls: type) -> type:
    return next(base for base in cls.__mro__ if base.__module__ == module.__name__)
