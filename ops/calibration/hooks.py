"""Getting at a layer's inputs, however it is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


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
