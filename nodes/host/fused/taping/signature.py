"""What a block's Python can see of its arguments, and stand-ins that show which options and patches it uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import EnumMeta
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

CONSTANTS = (NoneType, bool, int, float, str, EllipsisType, torch.dtype, torch.device, torch.memory_format, torch.Size)
_CONSTANTS = frozenset(CONSTANTS)
is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
_DEEPEST = 8
CONTAINER = "AttentionTensorContainer"
EVERY_KEY = object()
"""Among the keys that were read: the block went through all of them."""
_ABSENT = object()
Reads = tuple[tuple[int, Any], ...]  # which of a block's dicts, and which key


class Unreadable:
    """In a signature: an object whose state cannot be described, so that no tape may depend on it."""


def is_container(value: Any) -> bool:
    """Whether it is what later ComfyUI hands q, k and v to attention in, so that they can be freed early."""
    return type(value).__name__ == CONTAINER


def _is_patch(value: Any) -> bool:
    """Whether a stand-in can take its place. A list of modules is callable too, but it is indexed."""
    return callable(value) and not hasattr(type(value), "__getitem__")


def describe(value: Any, facts: list[Any], objects: list[Any], depth: int = _DEEPEST, callables: bool = True) -> None:
    """Add to `facts` all but the tensors' values, and to `objects` whatever a tape may have to pass on."""
    cls = type(value)
    if cls in _CONSTANTS or isinstance(cls, EnumMeta):
        facts += cls, value
        return
    objects.append(value)
    if issubclass(cls, Tensor):
        facts += cls, value.shape, value.stride(), value.dtype, value.device
        return
    items: Any = ()
    if not depth:
        facts.append(Unreadable)
    elif isinstance(value, tuple | list):
        facts += cls, len(value)
        items, callables = value, callables and cls in (tuple, list)
    elif cls is dict:
        facts.append(tuple(value))
        items = value.values()
    elif _is_patch(value):
        facts.append(cls if callables else Unreadable)  # only those in plain containers get a stand-in
    elif cls.__module__.startswith(("comfy.ldm.", "comfy.text_encoders.")):  # such as a block's modulation
        names = tuple(vars(value) if hasattr(value, "__dict__") else getattr(cls, "__slots__", ()))
        facts += cls, names
        items, callables = [getattr(value, name, None) for name in names], False
    else:
        facts += Unreadable, cls
    for item in items:
        describe(item, facts, objects, depth - 1, callables)


def describe_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any], list[Any]]:
    """The facts, the objects, and the dicts of options, which count only where the block reads them."""
    facts: list[Any] = [*kwargs]
    objects: list[Any] = []
    options = []
    for value in (*args, *kwargs.values()):
        if type(value) is dict:
            facts.append(dict)
            objects.append(value)
            options.append(value)
        else:
            describe(value, facts, objects)
    return (*facts, *same_objects(objects)), objects, options


def same_objects(objects: list[Any]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(id(value), index) for index, value in enumerate(objects)]


def describe_options(options: list[Any], reads: Reads, objects: list[Any]) -> tuple[Any, ...]:
    """The facts of the keys that were read. Their objects are added to those of the arguments."""
    facts: list[Any] = []
    known = len(objects)
    for index, key in reads:
        if key is EVERY_KEY:
            facts.append(tuple(options[index]))
        elif (value := options[index].get(key, _ABSENT)) is _ABSENT:
            facts.append(None)
        else:
            describe(value, facts, objects)
    return tuple(facts) if len(objects) == known else (*facts, *same_objects(objects))


