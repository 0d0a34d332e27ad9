"""Writes down the torch operations and the calls that one run of a block really makes."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...recording import recording
from .signature import CONSTANTS, Unreadable, WatchedOptions, Watcher, describe, describe_result, is_alias, is_container
from .tape import Form, Outside, Step

Result = TypeVar("Result")
# All that a signature settles. Whatever else Python learns from a tensor, such as a value, may differ next time.
_METADATA = frozenset(
    "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dtype device get_device is_cuda is_cpu "  # noqa: SIM905
    "is_meta is_nested layout requires_grad is_floating_point is_complex element_size itemsize".split()
)
_RESHAPERS = frozenset({"__set__", "as_strided_", "resize_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"})
_VIEWS = frozenset(
    "view reshape flatten unflatten squeeze unsqueeze transpose permute movedim __getitem__ select narrow chunk split "  # noqa: SIM905
    "unbind contiguous halves_joined".split()
)


class OwnMode(TorchFunctionMode):
    """One of the modes that `unwatched` lifts."""


@contextmanager
def unwatched() -> Iterator[None]:
    """Run as if no block were being recorded."""
    recorder, session = recording.recorder, recording.session
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    others = [mode for mode in modes if not isinstance(mode, OwnMode)]
    for mode in others:
        torch._C._push_on_torch_function_stack(mode)
    recording.recorder = recording.session = None
    try:
        yield
    finally:
        recording.recorder, recording.session = recorder, session
        for _ in others:
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


def step(function: Callable[..., Result], *args: Any, writes: bool = False, **kwargs: Any) -> Result:
    """Call a function as one step of the tape. The form of its result must follow from that of its arguments."""
    recorder = recording.recorder
    with unwatched():
        result = function(*args, **kwargs)
        if recorder is not None:
            recorder.add(function, args, kwargs, result, removable=not writes)
    return result


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(getattr(function.__self__, "fget", function.__self__), "__name__", "") if name == "__get__" else name


def _is_whole_numbers(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, tuple | list) and any(map(_is_whole_numbers, value))


class Recorder(OwnMode):
    """Lies under the session, so that it sees what the session lets through and what the session does itself."""

    def __init__(self, modules: list[nn.Module], watcher: Watcher, objects: list[Any], options: list[Any]) -> None:
        self.steps: list[Step] = []
        self.constants: dict[str, Any] = {}
        self.weights: dict[tuple[int, str, str], Any] = {}  # the form of each that is used, by module, table and name
        self.fault: str | None = None  # why no tape can be made
        self.from_model = False  # whether the operations that arrive now are the model's, not the session's
        self.watcher = watcher
        self._names: dict[int, tuple[Callable[[], Any], str]] = {}
        self._built: dict[int, list[Any]] = {}  # each dict that the block has passed on, as it was left then
        self._count = 0
        self._indices = {id(module): index for index, module in enumerate(modules)}
        self._state = {
            id(tensor): (index, table, name)
            for index, module in enumerate(modules)
            for table in ("_parameters", "_buffers")
            for name, tensor in getattr(module, table).items()
            if tensor is not None
        }
        # One tensor in two places might be two in the next block.
        owned = (x for module in set(modules) for x in (*module._parameters.values(), *module._buffers.values()))
        for key, count in Counter(map(id, owned)).items():
            if count > 1:
                self._state.pop(key, None)
        self._modules = modules
        # Which of the options' objects a tape is given is known only when it is known which options were read.
        within: list[Any] = []
        for table in options:
            for value in table.values():
                describe(value, [], within)
        self._given = {id(value): value for value in (*objects, *within)}
        if not self._given.keys().isdisjoint(self._state):
            self.spoil("they are given one of their own weights")
        self._arguments = list(objects)
        self._places: dict[int, str] = {}
        self.listed: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # options that a loop went over, and a copy

    def close(self) -> None:
        for held in (self._names, self._given, self._arguments, self._modules, self.listed):
            held.clear()
        self.watcher.close()

    def spoil(self, reason: str) -> None:
        self.fault = self.fault or reason

    def holds(self, module: nn.Module) -> bool:
        return id(module) in self._indices

    # Names.

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def is_given(self, value: Any) -> bool:
        """Whether it came with the arguments."""
        return id(value) in self._given

    def is_copied_option(self, value: Any) -> bool:
        return bool(self.listed) and self.is_given(value) and not any(value is own for own in self._arguments)

    def outlives(self, tensor: Tensor) -> bool:
        """Whether it lies in memory that the block did not make."""
        buffers = (x for module in self._modules for x in module._buffers.values())
        others = (x for x in (*self._given.values(), *buffers) if isinstance(x, Tensor))
        return any(is_alias(x, tensor) for x in others)

    def knows(self, value: Any) -> bool:
        known = self._names.get(id(value))
        return self.is_given(value) or (known is not None and known[0]() is value)

    def places(self, objects: list[Any]) -> dict[str, int]:
        """The constants that say where in `objects` each argument is."""
        indices = {id(value): index for index, value in enumerate(objects)}
        if self._places.keys() - indices.keys():
            self.spoil("they use an option without reading it")
        return {name: indices.get(key, 0) for key, name in self._places.items()}

    def _bind(self, value: Any, name: str | None = None) -> str:
        if name is None:
            self._count += 1
            name = f"v{self._count}"
        try:
            self._names[id(value)] = weakref.ref(value), name  # a recording must not keep tensors alive
        except TypeError:
            self._names[id(value)] = (lambda: value), name
        return name

    def alias(self, tensor: Tensor, same: Tensor) -> None:
        self._bind(tensor, self.source(same, set()))

    def source(self, value: Any, uses: set[str]) -> str:
        """An expression for a value."""
        value = self.watcher.real(value)
        if isinstance(value, (*CONSTANTS, Enum)):
            return self.constant(value)
        known = self._names.get(id(value))
        if known is not None and known[0]() is value:
            if id(value) in self._built and self._built[id(value)] != _contents(value):
                self.spoil("they change a dict that a patch has seen")
            uses.add(known[1])
            return known[1]
        if self.is_given(value):
            return f"objects[{self._places.setdefault(id(value), f'p{len(self._places)}')}]"
        if id(value) in self._indices:
            return f"modules[{self._indices[id(value)]}]"
        if id(value) in self._state:
            index, table, name = self._state[id(value)]
            with unwatched():
                self.weights[index, table, name] = weight_form(self._modules[index], table, name)
            return f"modules[{index}].{table}[{self.constant(name)}]"
        return self._build(value, uses)

    def listing(self, options: dict[Any, Any]) -> None:
        """The U-Nets copy their options key by key for their patches. A tape does so too, whatever the values are."""
        self.listed.append((options, copy := options.copy()))
        name = self._bind(copy)
        self.steps.append(Step(self.constant(dict), (self.source(options, set()),), frozenset(), name, (name,), True))

    def _item(self, key: Any, value: Any, uses: set[str]) -> str:
        for _, copy in self.listed:
            if key in copy and copy[key] is self.watcher.real(value):
                uses.add(name := self._names[id(copy)][1])
                return f"{name}[{self.constant(key)}]"
        return self.source(value, uses)

    def _build(self, value: Any, uses: set[str]) -> str:
        cls = type(value)
        if cls in (tuple, list):
            items = "".join(f"{self.source(item, uses)}, " for item in value)
            return f"({items})" if cls is tuple else f"[{items}]"
        if cls is slice and not any(isinstance(part, Tensor) for part in (value.start, value.stop, value.step)):
            return self.constant(value)
        own: set[str] = set()
        if cls in (dict, WatchedOptions):
            keys = dict.keys(value) if cls is dict else [key for key in dict.keys(value) if key in value.own]
            items = "".join(f"{self.source(key, own)}: {self._item(key, dict.get(value, key), own)}, " for key in keys)
            base = "" if cls is dict else f"**{self.source(value.original, own)}, "
            if cls is dict and own - {self._names[id(copy)][1] for _, copy in self.listed}:
                uses |= own  # it holds tensors, which must not outlive the call
                return f"{{{items}}}"
            maker, arguments = self.constant(dict), f"{{{base}{items}}}"
        elif is_container(value):
            maker, arguments = self.constant(cls), self.source(value.tensor, own)
        else:
            self.spoil(f"they use a {cls.__name__} that is neither an argument nor a weight")
            return "None"
        name = self._bind(value)
        self.steps.append(Step(maker, (arguments,), frozenset(own), name, (name,)))
        if isinstance(value, dict):
            self._names[id(value)], self._built[id(value)] = ((lambda: value), name), _contents(value)
        uses.add(name)
        return name

    def arguments(self, args: Any, kwargs: dict[str, Any], uses: set[str]) -> tuple[str, ...]:
        listed = [self.source(value, uses) for value in args]
        if kwargs:
            pairs = ", ".join(f"{self.constant(key)}: {self.source(value, uses)}" for key, value in kwargs.items())
            listed.append(f"**{{{pairs}}}")
        return tuple(listed)

    # Steps.

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any, removable: bool) -> None:
        uses: set[str] = set()
        arguments = self.arguments(args, kwargs, uses)
        several = isinstance(result, tuple | list)
        results = [x for x in (result if several else [result]) if x is not None]
        makes = tuple(map(self._bind, results))
        names = iter(makes)
        target = "".join(f"{'_' if x is None else next(names)}, " for x in result) if several else "".join(makes)
        made = Step(self.constant(function), arguments, frozenset(uses), target, makes, removable)
        with unwatched():
            forms = tuple(map(_form, results))
            if name_of(function) in _VIEWS and args and all(forms) and (base := _form(args[0])):
                if all(x.dtype is args[0].dtype and is_alias(x, args[0]) for x in results):
                    made = made._replace(base=base)
        self.steps.append(made._replace(forms=forms))

    def call_out(self, function: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Callable[..., Step]:
        """Note a call whose result is checked each time. It takes two parts, since the callee may empty containers."""
        uses: set[str] = set()
        fixed = not (self.is_given(function) or isinstance(function, nn.Module))
        callee = self.constant(function) if fixed else self.source(function, uses)
        arguments, names = self.arguments(args, kwargs, uses), tuple(self.source(x, uses) for x in given)
        table = kwargs.get("transformer_options")
        options = self.source(table, uses) if type(table) is dict and self.is_given(table) else ""

        def finish(result: Any, foreign: bool, reversible: bool) -> Step:
            facts, tensors = describe_result(result, given, self._arguments)
            if Unreadable in facts:
                self.spoil("a patch returns an object that cannot be checked")
            # The tape could not tell the block's later uses of the one from those of the other.
            if any(self.knows(x) and not any(x is own for own in given) for x in tensors):
                self.spoil("a patch or attention returns a tensor that they have already")
            makes = tuple(self._bind(tensor) for tensor in tensors)
            target, outside = (
                "".join(f"{name}, " for name in makes),
                Outside(self.constant(facts), names, foreign, reversible, options),
            )
            self.steps.append(Step(callee, arguments, frozenset(uses), target, makes, outside=outside))
            for key in self._built:  # the callee will change them in the same way each time
                self._built[key] = _contents(self._names[key][0]())
            return self.steps[-1]

        return finish

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), name_of(function)
        if self.fault is not None:
            return result
        tensors = result if isinstance(result, tuple | list) and result else [result]
        if all(isinstance(tensor, Tensor) for tensor in tensors) or (result is None and self.from_model):
            if self.from_model and _is_whole_numbers((result, args, tuple(kwargs.values()))):
                self.spoil("they compute with indices, on which their shapes may depend")
            if name in _RESHAPERS or name.startswith("_set_"):
                self.spoil(f"they use {name}")
            self.add(function, args, kwargs, result, removable=not self.from_model and not name.endswith("_"))
        elif self.from_model:
            if name not in _METADATA:
                self.spoil(f"their Python reads a tensor's {name.strip('_')}")
            self.arguments(args, kwargs, set())  # which makes the form of a weight a premise
        return result


def _form(x: Any) -> Form | None:
    return Form(tuple(x.shape), x.stride(), int(x.storage_offset())) if type(x) is Tensor else None


def _contents(value: dict[Any, Any]) -> list[Any]:
    return [(key, id(item)) for key, item in dict.items(value)]


def weight_form(module: nn.Module, table: str, name: str) -> Any:
    tensor = getattr(module, table).get(name)
    return None if tensor is None else (type(tensor), tensor.shape, tensor.dtype, tensor.device)
