"""Quantizing an input once when a module hands the same tensor to several of its layers, as attention does.

Tensors made in inference mode have no version counter, so nothing shows that one was changed between two layers.
Sharing is therefore limited to host code that writes nothing in place before its last such layer, to calls without
patches, and to pairs of layers that were seen to get the same values on the module's first call.
"""

from __future__ import annotations

import ast
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.runtime.device import is_capturing
from ....ops.feed import Feed
from ..layer import QLinear
from .block import subclass
from .check import PATCH_TABLES
from .guard import Guard, stock_class, syntax


def siblings(module: nn.Module) -> tuple[str, ...]:
    """The quantized children whose input is as wide as another's."""
    widths = {name: child.in_features for name, child in module._modules.items() if isinstance(child, QLinear)}
    counts = Counter(widths.values())
    return tuple(name for name, width in widths.items() if counts[width] > 1)


def _writes_in_place(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        return name.endswith("_") or any(keyword.arg in ("out", "inplace") for keyword in node.keywords)
    return isinstance(node, ast.AugAssign) or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))


def _leaves_input_alone(cls: type[nn.Module], names: tuple[str, ...]) -> bool:
    nodes = syntax(cls.forward)
    uses = [node.lineno for node in nodes if isinstance(node, ast.Attribute) and node.attr in names]
    return len(uses) > 1 and not any(_writes_in_place(node) and node.lineno < max(uses) for node in nodes)


class _Call:
    """Hands out the Feeds of one forward. `pairs` maps a layer to the one that may reuse its Feed; None learns it."""

    def __init__(self, pairs: dict[str, str] | None) -> None:
        self.learning = pairs is None
        self.pairs = {} if pairs is None else pairs
        self._served: set[str] = set()
        self._last: tuple[str, Tensor, Any] | None = None  # a layer, its input, and its Feed or a checksum

    def feed(self, name: str, x: Tensor) -> Feed:
        last, self._last = self._last, None
        follows = last if last is not None and last[1] is x and name not in self._served else None
        self._served.add(name)
        if self.learning:
            if x.is_cuda and is_capturing(x.device):
                return Feed(x)
            checksum = x.sum(-1, dtype=torch.float32)
            if follows and torch.equal(follows[2], checksum):
                self.pairs[follows[0]] = name
            self._last = name, x, checksum
            return Feed(x)
        feed = follows[2] if follows and self.pairs.get(follows[0]) == name else Feed(x)
        if name in self.pairs:
            self._last = name, x, feed
        return feed


def _is_patched(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    options = (value for value in (*args, *kwargs.values()) if isinstance(value, dict))
    return any(table.get(name) for table in options for name in PATCH_TABLES)


def sharing_class(module: nn.Module) -> type[nn.Module] | None:
    """A class for the module whose forward is the stock one with shared inputs, or None if that is not safe."""
    names, stock = siblings(module), stock_class(module)
    if not names or not _leaves_input_alone(stock, names):
        return None
    guard = Guard(module)
    if guard.foreign_code():
        return None

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or _is_patched(args, kwargs)
            or guard.obstacle(self)
        ):
            return stock.forward(self, *args, **kwargs)
        call = _Call(vars(self).get("w8a8_pairs"))
        layers = [vars(self._modules[name]) for name in names]
        for name, layer in zip(names, layers, strict=True):
            layer["feed_source"] = partial(call.feed, name)
        try:
            result = stock.forward(self, *args, **kwargs)
        finally:
            for layer in layers:
                layer.pop("feed_source", None)
        vars(self)["w8a8_pairs"] = call.pairs
        return result

    return subclass(stock, forward)
