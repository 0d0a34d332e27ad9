"""The folder of converted models: its names, checksums, locks and size limit.

Each way of converting a source has a slot, which is a folder with a lock file beside it. An entry in a slot is named
`<state>-<checksum>-<random>.safetensors` and never written again. So a reader needs no lock, and nothing has to replace
a file that is in use, which Windows forbids. Locks only keep servers from repeating or deleting each other's work.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from ...kernels.runtime.disk_cache import cache_directory
from ...kernels.runtime.log import log
from ..convert.report import format_bytes
from .writer import rename_finished

_DEFAULT_GB = "50"
_LEFT_FREE = 2e9  # bytes of the disk, for the user's pictures
_PATIENCE = 60.0  # seconds, with a server that holds a slot and writes nothing
_POLL = 0.2
_CHECKED_BYTES = 1 << 26  # by one thread at a time
_READ_BYTES = 1 << 20  # stays in the processor's cache
_ROW_WORDS = 512
_MOST_THREADS = 16
# The folder is the user's choice, so only files with these names are ever counted or deleted.
_SLOT = re.compile(r"[\w-]*-[0-9a-f]{16}")
_FILE = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}-[0-9a-f]{6}\.safetensors|w8a8-[0-9a-f]{12}\.partial")

Cancel = Callable[[], object]  # raises if the user has cancelled


class NotCachedError(Exception):
    """The message is the cause."""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def size_limit() -> float:
    """In bytes."""
    text = os.environ.get("W8A8_CACHE_GB", "").strip() or _DEFAULT_GB
    with suppress(ValueError):
        if 0 <= (gigabytes := float(text.lower().removesuffix("gb"))) < math.inf:
            return gigabytes * 1e9
    raise NotCachedError(f"W8A8_CACHE_GB must be a number of gigabytes, such as {_DEFAULT_GB}, not {text!r}")


class Slot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, source: Path, recipe: str) -> Slot:
        """`recipe` is a `digest`. The source's name is there for people."""
        name = re.sub(r"[^A-Za-z0-9-]", "_", source.stem)[:40]
        return cls(cache_directory() / "converted" / f"{name}-{recipe}")

    def files(self) -> list[Path]:
        return [path for path in _listing(self.folder) if _FILE.fullmatch(path.name)]

    def entries(self, state: str) -> list[Path]:
        return [path for path in self.files() if path.name.startswith(f"{state}-")]

    @property
    def nbytes(self) -> int:
        return sum(status.st_size for status in map(_status, self.files()) if status)

    @property
    def last_use(self) -> int:
        return status.st_mtime_ns if (status := _status(self.folder)) else 0

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def draft(self) -> Path:
        """Where to write what `publish` then makes an entry."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"w8a8-{uuid.uuid4().hex[:12]}.partial"

    def publish(self, draft: Path, state: str, cancel: Cancel) -> Path:
        entry = self.folder / f"{state}-{_checksum(draft, cancel)}-{uuid.uuid4().hex[:6]}.safetensors"
        rename_finished(draft, entry)
        return entry

    def clear(self, suffix: str = "") -> None:
        """For the holder of the lock. A file that Windows has open stays until a later time."""
        for path in self.files():
            if path.name.endswith(suffix):
                with suppress(OSError):
                    path.unlink()
        with suppress(OSError):
            self.folder.rmdir()

    def lock(self) -> FileLock:
        """The system releases it if its process is killed."""
        return FileLock(f"{self.folder}.lock", timeout=0)

    @contextmanager
    def held(self, cancel: Cancel) -> Iterator[None]:
        """Waits for another server for as long as that keeps writing."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock, size, since = self.lock(), None, 0.0
        while not _acquire(lock):
            if size is None:
                log.info("W8A8: waiting for another server, which is writing %s.", self.folder)
            if size != (size := self.nbytes):
                since = time.monotonic()
            elif time.monotonic() - since > _PATIENCE:
                raise NotCachedError("another server began to write it, and has stalled")
            cancel()
            time.sleep(_POLL)
        try:
            yield
        finally:
            lock.release()

    def neighbours(self) -> list[Slot]:
        """The other slots, least recently used first."""
        found = (path for path in _listing(self.folder.parent) if _SLOT.fullmatch(path.name) and path != self.folder)
        return sorted(map(Slot, found), key=lambda slot: slot.last_use)

    def total_bytes(self) -> int:
        return sum(slot.nbytes for slot in (self, *self.neighbours()))

    def trim_others(self, limit: float) -> None:
        """Delete what killed servers have left, then other slots until the whole folder is within `limit`."""
        others = self.neighbours()
        for slot in others:
            if any(path.suffix == ".partial" for path in slot.files()):
                slot._clear_if_idle(".partial")
        excess = self.total_bytes() - limit
        for slot in others:
            if excess > 0:
                before = slot.nbytes
                slot._clear_if_idle()
                excess -= before - slot.nbytes

    def _clear_if_idle(self, suffix: str = "") -> None:
        with suppress(OSError, NotCachedError):
            if _acquire(lock := self.lock()):
                self.clear(suffix)
                lock.release()

    def make_room(self, need: int, limit: float) -> None:
        """Deletes nothing if even an empty folder would leave too little."""
        if need > limit:
            raise NotCachedError(f"it takes {format_bytes(need)}, and W8A8_CACHE_GB allows {format_bytes(limit)}")
        free = shutil.disk_usage(self.folder.parent).free
        on_disk = self.total_bytes() + free - _LEFT_FREE
        if need <= on_disk:
            self.trim_others(min(limit, on_disk) - need)
            free = shutil.disk_usage(self.folder.parent).free
        if need > free - _LEFT_FREE:
            wanted = format_bytes(need + _LEFT_FREE)
            raise NotCachedError(f"that needs {wanted} free on the disk, which has {format_bytes(free)}")
        if need > limit - self.total_bytes():
            raise NotCachedError(f"files that are in use fill the {format_bytes(limit)} that W8A8_CACHE_GB allows")


def is_whole(entry: Path, cancel: Cancel) -> bool:
    """Reads all of it, which also brings it into the system's file cache for the first step."""
    try:
        return entry.name.split("-")[1] == _checksum(entry, cancel)
    except OSError:
        return False


def _checksum(path: Path, cancel: Cancel) -> str:
    size, sums = path.stat().st_size, []
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "w8a8-check")
    try:
        for crc in pool.map(partial(_crc, path), range(0, size, _CHECKED_BYTES)):
            cancel()
            sums.append(crc)
    finally:
        pool.shutdown(cancel_futures=True)
    return digest(size, sums)


def _crc(path: Path, start: int) -> int:
    """Of the sum of each row's 64-bit words, which is several times as fast as a CRC of the bytes."""
    crc, buffer = 0, np.empty(_READ_BYTES, np.uint8)
    rows = buffer.view(np.uint64).reshape(-1, _ROW_WORDS)
    with path.open("rb") as stream:
        stream.seek(start)
        for _ in range(_CHECKED_BYTES // _READ_BYTES):
            buffer[stream.readinto(buffer.data) :] = 0
            crc = zlib.crc32(rows.sum(1).data, crc)
    return crc


def _acquire(lock: FileLock) -> bool:
    try:
        lock.acquire()
    except Timeout:
        return False
    except NotImplementedError as error:
        raise NotCachedError("its file system has no locks") from error
    return True


# Other servers delete files at any time.


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
