"""The class that a fused block is given: at each call it runs its family's forward, or the stock one fused."""

from __future__ import annotations

import inspect
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ....kernels.runtime.device import is_capturing
from ....kernels.runtime.log import warn_once
from ....kernels.runtime.memory import unrecorded
from ..recording import recording
from . import journal
from .check import check, keys_in_source
from .fusion import Fusion, StepAside, require
from .general import GeneralForward
from .guard import Guard, stock_class


def subclass(stock: type[nn.Module], forward: Any) -> type[nn.Module]:
    """A class that passes for `stock`. Copies of a model keep their classes, so they stay fused."""
    forward.__signature__ = inspect.signature(stock.forward)
    return type(stock.__name__, (stock,), {"__module__": stock.__module__, "w8a8_stock": stock, "forward": forward})


class FusedForward:
    """How one kind of block is fused. `fault` says why it cannot be."""

    def __init__(self, fusion: Fusion, block: nn.Module) -> None:
        self.fusion = fusion
        self.guard = Guard(block)
        stock = list(inspect.signature(stock_class(block).forward).parameters.values())[1:]
        ours = list(inspect.signature(fusion.forward).parameters)[1:]
        self._positions = [parameter.name for parameter in stock]
        self._defaults = {parameter.name: parameter.default for parameter in stock}
        self._taken = ours
        self._tried: dict[tuple[torch.device, torch.dtype], str | None] = {}
        self._unread: dict[str, frozenset[Any]] = {}
        self._keys = keys_in_source(self.guard.functions if "transformer_options" in self._taken else [])
        self.fault = self.guard.foreign_code() or self._try(block, torch.device("cpu"), torch.float32)

    def _try(self, block: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
        def forward(replica: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return self.fusion.forward(replica, *self._bind(args, kwargs))

        verdict = check(self.fusion, block, forward, self._keys, device, dtype)
        for table, keys in verdict.unread.items():
            self._unread[table] = keys | self._unread.get(table, frozenset())
        self._tried[device, dtype] = verdict.fault
        return verdict.fault

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The fused forward's arguments. A host that passes any other one has grown a feature that we lack."""
        require(len(args) <= len(self._positions), "they get too many arguments")
        given = dict(zip(self._positions, args, strict=False), **kwargs)
        values = [given.pop(name) if name in given else self._defaults[name] for name in self._taken]
        for name, value in given.items():
            require(name in self._defaults and value is self._defaults[name], f"they are given {name}")
        for value in values:
            require(value is not inspect.Parameter.empty, "an argument is missing")
        return values

    def _require_no_patches(self, values: list[Any]) -> None:
        if not self._unread:
            return
        options = values[self._taken.index("transformer_options")]
        require(isinstance(options, dict), "they get no transformer_options")
        for table, keys in self._unread.items():
            present = options.get(table) if table else options
            if present and not keys.isdisjoint(present):
                raise StepAside(f"the workflow sets {', '.join(sorted(map(str, keys.intersection(present))))}")

    def run(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's result, or NotImplemented if the stock forward has to compute it."""
        try:
            values = self._bind(args, kwargs)
            x = values[0]
            require(type(x) is Tensor and x.numel(), "their input is empty or not a plain tensor")
            require(not (comfy.model_management.in_training or x.requires_grad), "the model is being trained")
            require(not (torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu")), "autocast is on")
            self._require_no_patches(values)  # before the guard, which takes longer
            if reason := self.guard.obstacle(block):
                raise StepAside(reason)
            if (x.device, x.dtype) not in self._tried and not is_capturing(x.device):
                with unrecorded():
                    fault = self._try(block, x.device, x.dtype)
                if fault:
                    warn_once(f"{self.fusion.title} get only the general fusion in {x.dtype} on {x.device}. {fault}")
                self._require_no_patches(values)  # the test may have found more
            require(self._tried.get((x.device, x.dtype)) is None, "they failed their test")
            result = self.fusion.forward(block, *values)
            journal.entry(block).by_family = True
            return result
        except StepAside as reason:
            journal.entry(block).aside = str(reason)
            return NotImplemented


def fused_class(block: nn.Module, family: FusedForward | None, general: bool) -> type[nn.Module]:
    """A class for blocks like this one. It tries the family's forward, then the general fusion."""
    stock = stock_class(block)
    otherwise = GeneralForward() if general else None

    # Dynamo runs a frame that it has given up on eagerly, and would then trace the launches below it.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if family is not None:
            result = family.run(self, args, kwargs)
            if result is not NotImplemented:
                return result
        return NotImplemented if otherwise is None else otherwise(self, args, kwargs)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the stock code itself, and a recording takes in the modules inside its block.
        # A subclass that someone has derived may override any of that code, and may be what has called this.
        if not torch.compiler.is_compiling() and recording.recorder is None and type(self) is cls:
            result = run(self, args, kwargs)
            if result is not NotImplemented:
                return result
        return stock.forward(self, *args, **kwargs)

    cls = subclass(stock, forward)
    if family is not None:
        family.guard.watch_subclass(cls, but="forward")  # whoever replaces that one is called first
    return cls
