"""What counts as a linear layer, for converting, calibrating and fusing alike."""

from __future__ import annotations

from typing import Any

from torch import nn


def is_linear(module: nn.Module, wrappers: bool = False) -> bool:
    """By its attributes, since neither ComfyUI's mixed-precision layers nor ours are `nn.Linear`.

    A layer that holds other modules, as a LoRA wrapper does, computes more than a product and counts only with
    `wrappers`. The weight may be None.
    """
    return (
        hasattr(module, "in_features")
        and hasattr(module, "out_features")
        and (wrappers or not module._modules)
        and (hasattr(type(module), "weight") or hasattr(module, "weight"))  # a property may be costly to read
    )


def linear_layers(root: nn.Module) -> dict[str, Any]:
    """Every linear layer under `root` by name, wrappers included."""
    return {name: module for name, module in root.named_modules() if is_linear(module, wrappers=True)}
