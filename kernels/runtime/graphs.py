"""Capturing work as CUDA graphs, and the questions to the GPU that decide whether that is worth it."""

from __future__ import annotations

import gc
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from . import driver
from .device import NotWarm, own_capture
from .log import log
from .memory import unrecorded

WAITS = "it reads from the GPU, or copies to it, as it goes"
NOT_WARM = "it still does something new at each call"
_SHORT_MS = 300


class CaptureError(Exception):
    """Its text says why the work cannot be replayed."""


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _make_workspace(stream: torch.cuda.Stream) -> None:
    """cuBLAS keeps one for each stream. Made in a capture, it would exist only once that graph had been launched."""
    with unrecorded(), torch.cuda.stream(stream):
        x = torch.zeros(64, 64, dtype=torch.float16, device=stream.device)
        torch.nn.functional.linear(x @ x, x, x[0])
    stream.synchronize()


def attempt(work: Callable[[], None]) -> BaseException | None:
    """What `work` raises, with no hold on its frames: a capture must free the tensors that it has allocated."""
    own_capture.active = True
    try:
        work()
    except BaseException as error:
        log.debug("W8A8: a capture ended with %s: %s", type(error).__name__, str(error))
        error.__context__ = error.__cause__ = None
        if isinstance(error, NotWarm):
            return CaptureError(NOT_WARM)
        if isinstance(error, RuntimeError) and ("synchronizing" in str(error) or "graph capture" in str(error)):
            return CaptureError(WAITS)
        return error.with_traceback(None)
    finally:
        own_capture.active = False
    return None


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """torch then raises before the driver would, and the capture can still be ended in good order."""
    mode, collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the mode is called a prototype, and a capture that failed may be empty
        torch.cuda.set_sync_debug_mode("error")
        gc.disable()
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            if collecting:
                gc.enable()


class Graphs:
    """The graphs of one device that run one after another, and so share their memory.

    They all last until `release`, and a device may have only one such set at a time: when torch destroys a graph, it
    frees the stream's cuBLAS workspace, which the others still write to.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: list[Any] = []
        self._pool: Any = None
        self._calls: deque[tuple[Any, Any]] = deque(maxlen=2)

    def capture(self, work: Callable[[Callable[[], None]], None]) -> list[Callable[[], None]]:
        """What launches each part of `work`, which is given a function that ends one part. Nothing runs on the GPU.

        A part may leave memory to a later one, so all must be launched, in order.
        """
        stream, graphs, first, host_copies = _capture_stream(self.device), self._graphs, len(self._graphs), []
        if not graphs:
            _make_workspace(stream)

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="relaxed")

        def end() -> None:
            try:
                host_copies.append(driver.captured_host_copy(stream.cuda_stream))
            finally:
                graphs[-1].capture_end()
            self._pool = self._pool or graphs[-1].pool()

        def cut() -> None:
            end()
            begin()

        with unrecorded(), torch.cuda.stream(stream), _refusing_to_wait():
            begin()
            error = attempt(lambda: work(cut))
            gc.collect(0)
            end()
        if error is not None or any(host_copies):
            raise error or CaptureError(WAITS)
        return [graph.replay for graph in graphs[first:]]

    def release(self) -> None:
        """Give the memory back. No graph may be launched after this."""
        graphs, self._graphs, self._pool = self._graphs, [], None
        if not graphs:
            return
        self.wait()
        for graph in graphs:  # now: the traceback of a cancelled run could keep one alive into the next
            graph.reset()
        if torch.cuda.get_allocator_backend() == "native":
            torch.cuda.empty_cache()
        else:
            driver.trim_graph_memory(self.device.index)

    def free_bytes(self) -> int:
        """What nobody holds: no weight has to go for it."""
        return torch.cuda.mem_get_info(self.device)[0]

    def random_state(self) -> int:
        return int(torch.cuda.default_generators[self.device.index].get_offset())

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))
        return event

    def catches_up(self, seconds: float) -> bool:
        """Whether the GPU finishes all that has been launched within so long."""
        event, end = self._mark(), time.perf_counter() + seconds
        while not event.query():
            if time.perf_counter() > end:
                return False
        return True

    @contextmanager
    def paced(self) -> Iterator[None]:
        """For a call of the model. It may be launched while the one before runs, if that is short.

        Any further ahead, and the progress bar would be wrong and Cancel late.
        """
        if len(self._calls) == 2:
            start, end = self._calls[0]
            end.synchronize()
            if start.elapsed_time(end) > _SHORT_MS:
                self._calls[1][1].synchronize()
        elif self._calls:
            self._calls[0][1].synchronize()
        start = self._mark()
        yield
        self._calls.append((start, self._mark()))
