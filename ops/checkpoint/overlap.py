"""Reading files, and writing files or RAM, beside the quantizer, through a few reused buffers.

The threads only move bytes into or out of a buffer. Every copy to or from a device is a blocking one on the caller's
thread, so a buffer is free once its copy returns, and no stream or event is involved.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .container import Span, as_bytes, raw_bytes

_READ_BUFFERS, _WRITE_BUFFERS, _DOWNLOAD_BUFFERS = 16, 4, 8
_BUFFER_BYTES = 1 << 24
_THREADS = 8  # one cannot copy as fast as a GPU quantizes
_SYNC_EVERY = 16  # buffers


class _Piece(NamedTuple):
    span: Span
    buffer: Tensor
    filled: Future[None]


class ReadAhead:
    """Reads `spans`, none of them empty, in their order and before they are asked for. Close it when done."""

    def __init__(self, spans: Sequence[Span], device: torch.device, pinned: bool) -> None:
        largest, on_gpu = max(span.nbytes for span in spans), device.type == "cuda"
        self._size = size = min(-(-largest // _READ_BUFFERS), _BUFFER_BYTES)
        self._unread = ((span, start) for span in spans for start in range(0, span.nbytes, size))
        self._pieces: deque[_Piece] = deque()
        self._result = torch.empty(largest, dtype=torch.uint8, device=device if on_gpu else "cpu")
        self._pool = ThreadPoolExecutor(_THREADS, "w8a8-read")
        for buffer in _staging(_READ_BUFFERS * size, pinned and on_gpu).split(size):
            self._refill(buffer)

    def _refill(self, buffer: Tensor) -> None:
        if (piece := next(self._unread, None)) is not None:
            span, start = piece
            filled = self._pool.submit(span.fill, raw_bytes(buffer)[: span.nbytes - start], start)
            self._pieces.append(_Piece(span, buffer, filled))

    def read(self, span: Span) -> Tensor:
        """What `span()` gives, on the device if that is a GPU. The next call overwrites it."""
        if not self._pieces or self._pieces[0].span != span:
            return span()
        result = self._result[: span.nbytes]
        for part in result.split(self._size):
            piece = self._pieces.popleft()
            piece.filled.result()
            part.copy_(piece.buffer[: len(part)])
            self._refill(piece.buffer)
        return result.view(span.dtype).view(span.shape)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _staging(size: int, pinned: bool) -> Tensor:
    with suppress(RuntimeError):  # the system has no more to pin
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class Downloads:
    """Fills new tensors in RAM. The first write to each page is slow, so threads make it. Close it before their use."""

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._pinned = pinned and device.type == "cuda"
        self._pool = ThreadPoolExecutor(_THREADS, "w8a8-download")
        self._copies: deque[tuple[Tensor, Future[None]]] = deque()

    def copy(self, target: Tensor, source: Tensor) -> None:
        """The target is contiguous. The source is like it, on any device, and is not needed after the call."""
        parts = (as_bytes(tensor).split(_BUFFER_BYTES) for tensor in (target, source.contiguous()))
        for to, part in zip(*parts, strict=True):
            buffer = self._free_buffer()
            staged = buffer[: len(part)].copy_(part)
            self._copies.append((buffer, self._pool.submit(np.copyto, to.numpy(), staged.numpy())))

    def _free_buffer(self) -> Tensor:
        if not self._copies or (len(self._copies) < _DOWNLOAD_BUFFERS and not self._copies[0][1].done()):
            return _staging(_BUFFER_BYTES, self._pinned)
        buffer, copied = self._copies.popleft()
        copied.result()
        return buffer

    def close(self) -> None:
        self._pool.shutdown()
        while self._copies:
            self._copies.popleft()[1].result()


class WriteBehind:
    """Appends the bytes of tensors to `stream`. A failed write raises from a later call, at the latest from `finish`.

    If `durable`, the disk is kept busy from the start, which leaves the caller's own `fsync` little to wait for.
    """

    def __init__(self, stream: BinaryIO, durable: bool) -> None:
        self._stream, self._durable = stream, durable
        self._writer, self._syncer = ThreadPoolExecutor(1, "w8a8-write"), ThreadPoolExecutor(1, "w8a8-sync")
        self._buffer, self._used = _staging(_BUFFER_BYTES, False), 0
        self._writes: deque[tuple[Tensor, Future[int]]] = deque()
        self._syncs: list[Future[None]] = []
        self._unsynced = 0

    def write(self, tensor: Tensor) -> None:
        """The tensor is contiguous, on any device, and is not needed after the call."""
        rest = as_bytes(tensor)
        while count := min(len(rest), len(self._buffer) - self._used):
            self._buffer[self._used : self._used + count].copy_(rest[:count])
            rest, self._used = rest[count:], self._used + count
            if self._used == len(self._buffer):
                self._send()
                self._buffer = self._free_buffer()

    def _send(self) -> None:
        data, self._used = raw_bytes(self._buffer)[: self._used], 0
        self._writes.append((self._buffer, self._writer.submit(self._stream.write, data)))
        self._unsynced += 1
        if self._durable and self._unsynced >= _SYNC_EVERY and all(sync.done() for sync in self._syncs):
            self._syncs.append(self._syncer.submit(os.fsync, self._stream.fileno()))
            self._unsynced = 0

    def _free_buffer(self) -> Tensor:
        if len(self._writes) < _WRITE_BUFFERS and not self._writes[0][1].done():
            return _staging(_BUFFER_BYTES, False)
        buffer, written = self._writes.popleft()
        written.result()
        return buffer

    def finish(self) -> None:
        self._send()
        for _, written in self._writes:
            written.result()
        for sync in self._syncs:
            sync.result()  # Linux reports a fault of the disk to one `fsync` only

    def close(self) -> None:
        for pool in (self._writer, self._syncer):
            pool.shutdown(cancel_futures=True)
