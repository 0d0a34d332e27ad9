"""What a tape takes for granted of a block and of ComfyUI's code, checked before each use."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .....ops.linear_layers import is_linear
from ...compat import RUNTIME_STATE
from ..origin import origin
from ..stock import attributes, is_patched, stock_class
from .signature import CONSTANTS, Unreadable, describe, same_objects

TRUSTED = [
    "comfy.ldm.",
    "comfy.text_encoders.",
    "comfy.image_encoders.",
    "comfy.audio_encoders.",
    "comfy.clip_model.",
    "comfy.rmsnorm.",
    "comfy.ops.",
    "comfy.utils.",
    "einops.",
    "torch.nn.",
    "torch._ops.",
    "torch._tensor.",
    "torch.functional.",
    "torch.overrides.",
]
"""Code that is taken to do nothing but compute from its arguments, its module's attributes and its globals."""
_LIBRARIES = {"torch", "comfy_kitchen", *sys.stdlib_module_names}
_PACK = __name__.rsplit(".nodes.host.", 1)[0] + "."
# What model code may name of ComfyUI's other functions. `interception` records those that matter.
_HARMLESS = frozenset({"cast_to", "cast_to_device", "throw_exception_if_processing_interrupted"})


def is_trusted(module: str) -> bool:
    return module == "comfy_kitchen" or f"{module}.".startswith(tuple(TRUSTED))


def is_ours(module: str) -> bool:
    return module.startswith(_PACK)


def is_touched(module: nn.Module) -> bool:
    """Whether calling it runs anything but its class's forward."""
    state = module.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or state.get("_compiled_call_impl") is not None:
        return True
    return "forward" in state and is_patched(module, "forward")


def is_stock(module: nn.Module) -> bool:
    """Whether calling it runs only ComfyUI's code."""
    home = getattr(stock_class(module).forward, "__globals__", {}).get("__name__", "")
    return is_trusted(home) and not is_touched(module)


def is_transparent(module: nn.Module) -> bool:
    """Whether its forward is recorded. Any other module is called from the tape."""
    # A model's subclass of one of ComfyUI's layers decides at each call whether its weight must be fetched or patched.
    return is_stock(module) and not hasattr(type(module), "comfy_cast_weights")


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, CONSTANTS) or (callable(value) and not isinstance(value, MethodType | nn.Module))


