"""Timing rivals on the GPU in turns, so that they share its clocks and temperature."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from functools import cache

import torch

from comfyui_w8a8.kernels.runtime.table import Launch, Operation

Rivals = Mapping[str, Callable[[], object]]


def forced(operation: Operation, name: str, problem: Hashable, config: Hashable = None) -> Launch:
    """One row of a kernel table, whatever the selector would take."""
    device, kernel = torch.device("cuda", 0), next(kernel for kernel in operation.kernels if kernel.name == name)
    return operation.build(kernel, config or operation.configs(kernel, problem, device)[0], problem, device)


@cache
def _flusher() -> torch.Tensor:
    return torch.zeros(96 << 20, dtype=torch.int32, device="cuda")


def _samples(function: Callable[[], object], count: int) -> list[float]:
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    for start, end in pairs:
        # Reading far more than the L2 holds empties it with no lines to write back, and lets the host run ahead.
        _flusher().max()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in pairs]


def gpu_times(rivals: Rivals, milliseconds: float = 15, turns: int = 3) -> dict[str, float]:
    """Median microseconds on the GPU for one call of each, from a cold L2. Each turn lasts about `milliseconds`."""
    counts = {name: max(int(milliseconds * 1e3 / (min(_samples(f, 2)) + 150)), 2) for name, f in rivals.items()}
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(turns):
        for name, function in rivals.items():
            samples[name] += _samples(function, counts[name])
    return {name: statistics.median(values) for name, values in samples.items()}


def call_times(function: Callable[[], object], count: int = 100) -> tuple[float, float]:
    """Microseconds for one of many calls in a row: on the host alone, and until the GPU has finished too."""
    hosts, totals = [], []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            function()
        hosts.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        totals.append(time.perf_counter() - start)
    return statistics.median(hosts) / count * 1e6, statistics.median(totals) / count * 1e6
