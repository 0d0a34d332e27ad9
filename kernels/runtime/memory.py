"""Memory for kernels: outputs, bounded temporaries, aligned copies, and tensors that outlast a step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 1 << 24  # bounds the float32 temporaries of every torch path, whatever the token count
# What torch.compile's generated code calls: the caching allocator, without argument parsing or the dispatcher.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)  # type: ignore[attr-defined]


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Makes uninitialised contiguous tensors. A layer needs three, and `torch.empty` costs as much as a launch."""
    general = partial(torch.empty, shape, dtype=dtype, device=device)
    if _allocate is None or device.type != "cuda":
        return general
    direct = partial(_allocate, tuple(shape), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), dtype)
    if torch.cuda.device_count() == 1:
        return direct
    return lambda: direct() if device.index == torch._C._cuda_getDevice() else general()


def realigned(tensor: Any) -> Any:
    """A tensor whose rows start on 16 bytes, as CUDA kernels need; a copy only if they do not. None stays None."""
    if tensor is None:
        return None
    size = tensor.element_size()
    if tensor.data_ptr() & 15 or any(stride * size & 15 or not stride for stride in tensor.stride()[:-1]):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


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
