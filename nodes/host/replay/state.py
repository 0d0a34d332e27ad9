"""What a graph takes for granted of a module and its parts: their attributes, and where their weights are."""

from __future__ import annotations

from collections import deque
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..fused.origin import origin
from ..fused.taping.premises import functions_in, is_ours
from ..layer import Revision
from .reach import COMPILED, reach_of

OFFLOADED = "some of its weights are offloaded"
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_INHERITED = frozenset(vars(nn.Module()))
_SIMPLE = frozenset((bool, int, float, str, tuple, type(None)))
_BOXES = (list, dict, set, deque)
_EDITS = ("weight_function", "bias_function")


class State:
    """`fault` says why such a module cannot be replayed. `revision` is that of the whole model."""

    def __init__(self, module: nn.Module, device: torch.device, revision: Revision) -> None:
        self.fault: str | None = None
        self.modules = list(module.modules())
        self._revision, self._count = revision, revision.count
        self._boxes: list[Any] = []
        self._empty: list[Any] = []  # most are, and copies of them all would set off the garbage collector
        self._tensors: list[Tensor] = []
        functions: set[tuple[str, FunctionType]] = set()
        self._erase_scribbles()
        for part in self.modules:
            self._add(part, device, functions)
        self._copies = [box.copy() for box in self._boxes]
        self._classes = list(map(type, self.modules))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self.reach = reach_of(frozenset(self._classes), frozenset(functions))
        self.fault = self.fault or self.reach.fault

    def _add(self, part: nn.Module, device: torch.device, functions: set[tuple[str, FunctionType]]) -> None:
        state = vars(part)
        self._boxes.append(state)
        for table in map(state.__getitem__, _TABLES):
            (self._boxes if table else self._empty).append(table)
        for hook in (*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values()):
            self.fault = f"{origin(hook)} has a hook on {type(part).__name__}"
        if "_compiled_call_impl" in state or "_orig_mod" in state["_modules"] or compat.has_own_graph(part):
            self.fault = COMPILED
        if compat.is_prefetched(part):
            self.fault = "ComfyUI fetches its weights ahead of it"
        weights = [x for x in (*state["_parameters"].values(), *state["_buffers"].values()) if x is not None]
        if not compat.is_paged(part) and any(x.device != device for x in weights):
            self.fault = OFFLOADED
        self._tensors += (x for x in weights if type(x) in (Tensor, nn.Parameter))
        for name in state.keys() - _INHERITED:
            value = state[name]
            if type(value) in _SIMPLE:
                continue
            if name in _EDITS:
                self._empty.append(value)
                for edit in value:
                    self.fault = f"{origin(edit)} changes a weight at every call"
            elif callable(value) or isinstance(value, _BOXES) or hasattr(value, "__dict__"):
                if compat.RUNTIME_STATE.fullmatch(name) or isinstance(value, Tensor | type | nn.Module):
                    continue
                if callable(value):
                    functions.update((name, function) for function in functions_in(value))
                elif not is_ours(type(value).__module__):  # `revision` follows those
                    self._boxes.append(value if isinstance(value, _BOXES) else vars(value))

    def _erase_scribbles(self) -> None:
        if (state := vars(self.modules[0])).keys() >= compat.SCRIBBLES:
            for name in compat.SCRIBBLES:
                del state[name]

    @property
    def is_current(self) -> bool:
        """Whether ComfyUI has neither moved nor patched a weight."""
        return self._revision.count == self._count

    def holds(self) -> bool:
        self._erase_scribbles()
        try:
            same = self.is_current and not any(self._empty) and self._boxes == self._copies
        except (RuntimeError, ValueError):  # one array has replaced another
            return False
        return (
            same
            and list(map(type, self.modules)) == self._classes
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and self.reach.holds()
        )

    def restore(self) -> None:
        """Take back what a capture has stored, which was never computed."""
        for part in self.modules:
            compat.end_prefetch(part)
        for box in self._empty:
            box.clear()
        for box, copy in zip(self._boxes, self._copies, strict=True):
            box.clear()
            (box.extend if isinstance(box, list | deque) else box.update)(copy)