def _copied(value: Any) -> Any:
    """A plain value that later changes to its lists and dicts do not reach."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_copied, value))
    return value


def _facts(state: dict[str, Any], names: Iterable[str]) -> list[Any]:
    """Of attributes that `==` does not compare, such as a configuration or a bound method."""
    facts: list[Any] = []
    for name in names:
        facts.append(getattr(state[name], "__func__", None))
        describe(state[name], facts, [])
    return facts


class Anatomy:
    """A block's modules, each with what its code can see of it. It holds classes and values, never modules."""

    def __init__(self, block: nn.Module) -> None:
        self._parts: list[tuple[Any, ...]] = []
        self._objects: list[tuple[int, list[str], list[Any]]] = []  # a module, its other attributes, and their facts
        self._empty: list[tuple[int, str, str]] = []  # where a module has None for a child, a weight or a buffer
        self._add(block, -1, "")
        places = same_objects(self.modules(block))
        self._ties = [(first, index) for index, first in enumerate(places) if first != index]

    def _add(self, module: nn.Module, parent: int, name: str) -> None:
        index, state = len(self._parts), vars(module)
        own = {} if is_linear(module) else {k: v for k, v in attributes(module).items() if not k.startswith("comfy_")}
        settings = {k: _copied(v) for k, v in own.items() if _is_plain(v)}
        size = None
        if is_transparent(module):  # ComfyUI hangs its own attributes on the others as it moves their weights
            size = len(state), len(module._modules), len(module._parameters), len(module._buffers)
            settings["training"] = module.training
            if others := [key for key in own if key not in settings]:
                self._objects.append((index, others, _facts(state, others)))
        self._parts.append((parent, name, type(module), is_touched(module), settings.items(), size))
        for table in ("_modules", "_parameters", "_buffers"):
            self._empty += ((index, table, key) for key, value in state[table].items() if value is None)
        for child_name, child in module._modules.items():
            if child is not None:
                self._add(child, index, child_name)

    def modules(self, block: nn.Module) -> list[Any]:
        modules: list[Any] = []
        for parent, name, *_ in self._parts:
            modules.append(modules[parent]._modules[name] if modules else block)
        return modules

    def unreadable(self, modules: list[Any]) -> set[str]:
        """The attributes whose changes would go unseen. A tensor there might pass for the argument that it is now."""
        named = ((name, _facts(vars(modules[index]), [name])) for index, names, _ in self._objects for name in names)
        return {name for name, facts in named if Unreadable in facts or Tensor in facts or nn.Parameter in facts}

    def match(self, block: nn.Module) -> list[Any] | None:
        """The block's modules in order, if it is laid out like this."""
        modules: list[Any] = []
        try:
            for parent, name, cls, touched, settings, size in self._parts:
                module = modules[parent]._modules[name] if modules else block
                if type(module) is not cls:
                    return None
                state = module.__dict__
                if settings and not settings <= state.items():
                    return None
                if size and size != (
                    len(state),
                    len(state["_modules"]),
                    len(state["_parameters"]),
                    len(state["_buffers"]),
                ):
                    return None
                # Most modules are cleared without a call. The block's own hooks run anyway, and a forward that is
                # patched onto it has called ours.
                hooked = state["_forward_hooks"] or state["_forward_pre_hooks"]
                suspect = touched or hooked or "forward" in state or "_compiled_call_impl" in state
                if suspect and modules and is_touched(module) is not touched:
                    return None
                modules.append(module)
            for index, table, name in self._empty:
                if modules[index].__dict__[table][name] is not None:
                    return None
            for index, names, facts in self._objects:
                if _facts(modules[index].__dict__, names) != facts:
                    return None
        except (KeyError, RuntimeError, ValueError):  # a child has gone, or a number has become an array
            return None
        return modules if all(modules[first] is modules[second] for first, second in self._ties) else None


def state_of(modules: Iterable[nn.Module]) -> list[Any]:
    """Differs after a forward that has kept something for the next one."""
    facts: list[Any] = []
    objects: list[Any] = []
    for module in modules:
        if is_transparent(module):
            describe([attributes(module), module._buffers], facts, objects)
    return [*facts, *(id(value) for value in objects if isinstance(value, Tensor))]


def functions_in(value: Any) -> Iterator[FunctionType]:
    """The Python that runs when a value is called or read, also behind a decorator such as `torch.no_grad()`."""
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, partial):
        yield from functions_in(value.func)
    elif isinstance(value, property):
        yield from functions_in(value.fget)
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from functions_in(value.__func__)
    elif callable(value) and not isinstance(value, type | nn.Module):
        if isinstance(method := type(value).__call__, FunctionType):
            yield method
    if callable(value) and not isinstance(value, type | nn.Module):
        yield from functions_in(getattr(value, "__dict__", {}).get("__wrapped__"))


def _items_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items_in(item)
    else:
        yield value


@lru_cache(1024)
def _texts_in(code: CodeType) -> frozenset[str]:
    """Its names and its strings, which may be keys or go to `getattr`."""
    inner = (_texts_in(value) if isinstance(value, CodeType) else [value] for value in code.co_consts)
    return frozenset(text for text in chain(code.co_names, *inner) if isinstance(text, str))


@lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def _is_model_code(module: str) -> bool:
    return is_trusted(module) and module.partition(".")[0] not in (*_LIBRARIES, "einops") and module != "comfy.ops"


@lru_cache(1)
def _model_modules(*_what_it_depends_on: Any) -> list[ModuleType]:
    return [module for title, module in list(sys.modules.items()) if module and _is_model_code(title)]


