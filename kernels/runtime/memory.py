"""Allocating a kernel's output. A layer does it three times, and `torch.empty` costs as much as a launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

CHUNK_ELEMENTS = 1 << 24  # bounds the float32 temporaries of every torch path, whatever the token count
# What torch.compile's generated code calls: the caching allocator, without argument parsing or the dispatcher.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)  # type: ignore[attr-defined]


def empty(shape: tuple[int] | tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised contiguous vector or matrix."""
    index = device.index
    if _allocate is None or index is None or index != torch._C._cuda_getDevice():
        return torch.empty(shape, dtype=dtype, device=device)
    return _allocate(shape, (shape[-1], 1) if len(shape) == 2 else (1,), dtype)  # type: ignore[no-any-return]


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(CHUNK_ELEMENTS // max(width, 1) // 32 * 32, 32)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


_pause_recording: Callable[[], AbstractContextManager[object]] = nullcontext


def on_unrecorded(pause: Callable[[], AbstractContextManager[object]]) -> None:
    """For a host that records a step's allocations in order to repeat them: `pause()` stops it for a while."""
    global _pause_recording
    _pause_recording = pause


def unrecorded() -> AbstractContextManager[object]:
    """The context for trials and lasting tensors: allocations that the next step will not make again."""
    return _pause_recording()
