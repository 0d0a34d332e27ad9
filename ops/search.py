"""Timing the kernels that offer to run a problem, on the user's own card, and remembering their order."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ..kernels.runtime.device import card, is_capturing, is_nearly_full, is_out_of_memory
from ..kernels.runtime.disk_cache import read_entry, write_entry
from ..kernels.runtime.log import log
from ..kernels.runtime.memory import unrecorded
from ..kernels.runtime.table import Kernel, Operation, Role

SEARCH_SECONDS = 10.0  # no further candidate is compiled after this
_MARGIN = 1.03  # what a later offer must gain on an earlier one, so that noise decides nothing
_TURN_MS = 2.0
_orders: dict[str, list[str]] = {}

Found = tuple[list[str], bool]
"""Labels, the fastest first, and whether the search got to its end."""


class Offer(NamedTuple):
    kernel: Kernel
    config: Hashable

    @property
    def label(self) -> str:
        return f"{self.kernel.name} {self.config}"


def may_time() -> bool:
    return os.environ.get("W8A8_AUTOTUNE") != "0"


def ranked(
    operation: Operation, offers: list[Offer], problem: Hashable, device: torch.device, works: Callable[[Offer], bool]
) -> list[Offer]:
    """The offers, the fastest first. Where nothing may be timed they keep the table's order."""
    if len(offers) < 2 or not may_time():
        return offers
    assert operation.search is not None
    shared, timed = operation.search(problem)
    facts = operation.title, shared, [offer.label for offer in offers]
    order = remembered(facts, device, partial(_search, operation, offers, timed, device, works))
    return sorted(offers, key=lambda offer: order.index(offer.label) if offer.label in order else len(order))


def remembered(facts: tuple[object, ...], device: torch.device, search: Callable[[], Found]) -> list[str]:
    """The order that a search for these facts once found on this card. Empty if there is none and none can be made."""
    name = f"search-{hashlib.sha256(repr((card(device), torch.__version__, *facts)).encode()).hexdigest()[:24]}"
    if name not in _orders:
        if stored := read_entry(name):
            _orders[name] = json.loads(stored)
        elif is_capturing(device):
            return []
        else:
            _orders[name], whole = search()
            if whole:  # else the order holds until the next start, which finds the compiled kernels and goes on
                write_entry(name, json.dumps(_orders[name]).encode())
    return _orders[name]


def _search(
    operation: Operation, offers: list[Offer], problem: Hashable, device: torch.device, works: Callable[[Offer], bool]
) -> Found:
    deadline, whole = time.monotonic() + SEARCH_SECONDS, True
    tried: list[Offer] = []
    try:
        for offer in offers:
            if tried and time.monotonic() > deadline:
                whole = False
                break
            if works(offer):
                tried.append(offer)
        with unrecorded(), torch.no_grad():
            operands = operation.example(problem, device)
            if is_nearly_full(device):
                return [], False
            calls = {}
            for offer in tried:
                call = partial(operation.build(offer.kernel, offer.config, problem, device), *operands)
                if offer.kernel.role is not Role.PEER or _peer_runs(offer, call):
                    calls[offer.label] = call
            times = call_times(list(calls.values()), device)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return [], False
    return by_time(dict(zip(calls, times, strict=True))), whole


def by_time(times: dict[str, float]) -> list[str]:
    """The fastest first. The others must beat the first of `times` by a margin."""
    handicapped = {label: taken * (_MARGIN if index else 1) for index, (label, taken) in enumerate(times.items())}
    return sorted(handicapped, key=handicapped.__getitem__)


def _peer_runs(offer: Offer, call: Callable[[], object]) -> bool:
    """Another package may choose its code by size, so the small self-check does not speak for the real one."""
    try:
        call()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("W8A8: %s is left out of a search: %s", offer.kernel.name, error)
        return False
    return True


def call_times(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Milliseconds for each call by the wall clock, so that launching counts: the best of three turns."""

    def timed(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) * 1e3 / count

    counts = [min(int(_TURN_MS / min(timed(call, 1), timed(call, 1))) + 1, 32) for call in calls]
    turns = [[timed(call, count) for call, count in zip(calls, counts, strict=True)] for _ in range(3)]
    return [min(times) for times in zip(*turns, strict=True)]