def model_globals() -> dict[int, dict[str, Any]]:
    """A copy of the globals of each model's file, by the id of the original."""
    return {id(vars(module)): vars(module).copy() for module in _model_modules(len(sys.modules), *TRUSTED)}


class Bindings:
    """The globals and methods that the recorded code names, such as `optimized_attention` and ComfyUI's flags.

    A recording sees only the functions that touch a tensor, so those that they name are taken to have run too.
    """

    def __init__(
        self, codes: dict[CodeType, dict[str, Any]], modules: list[nn.Module], before: dict[int, dict[str, Any]]
    ) -> None:
        """`before` is what `model_globals` gave before the code ran."""
        self.fault: str | None = None  # names a function that may do what no tape shows
        self.texts: set[str] = set()
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._methods: list[tuple[type, str, Any]] = []
        self._codes, self._queue = set(codes), list(codes.items())
        # A pack that patches `type(module)` reaches our class in place of ComfyUI's.
        classes = {cls for module in modules for cls in (type(module), stock_class(module))}
        self._methods += ((cls, "forward", cls.forward) for cls in classes)
        inside = [module for module in modules if module is modules[0] or is_transparent(module)]
        while self._queue:
            code, home = self._queue.pop()
            self._follow(home, _names_in(code), {id(home)})
            for name in _texts_in(code) - self.texts:
                if not hasattr(nn.Module, name):
                    self._note_attribute(name, classes, inside)
            self.texts |= _texts_in(code)
        self._entries = list(self._globals.values())
        if any(before.get(id(home), home).get(name) is not value for home, name, value in self._entries):
            self.fault = "they keep something between calls"

    def _note_attribute(self, name: str, classes: set[type[nn.Module]], inside: list[nn.Module]) -> None:
        if name == "comfy_cast_weights" or RUNTIME_STATE.fullmatch(name):  # which an `Anatomy` leaves out
            self.fault = f"the state of their {name} cannot be followed"
        for cls in classes:
            value = getattr(cls, name, None)
            if hasattr(cls, name) and isinstance(value, (FunctionType, property, *CONSTANTS)):
                self._methods.append((cls, name, value))
        for module in inside:
            shared = getattr(type(module), name, None)
            if name not in vars(module) and isinstance(shared, list | dict | set):
                self.fault = f"the state of their {name} cannot be followed"
            self._note_functions(name, vars(module).get(name, shared))

    def _note_functions(self, name: str, value: Any) -> None:
        if name in _HARMLESS or name.startswith("optimized_attention"):
            return
        for function in chain.from_iterable(map(functions_in, _items_in(value))):
            module = function.__globals__.get("__name__", "")
            if not (is_trusted(module) or is_ours(module) or module.partition(".")[0] in _LIBRARIES):
                host = module.startswith("comfy.")
                self.fault = f"they use {module}.{name}" if host else f"{origin(function)} has replaced {name}"
            elif _is_model_code(module) and function.__code__ not in self._codes:
                self._codes.add(function.__code__)
                self._queue.append((function.__code__, function.__globals__))

    def _follow(self, home: dict[str, Any], names: frozenset[str], seen: set[int]) -> None:
        for name in names & home.keys():
            value = home[name]
            if isinstance(value, ModuleType) or type(value).__name__ == "Namespace":
                title = getattr(value, "__name__", "comfy")
                if title in ("random", "time"):
                    self.fault = f"they use the module {title}"
                elif title.startswith(("comfy", "torch")) and id(vars(value)) not in seen:
                    self._follow(vars(value), names, seen | {id(vars(value))})
                continue
            self._globals[id(home), name] = home, name, value
            if isinstance(value, list | dict | set) and _is_model_code(home.get("__name__", "")):
                self.fault = f"the state of {name} cannot be followed"
            elif isinstance(value, FunctionType | partial | MethodType):
                self._note_functions(name, value)

    def hold(self) -> bool:
        for home, name, value in self._entries:
            if home.get(name) is not value:
                return False
        for cls, name, value in self._methods:  # noqa: SIM110
            if getattr(cls, name, None) is not value:
                return False
        return True
