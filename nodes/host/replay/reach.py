"""The code that a module's forward can reach by name: whether all of it is ComfyUI's, and what it relies on.

A graph runs none of that Python again, so it must do nothing but compute.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..fused.origin import origin
from ..fused.taping.premises import functions_in, is_ours, is_trusted

# Their kernels run on torch's current stream, which is not true of every attention library.
_LIBRARIES = frozenset(
    ("torch", "torchvision", "einops", "numpy", "comfy_kitchen", "comfy_aimdo", "xformers", *sys.stdlib_module_names)
)
COMPILED = "parts of it are compiled"
_UNREPEATABLE = frozenset(("random", "time"))


def _words_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The attributes and globals that it may use, and the keys that it may look up. A string may be either."""
    names: set[str] = set()
    keys: set[str] = set()
    constants: list[Any] = [code]
    for value in constants:
        if isinstance(value, CodeType):
            names.update(value.co_names)
            constants.extend(value.co_consts)
            if value.co_flags & inspect.CO_VARKEYWORDS:  # it may be called with `**transformer_options`
                keys.update(value.co_varnames[: value.co_argcount + value.co_kwonlyargcount])
        elif isinstance(value, tuple | frozenset):
            constants.extend(value)
        elif isinstance(value, str):
            names.add(value)
            keys.add(value)
    return names, keys


def _is_compiled(function: FunctionType) -> bool:
    return "get_compiler_config" in vars(function)


def _frozen(value: Any) -> Any:
    """What equals `value` only until a list, set or dict is changed in place."""
    return value.copy() if type(value) in (list, dict, set) else value


class Reach:
    """For modules of `classes`, which have `functions` among their attributes."""

    def __init__(self, classes: Iterable[type], functions: Iterable[tuple[str, FunctionType]]) -> None:
        self.fault: str | None = None
        self.keys: set[str] = set()  # of `transformer_options`, at most
        self._names = {"forward", "__call__", "__getattr__", "_call_impl"}
        self._relied: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._sizes: list[tuple[Any, int]] = []
        self._classes: dict[type, Any] = {}
        self._seen: set[int] = set()
        self._queue: list[FunctionType] = []
        attributes = list(functions)
        for cls in classes:
            self._add_class(cls)
        followed: set[tuple[type, str]] = set()
        while True:
            for cls, namespace in list(self._classes.items()):
                for name in self._names & namespace.keys():
                    if (cls, name) not in followed:
                        followed.add((cls, name))
                        self._rely(cls, namespace, name)
            for name, function in attributes:
                if name in self._names:
                    self._note(function, name, must_be_model_code=True)
            if not self._queue:
                break
            while self._queue:
                self._read(self._queue.pop())

    def _add_class(self, cls: type) -> None:
        for base in cls.__mro__[:-1]:
            if base not in self._classes:
                self._classes[base] = vars(base)
                self._sizes.append((vars(base), len(vars(base))))

    def _rely(self, owner: Any, namespace: Any, name: str) -> None:
        value = namespace[name]
        self._relied.setdefault(id(owner), (namespace, {}))[1][name] = _frozen(value)
        if isinstance(value, type) and value.__module__.startswith("comfy.ldm."):
            self._add_class(value)
        elif isinstance(value, str):
            self.keys.add(value)
        for function in functions_in(value):
            self._note(function, name)

    def _note(self, function: FunctionType, name: str, must_be_model_code: bool = False) -> None:
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        home = function.__globals__.get("__name__", "")
        package = home.partition(".")[0]
        if _is_compiled(function):
            self.fault = COMPILED
        if package in _LIBRARIES or is_ours(home):
            return
        if is_trusted(home):
            self._queue.append(function)
        elif package == "comfy" and not must_be_model_code:  # its memory management, whose state changes no result
            self._add_words(function)
        else:
            self.fault = f"{origin(function)} has replaced {name}"

    def _add_words(self, function: FunctionType) -> set[str]:
        names, keys = _words_in(function.__code__)
        self._names |= names
        self.keys |= keys
        return names

    def _read(self, function: FunctionType) -> None:
        names = self._add_words(function)
        self._follow(function.__globals__, names, set())
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                for inner in functions_in(cell.cell_contents):
                    self._note(inner, function.__name__)
        if "synchronize" in names and function.__globals__["__name__"].startswith("comfy.ldm."):
            self.fault = "it waits for the GPU as it goes"

    def _follow(self, namespace: dict[str, Any], names: set[str], visited: set[int]) -> None:
        visited.add(id(namespace))
        for name in names & namespace.keys():
            value = namespace[name]
            self._rely(namespace, namespace, name)
            if isinstance(value, ModuleType) or type(value).__name__ == "Namespace":
                title = getattr(value, "__name__", "comfy")
                package = title.partition(".")[0]
                if package in ("comfy", "torch"):
                    if id(vars(value)) not in visited:
                        self._follow(vars(value), names, visited)
                elif title in _UNREPEATABLE or package not in _LIBRARIES:
                    self.fault = f"it uses the module {title}"

    def holds(self) -> bool:
        """Whether no global, flag or method that the code names has changed."""
        try:
            same = all(relied.items() <= namespace.items() for namespace, relied in self._relied.values())
        except (RuntimeError, ValueError):  # one array has replaced another
            return False
        return same and all(len(namespace) == size for namespace, size in self._sizes)


_known: dict[frozenset[Any], Reach] = {}


def reach_of(classes: frozenset[type], functions: frozenset[tuple[str, FunctionType]]) -> Reach:
    key = classes | functions
    if key not in _known or not _known[key].holds():
        _known[key] = Reach(classes, functions)
    return _known[key]


def forget() -> None:
    """The functions that have been seen may be closures over a model."""
    _known.clear()
