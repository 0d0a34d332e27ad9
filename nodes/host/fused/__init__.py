"""Fused blocks: the work between a model's linear layers, moved into their quantizers and epilogues.

This file finds the blocks, and `taping/` fuses each from its own code. See docs/fusion.md.
"""

from __future__ import annotations

import inspect
from collections import Counter
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

from torch import nn

from ....ops.linear_layers import is_linear
from ..layer import QLinear
from . import account as account
from . import journal as journal
from .block import fused_class
from .stock import attributes, is_patched, stock_class
from .taping.premises import is_trusted

_BLOCK_LAYERS = 4  # an item of a list with this many linear layers is a block. An expert or a projection has fewer.
_PLAIN_VALUES = (NoneType, bool, int, float, str, FunctionType, BuiltinFunctionType)


def _value(value: Any, depth: int = 6) -> Any:
    """Equal only for attributes that make a forward do the same: an activation may well be a function."""
    if isinstance(value, _PLAIN_VALUES):
        return value
    if depth and isinstance(value, tuple | list | dict):
        return tuple(_value(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value))
    return id(value.__func__ if inspect.ismethod(value) else value)


def _kind(module: Any) -> tuple[Any, ...]:
    """Equal for modules that differ only in the values of their weights."""
    if is_linear(module):
        return type(module), module.in_features, module.out_features
    settings = _value(attributes(module))
    shapes = tuple((name, weight.shape) for name, weight in module._parameters.items() if weight is not None)
    return type(module), settings, shapes, tuple((name, _kind(child)) for name, child in module.named_children())


def _give_class(module: nn.Module, cls: type[nn.Module]) -> None:
    # A patch that ComfyUI has taken out leaves the old class's forward bound to the module, where it would hide ours.
    forward = vars(module).get("forward")
    if inspect.ismethod(forward) and forward.__self__ is module and not is_patched(module, "forward"):
        del module.forward
    module.__class__ = cls


def _linears(module: nn.Module) -> int:
    return sum(map(is_linear, module.modules()))


def is_block(module: nn.Module) -> bool:
    """Whether one recording should span the module: a block, or a smaller part, but not a stack of blocks."""
    stock = stock_class(module)
    if stock.forward is nn.Module.forward or not is_trusted(stock.__module__) or _linears(module) < 2:
        return False
    stacks = (part for part in module.modules() if isinstance(part, nn.ModuleList | nn.Sequential))
    return not any(_linears(item) >= _BLOCK_LAYERS for stack in stacks for item in stack)


def apply(root: nn.Module) -> list[str]:
    """Fuse what can be fused around the quantized layers of a model, in place. Returns lines for the report."""
    remove(root)
    classes: dict[tuple[Any, ...], type[nn.Module]] = {}
    seen: set[int] = set()

    def visit(module: nn.Module) -> list[str]:
        """The outermost blocks. Those inside them are fused too, for the calls at which the outer one is not."""
        if id(module) in seen or is_linear(module):
            return []
        seen.add(id(module))
        inside = [name for child in module.children() for name in visit(child)]
        if not (any(isinstance(part, QLinear) for part in module.modules()) and is_block(module)):
            return inside
        kind = _kind(module)
        if kind not in classes:
            classes[kind] = fused_class(type(module))
        _give_class(module, classes[kind])
        return [type(module).__name__]

    summary = ", ".join(f"{name} ({count})" for name, count in Counter(visit(root)).items())
    return [f"Fused: {summary or 'nothing'}."]


def remove(root: nn.Module) -> None:
    """Give every module its stock class back."""
    for module in root.modules():
        if (stock := stock_class(module)) is not type(module):
            _give_class(module, stock)
