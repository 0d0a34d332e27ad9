"""Tensors as ranges of bytes, so that a copy of them has the same strides, alignment and overlaps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 256  # the most that a library's choice of kernel depends on
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Arrangement(NamedTuple):
    sizes: tuple[int, ...]  # of the new ranges, in bytes
    views: tuple[tuple[int, torch.dtype, torch.Size, tuple[int, ...], int], ...]  # its range, and where it is in that

    def tensors(self, spans: Sequence[Tensor]) -> list[Tensor]:
        tensors = []
        for at, dtype, shape, stride, offset in self.views:
            span = spans[at]
            start = int(span.storage_offset()) // dtype.itemsize + offset
            tensors.append(
                torch.empty(0, dtype=dtype, device=span.device).set_(span.untyped_storage(), start, shape, stride)
            )
        return tensors


def _extent(tensor: Tensor) -> tuple[int, int]:
    first, size = int(tensor.storage_offset()), tensor.element_size()
    reach = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (first + (reach if tensor.numel() else 0)) * size


def spans_of(tensors: Sequence[Tensor], known: Sequence[Tensor] = ()) -> tuple[Arrangement, list[Tensor]]:
    """The ranges that hold `tensors`, one for each storage, apart from those that are `known`, which count first."""
    ranges: list[list[Any]] = [[span.untyped_storage(), *_extent(span)] for span in known]
    places = {span.untyped_storage().data_ptr(): at for at, span in enumerate(known)}
    homes = []
    for tensor in tensors:
        storage, (first, end) = tensor.untyped_storage(), _extent(tensor)
        at = places.get(storage.data_ptr())
        if at is None or (at < len(known) and not ranges[at][1] <= first <= end <= ranges[at][2]):
            at = places[storage.data_ptr()] = len(ranges)
            ranges.append([storage, first, end])
        ranges[at][1:] = min(ranges[at][1], first // _ALIGNMENT * _ALIGNMENT), max(ranges[at][2], end)
        homes.append(at)
    views = tuple(
        (at, x.dtype, x.shape, x.stride(), int(x.storage_offset()) - ranges[at][1] // x.element_size())
        for at, x in zip(homes, tensors, strict=True)
    )
    spans = [
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, first, (end - first,), (1,))
        for storage, first, end in ranges[len(known) :]
    ]
    return Arrangement(tuple(len(span) for span in spans), views), spans


def empty(sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, in which a NaN equals itself."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def clones(spans: Sequence[Tensor]) -> list[Tensor]:
    return [span.clone() for span in spans]
