"""A call's arguments and what it does to them, split into tensors and a form: all else that Python can see."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Container
from enum import Enum
from functools import partial
from operator import is_
from types import EllipsisType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor

from ..attention_state import SLOT

Form = tuple[Any, ...]
_PLAIN = frozenset(
    (NoneType, bool, int, float, str, EllipsisType, range, uuid.UUID, torch.dtype, torch.device, torch.Size)
)
_PATCH_TABLES = frozenset(("patches", "patches_replace", "wrappers", SLOT))
_MOST_HOST_VALUES = 1024


class Same:
    """An object in a form, which equals only itself. A tensor on the host must also keep its values."""

    def __init__(self, value: Any, contents: Any = None) -> None:
        self.value, self._key = value, id(value) if contents is None else contents

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Detour(partial[Any]):
    """Stands for a patch, whose calls go to the `visit` of its `Guests` while there is one."""

    guests: Guests
    slot: int

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        visit, self.guests.visit = self.guests.visit, None
        if visit is None:
            return super().__call__(*args, **kwargs)
        try:
            return visit(self.slot, args, kwargs)
        finally:
            self.guests.visit = visit


class Guests:
    """What other nodes have put in `transformer_options`: patches, and entries that the model's code does not name.

    A form says only where they stand. They may be other objects at each call.
    """

    def __init__(self, named: Container[str]) -> None:
        self.named = named
        self.patches: list[Any] = []
        self.entries: dict[str, Any] = {}
        self.slots: dict[int, int] = {}
        self.visit: Callable[[int, tuple[Any, ...], dict[str, Any]], Any] | None = None
        self._detours: dict[int, Detour] = {}

    def add(self, patch: Any) -> int:
        self.slots[id(patch)] = len(self.patches)
        self.patches.append(patch)
        return len(self.patches) - 1

    def detour(self, slot: int) -> Detour:
        if slot not in self._detours:
            detour = self._detours[slot] = Detour(self.patches[slot])
            detour.guests, detour.slot, self.slots[id(detour)] = self, slot, slot
        return self._detours[slot]

    def close(self) -> None:
        self.visit = None
        self._detours.clear()


def _items(box: Any) -> list[Any]:
    return [*dict.keys(box), *dict.values(box)] if isinstance(box, dict) else list(box)


class Values:
    """One side of a call. The model's side has a `Detour` for each patch, and any other side the patch itself.

    The caller `read`s its arguments, and the callee's are `build`s of that form. After the call, `apply` does to
    the caller's what `effect` has found done to the callee's.
    """

    def __init__(self, guests: Guests, device: torch.device, detoured: bool = False) -> None:
        self.guests, self.device, self.detoured = guests, device, detoured
        self.tensors: list[Tensor] = []
        self.unreadable: Any = None  # an object whose state no form shows
        self._boxes: list[tuple[Any, list[Any]]] = []  # each dict and list, and what it held
        self._seen: dict[int, Form] = {}
        self._admitting = False

    def read_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
        """The first reading of a call of the model, which finds the guests."""
        self._admitting = True
        form = self.read((args, kwargs))
        self._admitting = False
        return form

    def read(self, value: Any, among_patches: bool = False) -> Form:
        cls = type(value)
        if cls in _PLAIN:
            return "plain", value, cls
        if known := self._seen.get(id(value)):
            return known
        if cls is Tensor and value.device == self.device and not value.requires_grad:
            return self._add_tensor(value)
        if cls is list or cls is dict or (isinstance(value, dict) and not self._admitting):
            self._add_box(value, value)
            return "new", self._contents(value, among_patches), None
        if cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_fields")):
            return "tuple", tuple([self.read(item, among_patches) for item in value]), cls
        if (slot := self.guests.slots.get(id(value))) is not None:
            return "patch", slot
        if cls is Tensor and value.is_cpu and value.numel() <= _MOST_HOST_VALUES:
            return "same", Same(value, (value.dtype, value.shape, *value.flatten().tolist()))
        if isinstance(value, type | Enum) or getattr(cls, "w8a8_replayable", False):
            return "same", Same(value)
        if callable(value):
            if among_patches and not hasattr(value, "container_function"):  # which ComfyUI would call in its place
                return "patch", self.guests.add(value)
            if not self._admitting and cls is FunctionType and not value.__closure__:  # such as ComfyUI's attention
                return "same", Same(value)
        elif cls.__module__.startswith("comfy.ldm.") and hasattr(value, "__dict__"):  # such as a block's modulation
            self._add_box(value, vars(value))
            return "new", self._contents(vars(value), False), cls
        self.unreadable = value
        return "same", Same(value)

    def _add_tensor(self, tensor: Tensor) -> Form:
        form = self._seen[id(tensor)] = "tensor", len(self.tensors)
        self.tensors.append(tensor)
        return form

    def add_tensors(self, tensors: list[Tensor]) -> Values:
        for tensor in tensors:
            self._add_tensor(tensor)
        return self

    def _add_box(self, owner: Any, box: Any) -> None:
        self._seen[id(owner)] = "box", len(self._boxes)
        self._boxes.append(((owner, box), _items(box)))

    def _contents(self, box: Any, among_patches: bool) -> Form:
        if not isinstance(box, dict):
            return None, tuple([self.read(item, among_patches) for item in box])
        guests, forms = self.guests, []
        is_options = self._admitting and "wrappers" in box
        for key, item in dict.items(box):
            if is_options and key not in guests.named:
                guests.entries.setdefault(key, item)
            if guests.entries.get(key, self) is item:
                forms.append(("entry", key))
            else:
                forms.append(self.read(item, among_patches or (is_options and key in _PATCH_TABLES)))
        return tuple(dict.keys(box)), tuple(forms)

    def build(self, form: Form) -> Any:
        """Its tensors must have been added."""
        kind, what = form[0], form[1]
        if kind == "plain":
            return what
        if kind == "tensor":
            return self.tensors[what]
        if kind == "entry":
            return self.guests.entries[what]
        if kind == "patch":
            return self.guests.detour(what) if self.detoured else self.guests.patches[what]
        if kind == "tuple":
            items = [self.build(item) for item in what]
            return tuple(items) if form[2] is tuple else form[2](*items)
        if kind == "box":
            return self._boxes[what][0][0]
        if kind == "same":
            return what.value
        owner = object.__new__(form[2]) if form[2] else [] if what[0] is None else {}
        self._add_box(owner, vars(owner) if form[2] else owner)
        self._fill(len(self._boxes) - 1, what)
        return owner

    def _fill(self, index: int, contents: Form) -> None:
        (_, box), held = self._boxes[index]
        keys, items = contents[0], [self.build(item) for item in contents[1]]
        if keys is None:
            box[:] = items
        else:
            dict.clear(box)
            dict.update(box, zip(keys, items, strict=True))
        held[:] = _items(box)

    def effect(self, result: Any) -> tuple[Form, list[Tensor]]:
        """The form of the result and of each dict or list that has changed, and the tensors that are new in them."""
        known, edits = len(self.tensors), []
        for index, ((_, box), held) in enumerate(self._boxes.copy()):
            now = _items(box)
            if len(now) != len(held) or not all(map(is_, now, held)):
                edits.append((index, self._contents(box, False)))
        return (tuple(edits), self.read(result)), self.tensors[known:]

    def apply(self, effect: Form, made: list[Tensor]) -> Any:
        self.add_tensors(made)
        for index, contents in effect[0]:
            self._fill(index, contents)
        return self.build(effect[1])
