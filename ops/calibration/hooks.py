"""Finding linear layers of any make, and getting at their inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def linear_layers(module: nn.Module) -> dict[str, Any]:
    """By their attributes, since neither ComfyUI's mixed-precision layers nor ours are `nn.Linear`."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if hasattr(layer, "in_features") and hasattr(layer, "out_features") and _has_weight(layer)
    }


def _has_weight(layer: nn.Module) -> bool:
    return hasattr(type(layer), "weight") or getattr(layer, "weight", None) is not None


def input_hook(layer: nn.Module, function: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Show every input of `layer` to `function`, which may return another in its place."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            x = function(args[0])
            return None if x is None else ((x, *args[1:]), kwargs)
        key = next(iter(kwargs))
        x = function(kwargs[key])
        return None if x is None else (args, {**kwargs, key: x})

    return layer.register_forward_pre_hook(hook, with_kwargs=True)
