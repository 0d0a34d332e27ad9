"""What a tape takes for granted of a block and of ComfyUI's code, checked before each use."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .....ops.linear_layers import is_linear
from ..guard import attributes, is_patched, names_in, stock_class
from ..origin import origin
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


def is_transparent(module: nn.Module) -> bool:
    """Whether its forward is recorded. Any other module is called from the tape."""
    home = getattr(stock_class(module).forward, "__globals__", {}).get("__name__", "")
    return is_trusted(home) and home != "comfy.ops" and not is_touched(module)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, CONSTANTS) or (callable(value) and not isinstance(value, MethodType | nn.Module))


def _facts(state: dict[str, Any], names: Iterable[str]) -> list[Any]:
    """Of attributes that `==` does not compare, such as a configuration or a bound method."""
    facts: list[Any] = []
    for name in names:
        facts.append(getattr(state[name], "__func__", None))
        describe(state[name], facts, [])
    return facts


class Layout:
    """A block's modules, each with what its code can see of it. It holds classes and values, never modules."""

    def __init__(self, block: nn.Module) -> None:
        self._parts: list[tuple[Any, ...]] = []
        self._objects: list[tuple[int, list[str], list[Any]]] = []  # a module, its other attributes, and their facts
        self._add(block, -1, "")
        places = same_objects(self.modules(block))
        self._ties = [(first, index) for index, first in enumerate(places) if first != index]

    def _add(self, module: nn.Module, parent: int, name: str) -> None:
        index, state = len(self._parts), vars(module)
        own = {} if is_linear(module) else {k: v for k, v in attributes(module).items() if not k.startswith("comfy_")}
        settings = {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in own.items() if _is_plain(v)}
        size = None
        if is_transparent(module):  # ComfyUI hangs its own attributes on the others as it moves their weights
            size, settings["training"] = (len(state), len(module._modules)), module.training
            if others := [key for key in own if key not in settings]:
                self._objects.append((index, others, _facts(state, others)))
        self._parts.append((parent, name, type(module), is_touched(module), settings.items(), size))
        for child_name, child in module._modules.items():
            if child is not None:
                self._add(child, index, child_name)

    def modules(self, block: nn.Module) -> list[Any]:
        modules: list[Any] = []
        for parent, name, *_ in self._parts:
            modules.append(modules[parent]._modules[name] if modules else block)
        return modules

    def unreadable(self, modules: list[Any]) -> set[str]:
        """The attributes whose changes would go unseen."""
        named = ((index, name) for index, names, _ in self._objects for name in names)
        return {name for index, name in named if Unreadable in _facts(vars(modules[index]), [name])}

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
                if size and size != (len(state), len(state["_modules"])):
                    return None
                # Most modules are cleared without a call. The block's own hooks run anyway, and a forward that is
                # patched onto it has called ours.
                hooked = state["_forward_hooks"] or state["_forward_pre_hooks"]
                suspect = touched or hooked or "forward" in state or "_compiled_call_impl" in state
                if suspect and modules and is_touched(module) is not touched:
                    return None
                modules.append(module)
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


class Bindings:
    """The globals and methods that the recorded code names, such as `optimized_attention` and ComfyUI's flags."""

    def __init__(self, codes: dict[CodeType, dict[str, Any]], modules: list[nn.Module]) -> None:
        self.fault: str | None = None  # names a function that may do what no tape shows
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self.names = used = {"forward"}
        for code, home in codes.items():
            names = frozenset(names_in(code))
            used |= names
            self._follow(home, names, {id(home)})
        classes = {stock_class(module) for module in modules}
        self._methods = [
            (cls, name, value)
            for cls in classes
            for name in used
            if isinstance(value := getattr(cls, name, None), (FunctionType, *CONSTANTS)) and hasattr(cls, name)
            if name == "forward" or not hasattr(nn.Module, name)
        ]
        self._entries = list(self._globals.values())

    def _follow(self, home: dict[str, Any], names: frozenset[str], seen: set[int]) -> None:
        for name in names & home.keys():
            value = home[name]
            if isinstance(value, ModuleType) or type(value).__name__ == "Namespace":
                inside = getattr(value, "__name__", "comfy").startswith(("comfy", "torch"))
                if inside and id(vars(value)) not in seen:
                    self._follow(vars(value), names, seen | {id(vars(value))})
                continue
            self._globals[id(home), name] = home, name, value
            if isinstance(value, FunctionType) and not (name in _HARMLESS or name.startswith("optimized_attention")):
                module = value.__globals__.get("__name__", "")
                if not (is_trusted(module) or is_ours(module) or module.partition(".")[0] in _LIBRARIES):
                    host = module.startswith("comfy.")
                    self.fault = f"they use {module}.{name}" if host else f"{origin(value)} has replaced {name}"

    def hold(self) -> bool:
        for home, name, value in self._entries:
            if home.get(name) is not value:
                return False
        return all(getattr(cls, name, None) is value for cls, name, value in self._methods)
