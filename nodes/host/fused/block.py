"""The class that a fused block is given: at each call it runs a tape, or else ComfyUI's forward."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from ..recording import recording
from .taping import TapedForward


def fused_class(stock: type[nn.Module]) -> type[nn.Module]:
    """A class for one kind of block, which passes for `stock`. Copies of a model keep their classes, and stay fused."""
    # Dynamo runs a frame that it has given up on eagerly, and would then trace the launches below it.
    run = torch.compiler.disable(TapedForward().run)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the stock code itself, and a recording takes in the modules inside its block.
        # A subclass that someone has derived may override any of that code, and may be what has called this.
        if not torch.compiler.is_compiling() and recording.recorder is None and type(self) is cls:
            result = run(self, args, kwargs)
            if result is not NotImplemented:
                return result
        return stock.forward(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    cls = type(stock.__name__, (stock,), {"__module__": stock.__module__, "w8a8_stock": stock, "forward": forward})
    return cls
