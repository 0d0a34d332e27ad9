"""Replay during one pass of a sampler: the whole network where that can be done, and else its blocks."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.conds
import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn
from torch.nn.modules import module as registry

from ....kernels.runtime.device import is_capturing
from ....kernels.runtime.graphs import Graphs
from ..attention_compile import is_compiled
from ..layer import revision_of
from . import reach
from .means import Means
from .unit import FINAL, TOO_SHORT, Unit

_KEY = "w8a8_replay"
_MOVABLE = (comfy.conds.CONDRegular, comfy.conds.CONDCrossAttn, comfy.conds.CONDNoiseShape)
_MOST_MOVED_BYTES = 64 << 20  # the weights may not be on the GPU yet, so its free memory says little


def _blocks(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """The outermost items of lists that have several layers. A U-Net's stages are lists too, and are never called."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if listed and not is_list:
        if sum(bool(part._parameters) for part in module.modules()) > 2:
            yield module
    elif not hasattr(type(module), "w8a8_stock"):  # a fused module runs its parts in its own way
        for child in module.children():
            yield from _blocks(child, is_list and (listed or isinstance(module, nn.ModuleList)))


@contextmanager
def _diverting(modules: list[nn.Module], handle: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """torch calls a module's `_compiled_call_impl` if it has one. Inside `handle`, the module is as it always is."""

    def divert(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        diversion = vars(module).pop("_compiled_call_impl")
        try:
            return handle(module, args, kwargs)
        finally:
            vars(module)["_compiled_call_impl"] = diversion

    modules = [module for module in modules if "_compiled_call_impl" not in vars(module)]
    for module in modules:
        vars(module)["_compiled_call_impl"] = partial(divert, module)
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop("_compiled_call_impl", None)


def _is_movable(cond: Any) -> bool:
    return type(cond) in _MOVABLE and type(cond.cond) is Tensor and cond.cond.is_cpu


def _obstacle() -> str | None:
    if torch.is_grad_enabled() or comfy.model_management.in_training:
        return "gradients are needed"
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        return "every module has a hook"
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        return "a node watches every operation"
    return "autocast is on" if torch._C._is_any_autocast_enabled() else None


class Replayer:
    def __init__(self, model: Any, graphs: Graphs, steps: int) -> None:
        self.model, self.means = model, Means(graphs, revision_of(model), steps)
        self._units: dict[nn.Module, Unit] = {}
        self._blocks: list[nn.Module] | None = None
        self._calls = 0
        self._wrapped = False  # whether the network has called our wrapper
        self._reason: str | None = None
        self._inside = False
        self._thread: int | None = threading.get_ident()  # whose calls may be replayed

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For another sampler that uses the model meanwhile."""
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def release(self) -> None:
        for unit in self._units.values():
            unit.release()
        self.means.release()
        reach.forget()

    def move_conditioning(self, conds: dict[str, Any]) -> None:
        """ComfyUI would upload it at every step, and so wait for the GPU, which then waits for Python."""
        tables = [
            entry["model_conds"] for entries in conds.values() for entry in entries or () if "model_conds" in entry
        ]
        found = [(table, key, cond) for table in tables for key, cond in table.items()]
        # ComfyUI batches only prompts that are on the same device, so a key moves in all of them or in none.
        staying = {key for _, key, cond in found if not _is_movable(cond)}
        found = [(table, key, cond) for table, key, cond in found if key not in staying]
        sizes = [cond.cond.nbytes for *_, cond in found]
        if sum(sizes) <= _MOST_MOVED_BYTES and self.means.has_room(sizes):
            for table, key, cond in found:
                table[key] = type(cond)(cond.cond.to(self.means.device))

    def apply_model(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's `apply_model`, with our wrapper as the last one around the network."""
        if self._inside or threading.get_ident() != self._thread:
            return executor(x, *args, **kwargs)
        self._calls += 1
        options = args[4] if len(args) > 4 else None
        if not isinstance(options, dict) or x.device != self.means.device or is_capturing(x.device):
            self._reason = "a node calls it in a way of its own"
            return executor(x, *args, **kwargs)
        with self.means.graphs.paced():
            if is_compiled(self.model, options):
                self._reason = "the model is compiled"
                return executor(x, *args, **kwargs)
            estimate = int(self.model.memory_required(list(x.shape)))
            if estimate > self.means.working_bytes:
                self.means.working_bytes = estimate
                if self.means.nbytes and not self.means.has_room([]):  # it may need what smaller calls' graphs hold
                    self.release()
            wrappers = dict(options.get("wrappers", {}))
            wrappers[WrappersMP.DIFFUSION_MODEL] = {
                **wrappers.get(WrappersMP.DIFFUSION_MODEL, {}),
                _KEY: [self._wrapper],
            }
            call = partial(executor, x, *args[:4], options | {"wrappers": wrappers}, *args[5:], **kwargs)
            is_unwrapped = self._calls > 1 and not self._wrapped  # some networks call no wrapper
            with _diverting([self.model.diffusion_model] * is_unwrapped, self._whole):
                return call()

    def _wrapper(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        is_last = executor.idx == len(executor.wrappers) - 1
        if self._inside or not is_last or executor.class_obj is not self.model.diffusion_model:
            return executor(*args, **kwargs)
        self._wrapped = True
        return self._whole(executor.class_obj, args, kwargs, executor)

    def _whole(self, network: nn.Module, args: Any, kwargs: Any, function: Any = None) -> Any:
        call = partial(function or network, *args, **kwargs)
        options = (value for value in (*args, *kwargs.values()) if type(value) is dict)
        if any(table.get("patches_replace", {}).get("dit") for table in options):
            self._reason = "a node calls its blocks itself"
            return self._by_blocks(call)

        def otherwise(reason: str) -> Any:
            self._inside = False
            return call() if reason in FINAL else self._by_blocks(call)

        return self._through_unit(network, call.func, args, kwargs, otherwise)

    def _by_blocks(self, call: Callable[[], Any]) -> Any:
        if self._blocks is None:
            self._blocks = list(dict.fromkeys(_blocks(self.model.diffusion_model)))
        with _diverting(self._blocks, self._block):
            return call()

    def _block(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._inside:
            return block(*args, **kwargs)
        return self._through_unit(block, block, args, kwargs, lambda _: block(*args, **kwargs))

    def _through_unit(self, module: nn.Module, function: Any, args: Any, kwargs: Any, otherwise: Any) -> Any:
        if reason := _obstacle():
            self._reason = reason
            return function(*args, **kwargs)
        if module not in self._units:
            if self.means.steps_left < 1:
                self._reason = self._reason or TOO_SHORT
                return function(*args, **kwargs)
            self._units[module] = Unit(module, self.means)
        self._inside = True
        try:
            return self._units[module](function, args, kwargs, otherwise)
        finally:
            self._inside = False

    def lines(self) -> list[str]:
        blocks = [self._units[block] for block in self._blocks or () if block in self._units]
        network = self._units.get(self.model.diffusion_model)
        reason = (network and network.reason) or self._reason
        lines = []
        if network is not None and network.replays:
            rest = f" Others were not, because {reason}." if reason else ""
            lines.append(
                f"{network.replays} of {self._calls} calls of the model were replayed{_between([network])}.{rest}"
            )
        elif reason or not blocks:
            lines.append(f"The model was not replayed{' whole' * bool(blocks)}, because {reason or TOO_SHORT}.")
        if blocks:
            replayed = [unit for unit in blocks if unit.replays]
            lines.append(f"{len(replayed)} of {len(blocks)} blocks were replayed{_between(replayed)}.")
            left = Counter(
                (type(unit.module).__name__, unit.reason or TOO_SHORT) for unit in blocks if not unit.replays
            )
            lines += (f"{count} {name}: not replayed, because {why}." for (name, why), count in left.items())
        return lines


def _between(units: list[Unit]) -> str:
    visitors = sorted({name for unit in units for name in unit.visitors})
    return f", with {', '.join(visitors)} at work between the graphs" if visitors else ""
