"""Choosing a kernel from an operation's table: obstacles, the self-check, the search, the cache and the warnings."""

from __future__ import annotations

import traceback
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..kernels.runtime.device import is_capturing, is_out_of_memory
from ..kernels.runtime.log import log, warn_once
from ..kernels.runtime.memory import unrecorded
from ..kernels.runtime.obstacles import triton_obstacle, triton_remedy
from ..kernels.runtime.reasons import Kind, Reason
from ..kernels.runtime.table import Launch, Operation, Role
from . import search
from .search import Offer

_MOST_SELECTIONS = 8192  # token counts can take any value
_DETAILS = "For the details, run the W8A8 Doctor node or `w8a8 doctor`"
_CPU = torch.device("cpu")


class Selection(NamedTuple):
    name: str
    launch: Launch
    warnings: tuple[str, ...]  # they have been logged


class Failure(NamedTuple):
    kernel: str
    reason: Reason
    error: str  # the whole text of the exception, if there was one


class NoKernelError(Exception):
    """No row of the table runs this problem here. `reason` is the one that a user can do most about."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


failures: list[Failure] = []
"""Every kernel of ours that failed its self-check in this process."""
_selections: dict[tuple[Any, ...], Selection] = {}
_verdicts: dict[tuple[Any, ...], Reason | None] = {}


def select(operation: Operation, problem: Hashable, device: torch.device, backend: str = "tc") -> Selection:
    """The kernel for a problem, compiled and checked. Raises NoKernelError.

    Nothing can be checked or timed while a CUDA graph is being captured, so what is chosen then is not kept.
    """
    key = operation, problem, device, backend
    selection = _selections.get(key)
    if selection is None:
        selection = _select(operation, problem, device, backend)
        if len(_selections) >= _MOST_SELECTIONS:
            _selections.clear()
        if not is_capturing(device):
            _selections[key] = selection
    return selection


def _select(operation: Operation, problem: Hashable, device: torch.device, backend: str) -> Selection:
    reasons: list[Reason] = []
    warnings: list[str] = []

    def works(offer: Offer) -> bool:
        reason = _verdict(operation, offer, problem, device)
        if reason is not None and offer.kernel.role is not Role.PEER:
            reasons.append(reason)
            warnings.append(f"not using {offer.kernel.name}: {reason}. {_DETAILS}")
        return reason is None

    offers = _offers(operation, problem, device, backend, reasons)
    chosen = next(filter(works, offers), None)
    if chosen is not None and operation.search and chosen.kernel.role is not Role.FASTEST:
        chosen = next(filter(works, search.ranked(operation, list(chain([chosen], offers)), problem, device, works)))
    worst = max(reversed(reasons), key=lambda reason: reason.kind.value, default=None)
    if chosen is not None and chosen.kernel.role is Role.REFERENCE and device.type == "cuda":
        warnings.append(f"{operation.title} runs in plain torch, which is slower: {worst}")
    for warning in warnings:
        warn_once(warning)
    if chosen is None:
        assert worst is not None
        raise NoKernelError(worst)
    launch = operation.build(chosen.kernel, chosen.config, problem, device)
    return Selection(chosen.kernel.name, launch, tuple(dict.fromkeys(warnings)))


def _offers(
    operation: Operation, problem: Hashable, device: torch.device, backend: str, reasons: list[Reason]
) -> Iterator[Offer]:
    """Row by row, so that a card with a better kernel never imports Triton. Adds to `reasons` for the others."""
    for kernel in operation.kernels:
        if kernel.backend != backend:
            continue
        reason = kernel.obstacle(device)
        configs = () if reason else operation.configs(kernel, problem, device)
        if not configs and kernel.role is not Role.PEER:
            reasons.append(reason or Reason(Kind.UNFIT, f"no kernel for {operation.title} takes these widths or types"))
        yield from (Offer(kernel, config) for config in configs)


def _verdict(operation: Operation, offer: Offer, problem: Hashable, device: torch.device) -> Reason | None:
    """Why the offer cannot be trusted, or None. Each compiled variant is tried once."""
    if offer.kernel.role is Role.REFERENCE:
        return None
    small = operation.shrink(problem)
    key = offer.kernel, offer.config, small, device
    if key not in _verdicts:
        if is_capturing(device):
            warn_once(f"{offer.kernel.name} went into a CUDA graph unchecked. Run the model once before capturing it.")
            return None
        _verdicts[key] = _self_check(operation, offer, small, device)
    return _verdicts[key]


def _self_check(operation: Operation, offer: Offer, problem: Hashable, device: torch.device) -> Reason | None:
    kernel, details = offer.kernel, ""
    try:
        with unrecorded(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            operands = operation.example(problem, _CPU)

            def outcome(launch: Launch, place: torch.device) -> Tensor:
                copies = tree_map_only(Tensor, lambda tensor: tensor.to(place, copy=True), operands)
                return operation.values(launch(*copies)).cpu().float()

            launch = operation.build(kernel, offer.config, problem, device)
            outcome(launch, device)  # later launches may take a shorter route than the first
            result, expected = outcome(launch, device), outcome(partial(operation.reference, problem), _CPU)
        off = float((result - expected).norm() / expected.norm())
        if off <= kernel.tolerance:
            return None
        reason = Reason(Kind.WRONG, f"it failed the numerical self-check (off by {off:.1%})", "report this as a bug")
    except Exception as error:  # compilers and drivers raise anything
        if is_out_of_memory(error):
            raise  # so that it is not remembered against the kernel
        details = "".join(traceback.format_exception_only(error))
        lines = str(error).strip().splitlines() or [""]
        line = lines[-1] if "Compilation" in type(error).__name__ else lines[0]  # Triton quotes the source first
        remedy = (
            triton_remedy(device) if kernel.obstacle is triton_obstacle else "update the GPU driver, or report this"
        )
        reason = Reason(Kind.BROKEN, f"it could not be built or run ({type(error).__name__}: {line[:200]})", remedy)
    log.debug("W8A8: %s for %s: %s\n%s", kernel.name, problem, reason, details)
    if kernel.role is not Role.PEER:
        failures.append(Failure(kernel.name, reason, details))
    return reason
