"""Noticing, at every call, that a fused forward would skip something: a hook, a swapped module, replaced code."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as registry

from ..layer import unhooked

_HOST_PACKAGES = ("comfy.", "torch.", "einops.")


def is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features") and not module._modules


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The module's class as ComfyUI built it."""
    return vars(type(module)).get("w8a8_stock", type(module))


class Layout(NamedTuple):
    """A module's class, the methods of it that a fused forward stands in for, and the same for its children."""

    cls: type[nn.Module]
    helpers: frozenset[str]
    children: tuple[tuple[str, Layout], ...]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _home(function: Any) -> str:
    # Not __module__, which functools.wraps copies from the function that a patch wraps.
    return getattr(function, "__globals__", {}).get("__name__", "")


class Guard:
    """Describes one kind of block as it was when it passed its test. Holds classes and functions, never modules."""

    def __init__(self, block: nn.Module) -> None:
        self._code: dict[tuple[Any, str], Any] = {}
        self.layout = self._describe(block)

    def _describe(self, module: nn.Module) -> Layout:
        cls = stock_class(module)
        if not is_linear(module):
            self._follow(cls, "forward", cls)
        helpers = frozenset(name for owner, name in self._code if owner is cls and name != "forward")
        children = tuple((name, self._describe(child)) for name, child in module._modules.items() if child is not None)
        return Layout(type(module), helpers, children)

    def _follow(self, owner: Any, name: str, cls: type) -> None:
        """Remember a function, and the methods and module-level functions that model code reaches from it."""
        if (owner, name) in self._code:
            return
        function = self._code[owner, name] = getattr(owner, name)
        if not _home(function).startswith("comfy.ldm."):
            return
        home = sys.modules[_home(function)]
        for used in _names(function.__code__):
            if isinstance(inspect.getattr_static(cls, used, None), FunctionType) and not hasattr(nn.Module, used):
                self._follow(cls, used, cls)
            # Attention is called by the same name either way, so whoever replaces it is honoured.
            elif isinstance(vars(home).get(used), FunctionType) and not used.startswith("optimized_attention"):
                self._follow(home, used, cls)

    def foreign_code(self) -> str | None:
        """Names a function that is not the host's own. It may act on some calls only, so no test can vouch for it."""
        for (owner, name), function in self._code.items():
            if not _home(function).startswith(_HOST_PACKAGES):
                return f"{owner.__name__}.{name} is not ComfyUI's own"
        return None

    def obstacle(self, block: nn.Module) -> str | None:
        if registry._global_forward_hooks or registry._global_forward_pre_hooks:
            return "every module has a hook"
        for (owner, name), function in self._code.items():
            if getattr(owner, name, None) is not function:
                return f"{owner.__name__}.{name} has been replaced"
        return _changed(block, self.layout)


def _changed(module: nn.Module, layout: Layout) -> str | None:
    if layout.helpers and not layout.helpers.isdisjoint(module.__dict__):
        return "a method is patched"
    modules = module._modules
    for name, inner in layout.children:
        child = modules.get(name)
        if child is None or type(child) is not inner.cls:
            return f"{name} has been replaced"
        if not unhooked(child):
            return f"{name} has a hook or a patch"
        if (inner.children or inner.helpers) and (reason := _changed(child, inner)):
            return reason
    return None
