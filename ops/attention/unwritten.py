"""Queries and keys whose norm and RoPE have been put off, so that the INT8 pre-pass may do them as it reads."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from ...kernels.attention.folded import FOLDED, MOST_STREAMS, Folded, Stream
from ...kernels.attention.passes import Needs
from ...kernels.runtime.device import is_capturing
from ...kernels.runtime.table import Launch
from ..select import NoKernelError, select

_MOST_KERNELS = 1024
_kernels: dict[tuple[Folded, torch.device], Launch | None] = {}


class Unwritten:
    """The launches that would fill a call's q and k. Each passes `can_fold`, and nothing else reads what it writes."""

    __slots__ = ("runs", "streams")

    def __init__(self) -> None:
        self.runs: list[Launch] = []
        self.streams: list[Stream] = []

    def add(self, run: Launch, stream: Stream) -> None:
        self.runs.append(run)
        self.streams.append(stream)

    def take(self) -> list[Stream]:
        streams, self.streams = self.streams, []
        return streams

    def write(self) -> None:
        for run, stream in zip(self.runs, self.take(), strict=False):
            run(*stream)

    def kernel(self, needs: Needs, q: Tensor, k: Tensor) -> Launch | None:
        """The folded pre-pass for the call's q and k, or None if they have to be written."""
        types = {(queries[1].dtype, table.dtype) for queries, _, table in self.streams}  # type: ignore[union-attr]
        if len(types) != 1 or len(self.streams) > MOST_STREAMS or not (self._tile(0, q) and self._tile(1, k)):
            return None
        key = Folded(needs, *types.pop()), q.device
        if key not in _kernels and not is_capturing(q.device):  # where it could not be checked
            if len(_kernels) >= _MOST_KERNELS:
                _kernels.clear()
            launch = None
            with suppress(NoKernelError):  # `select` has warned of it
                launch = select(FOLDED, *key).launch
            _kernels[key] = launch
        return _kernels.get(key)

    def _tile(self, which: int, whole: Tensor) -> bool:
        """Whether the streams' results, one after the other, are exactly `whole`."""
        (batch, heads, tokens, width), (item, head, token, channel) = whole.shape, whole.stride()
        start = 0
        for stream in self.streams:
            out = stream[which][3]  # type: ignore[index]
            count, (own_item, *strides) = out.shape[1], out.stride()
            alike = out.shape == (batch, count, heads, width) and strides == [token, head, channel]
            if not (alike and (batch == 1 or own_item == item)):
                return False
            if out.data_ptr() != whole.data_ptr() + start * token * whole.element_size():
                return False
            start += count
        return start == tokens
