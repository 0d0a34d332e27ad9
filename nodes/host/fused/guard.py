"""Noticing, at every call, that a fused forward would skip something: a hook, a swapped module, replaced code."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as registry

_HOST_PACKAGES = ("comfy.", "torch.", "einops.")


def is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features") and not module._modules


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The module's class as ComfyUI built it."""
    return vars(type(module)).get("w8a8_stock", type(module))


class _Part(NamedTuple):
    parent: int  # its place in the list of modules, where the block itself is 0
    name: str
    cls: type[nn.Module]
    methods: frozenset[str]  # those that a fused forward stands in for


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
        self._helpers = self._methods(block) - {"forward"}  # a forward patched onto the block is called instead
        self._parts: list[_Part] = []
        modules = [block]
        for parent, module in enumerate(modules):
            for name, child in module._modules.items():
                if child is not None:
                    self._parts.append(_Part(parent, name, type(child), self._methods(child)))
                    modules.append(child)

    def _methods(self, module: nn.Module) -> frozenset[str]:
        cls = stock_class(module)
        if not is_linear(module):
            self._follow(cls, "forward", cls)
        return frozenset(name for owner, name in self._code if owner is cls) | {"forward"}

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
        if self._helpers and _is_patched(block, self._helpers):
            return "one of their methods is patched"
        children = [block._modules]
        for parent, name, cls, methods in self._parts:
            child = children[parent].get(name)
            if type(child) is not cls:
                return f"{name} has been replaced"
            state = child.__dict__
            if state["_forward_hooks"] or state["_forward_pre_hooks"]:
                return f"{name} has a hook"
            if not state.keys().isdisjoint(methods) and _is_patched(child, methods):
                return f"{name} is patched"
            children.append(state["_modules"])
        return None


def _is_patched(module: Any, methods: frozenset[str]) -> bool:
    # ComfyUI takes a patch out by assigning the bound method back, so being in the instance's dict is not enough.
    return any(
        getattr(getattr(module, name), "__func__", None) is not getattr(type(module), name)
        for name in methods & vars(module).keys()
    )
