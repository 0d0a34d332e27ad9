"""Noticing, at every call, that a fused forward would skip something: a hook, a changed module, replaced code."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import ItemsView, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, NoneType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as registry

from ....ops.linear_layers import is_linear
from ..compat import RUNTIME_STATE

_HOST_PACKAGES = ("comfy.", "torch.", "einops.")
_BOOKKEEPING = frozenset(vars(nn.Module()))
PLAIN_VALUES = (NoneType, bool, int, float, str, FunctionType, BuiltinFunctionType)


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The module's class as ComfyUI built it."""
    return vars(type(module)).get("w8a8_stock", type(module))


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's constructor set, other than weights and children."""
    return {
        name: value
        for name, value in vars(module).items()
        if not (name in _BOOKKEEPING or name == "forward" or RUNTIME_STATE.fullmatch(name))
    }


def is_patched(module: Any, method: str) -> bool:
    # ComfyUI takes a patch out by assigning the bound method back, so being in the instance's dict is not enough.
    return getattr(getattr(module, method), "__func__", None) is not getattr(type(module), method)


class _Details(NamedTuple):
    helpers: frozenset[str]  # the methods other than forward that a fused forward stands in for
    settings: ItemsView[str, Any]  # the attributes that its code reads
    size: int | None  # of a container, which runs whatever is added to it
    parts: tuple[Any, ...]  # each child's name, class and details, the last empty if it has none


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _home(function: Any) -> str:
    # Not __module__, which functools.wraps copies from the function that a patch wraps.
    return getattr(function, "__globals__", {}).get("__name__", "")


def syntax(function: Any) -> list[Any]:
    """Every node of a function's source, or none if that cannot be had."""
    try:
        # As the body of an `if`, a method needs no dedenting, which a multi-line string can defeat.
        source = inspect.getsource(function)
        return list(ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source)))
    except (OSError, TypeError, SyntaxError):
        return []


class Guard:
    """Describes one kind of block as it was when it passed its test. Holds classes and functions, never modules."""

    def __init__(self, block: nn.Module) -> None:
        self._code: dict[tuple[Any, str], Any] = {}
        self._inherited: dict[tuple[Any, str], Any] = {}
        self._details = self._describe(block)

    def watch_subclass(self, cls: type, but: str = "") -> None:
        """A pack that patches `type(module)` reaches our class in place of ComfyUI's."""
        stock = vars(cls)["w8a8_stock"]
        methods = {name: getattr(cls, name) for owner, name in self._code if owner is stock and name != but}
        self._inherited.update({(cls, name): function for name, function in methods.items()})

    def _describe(self, module: nn.Module) -> tuple[Any, ...]:
        """The module's `_Details` as a plain tuple, which Python unpacks faster."""
        if is_linear(module):
            return ()
        cls = stock_class(module)
        self._follow(cls, "forward", cls)
        if cls is not type(module):
            self.watch_subclass(type(module))
        methods = {name: function for (owner, name), function in self._code.items() if owner is cls}
        read = {used for f in methods.values() if hasattr(f, "__code__") for used in names_in(f.__code__)}
        read = {name for name in read if not name.startswith("comfy_")}  # flags that loading flips
        if getattr(module, "elementwise_affine", None) is False:  # fused forwards do not look for its weight
            read.add("elementwise_affine")
        details = _Details(
            frozenset(methods) - {"forward"},
            {k: v for k, v in attributes(module).items() if k in read and isinstance(v, PLAIN_VALUES)}.items(),
            len(module._modules) if isinstance(module, nn.Sequential | nn.ModuleList) else None,
            tuple((name, type(m), self._describe(m)) for name, m in module._modules.items() if m is not None),
        )
        return tuple(details) if any(details) else ()

    def _follow(self, owner: Any, name: str, cls: type) -> None:
        """Remember a function, and the methods and module-level functions that model code reaches from it."""
        if (owner, name) in self._code:
            return
        function = self._code[owner, name] = getattr(owner, name)
        if not _home(function).startswith("comfy.ldm."):
            return
        home = sys.modules[_home(function)]
        for used in names_in(function.__code__):
            if isinstance(inspect.getattr_static(cls, used, None), FunctionType) and not hasattr(nn.Module, used):
                self._follow(cls, used, cls)
            # Attention is called by the same name either way, so whoever replaces it is honoured.
            elif isinstance(vars(home).get(used), FunctionType) and not used.startswith("optimized_attention"):
                self._follow(home, used, cls)

    @property
    def functions(self) -> list[Any]:
        """The stock code that a fused forward stands in for."""
        return list(self._code.values())

    def foreign_code(self) -> str | None:
        """Names a function that is not the host's own. It may act on some calls only, so no test can vouch for it."""
        for (owner, name), function in self._code.items():
            if not _home(function).startswith(_HOST_PACKAGES):
                return f"{owner.__name__}.{name} is not ComfyUI's own"
        return None

    def obstacle(self, block: nn.Module) -> str | None:
        if registry._global_forward_hooks or registry._global_forward_pre_hooks:
            return "every module has a hook"
        for functions in (self._code, self._inherited):
            for (owner, name), function in functions.items():
                if getattr(owner, name, None) is not function:
                    return f"{owner.__name__}.{name} has been replaced"
        try:
            # The block's own hooks run anyway, and a forward patched onto it is called instead of ours.
            return _change("the block", block, self._details) if self._details else None
        except (KeyError, RuntimeError, ValueError):  # a child has gone, or a number has become an array
            return "they have been changed"


def _change(title: str, module: nn.Module, details: tuple[Any, ...]) -> str | None:
    # An SDXL step looks at 1800 modules, so a leaf costs no call.
    helpers, settings, size, parts = details
    state = module.__dict__
    children = state["_modules"]
    if helpers and any(name in state and is_patched(module, name) for name in helpers):
        return f"{title} is patched"
    if (settings and not settings <= state.items()) or (size is not None and len(children) != size):
        return f"{title} has been changed"
    for name, cls, inner in parts:
        child = children[name]
        if type(child) is not cls:
            return f"{name} has been replaced"
        state = child.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            return f"{name} has a hook"
        if "forward" in state and is_patched(child, "forward"):
            return f"{name} is patched"
        if inner and (reason := _change(name, child, inner)):
            return reason
    return None