def describe_result(result: Any, given: list[Tensor], arguments: Iterable[Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """The same for what a call out of the block returns. Strides are left out: torch itself minds those."""
    facts: list[Any] = []
    objects: list[Any] = []
    if type(result) is dict:  # some patches hand back all that they got, the options too
        tables = {id(value): index for index, value in enumerate(arguments) if type(value) is dict}
        result = {key: (..., tables[id(value)]) if id(value) in tables else value for key, value in result.items()}
    describe(result, facts, objects, callables=False)
    tensors = [value for value in objects if isinstance(value, Tensor)]
    starts = {index + 1 for index, fact in enumerate(facts) if type(fact) is torch.Size}
    kept = [fact for index, fact in enumerate(facts) if index not in starts or facts[index - 2] is torch.Size]
    return (*kept, *same_objects(given + tensors)[len(given) :]), tensors


class StandIn:
    """Takes the place of a patch, or of another callable that a block is given, while the block is recorded."""

    def __init__(self, real: Any, call: Callable[..., Any], spoil: Callable[[str], None]) -> None:
        self.__dict__.update(_real=real, _call=call, _spoil=spoil)

    __class__ = property(lambda self: type(self._real))  # type: ignore[assignment]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._real, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        self._spoil(f"they read {name} of a patch")
        return getattr(self._real, name)


class Watcher:
    """Makes the stand-ins for one call, and finds the real things again."""

    def __init__(self, call: Callable[..., Any], spoil: Callable[[str], None], listing: Callable[..., None]) -> None:
        """`listing` is told of each dict of options whose keys the block loops over."""
        self._call, self.spoil, self.listing = call, spoil, listing
        self.reads: dict[tuple[int, Any], None] = {}
        self.watching = True
        self._real: dict[int, tuple[Any, Any]] = {}
        self._copies: dict[int, Any] = {}  # of the lists and dicts that hold a patch, by the original
        self._unchanged: list[tuple[Any, Any]] = []  # each of those copies, and what it held

    def close(self) -> None:
        self.watching = False
        for held in (self._real, self._copies, self._unchanged):
            held.clear()

    def write_back(self) -> None:
        """Make the originals follow what the block has done to its copies, before other code sees or changes them."""
        for copy, before in self._unchanged:
            if _identities(copy) != _identities(before):
                self.spoil("they change their arguments")
                original = self.real(copy)
                if type(copy) is dict:
                    original.clear()
                    original.update({key: self.real(item) for key, item in copy.items()})
                else:
                    original[:] = map(self.real, copy)
        self._unchanged = [(copy, copy.copy()) for copy, _ in self._unchanged]
        self._copies.clear()

    def disguised(self, value: Any, depth: int = _DEEPEST) -> Any:
        """`value` itself, unless there is a callable in it."""
        cls = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if cls in (tuple, list, dict) and depth:
            old = list(value.values() if cls is dict else value)
            new = [self.disguised(item, depth - 1) for item in old]
            if all(first is second for first, second in zip(old, new, strict=True)):
                return value
            copy = dict(zip(value, new, strict=True)) if cls is dict else cls(new)
            if cls is not tuple:
                self._copies[id(value)] = copy
                self._unchanged.append((copy, copy.copy()))
        elif _is_patch(value) and cls is not StandIn:
            copy = StandIn(value, self._call, self.spoil)
        else:
            return value
        self._real[id(copy)] = copy, value
        return copy

    def real(self, value: Any) -> Any:
        """What a call out of the block must get in place of `value`."""
        if id(value) in self._real:
            return self._real[id(value)][1]
        if type(value) is WatchedOptions and value.own is None:
            return value.original
        if type(value) in (dict, WatchedOptions):  # one that the block has made, perhaps of options
            dict.update(value, {key: self.real(item) for key, item in dict.items(value)})
        return value


def _identities(items: Any) -> list[Any]:
    return [(key, id(item)) for key, item in (items.items() if type(items) is dict else enumerate(items))]


class WatchedOptions(dict[Any, Any]):
    """`transformer_options`, or a copy that the block has made of it."""

    def __init__(self, original: dict[Any, Any], index: int, watcher: Watcher) -> None:
        super().__init__(original)
        self.original, self.index, self.watcher = original, index, watcher
        self.own: set[Any] | None = None  # the keys that a copy has been given

    def _note(self, key: Any) -> None:
        if self.watcher.watching and key not in (self.own or ()):
            self.watcher.reads[self.index, key] = None

    def refresh(self) -> None:
        """Another node's code may have changed the original."""
        dict.clear(self)
        dict.update(self, self.original)

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self._note(key)
        value = super().__getitem__(key)
        return self.watcher.disguised(value) if self.watcher.watching else value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        self._note(EVERY_KEY)
        if self.watcher.watching and self.own is None:
            self.watcher.listing(self.original)
        return super().__iter__()

    def __len__(self) -> int:
        self._note(EVERY_KEY)
        return super().__len__()

    def keys(self) -> Any:
        self._note(EVERY_KEY)
        return super().keys()

    def items(self) -> Any:
        return {key: self[key] for key in self.keys()}.items()

    def values(self) -> Any:
        return [self[key] for key in self.keys()]

    def copy(self) -> Any:
        if not self.watcher.watching:
            return dict(dict.items(self))
        other = WatchedOptions(self.original, self.index, self.watcher)
        dict.clear(other)
        dict.update(other, dict.items(self))
        other.own = set(self.own or ())
        return other

    __copy__ = copy

    def __reduce_ex__(self, _: Any) -> Any:
        return dict, (list(dict.items(self)),)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.own is None:
            self.watcher.spoil("they change transformer_options")
            self.original[key] = self.watcher.real(value)
        elif self.watcher.watching:
            self.own.add(key)
        super().__setitem__(key, value)


def _changing(name: str) -> Callable[..., Any]:
    def change(self: WatchedOptions, *args: Any, **kwargs: Any) -> Any:
        if self.watcher.watching:
            self.watcher.spoil("they change transformer_options")
        if self.own is not None:
            return getattr(dict, name)(self, *args, **kwargs)
        result = getattr(self.original, name)(*args, **kwargs)
        self.refresh()
        return result

    return change


for _name in ("__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    setattr(WatchedOptions, _name, _changing(_name))
