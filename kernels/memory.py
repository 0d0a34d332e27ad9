"""Allocating a kernel's output. A layer does it three times, and `torch.empty` costs as much as a launch."""

from __future__ import annotations

import torch
from torch import Tensor

# What torch.compile's generated code calls: the caching allocator, without argument parsing or the dispatcher.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)  # type: ignore[attr-defined]


def empty(shape: tuple[int] | tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised contiguous vector or matrix."""
    index = device.index
    if _allocate is None or index is None or index != torch._C._cuda_getDevice():
        return torch.empty(shape, dtype=dtype, device=device)
    return _allocate(shape, (shape[-1], 1) if len(shape) == 2 else (1,), dtype)  # type: ignore[no-any-return]
