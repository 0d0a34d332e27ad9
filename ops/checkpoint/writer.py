"""Write a safetensors file a tensor at a time, under its final name only once it is whole."""

from __future__ import annotations

import json
import os
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from .container import DTYPES, MAX_HEADER_BYTES, METADATA_KEY, CheckpointError
from .overlap import WriteBehind

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_ALIGNMENT = 8
_ENTRY_BYTES = 128  # A header entry without its name: type, up to six dimensions and two offsets.
_LOCK_WAITS = (0.1, 0.2, 0.4, 0.8, 1.5, 3.0, 6.0)  # seconds; virus scanners hold a new file open for a moment
_ON_WINDOWS = os.name == "nt"
# Names that Windows accepts, but not as a file's: a stream inside another file, or a device.
_WINDOWS_TRAP = re.compile(r"(?i).*:.*|(con|prn|aux|nul|com\d|lpt\d) *(\..*)?")


class WriteError(CheckpointError):
    """The fault is with the file that is written, not with what goes into it."""


def write_tensors(
    path: Path,
    tensors: Iterable[tuple[str, torch.Tensor]],
    possible_names: Iterable[str],
    metadata: Mapping[str, str],
    *,
    overwrite: bool = False,
    durable: bool = True,
) -> int:
    """Stream `tensors` to `path` and return the file's size.

    The header comes first in the file but is known last, so room is set aside for `possible_names`, which must
    include every name that `tensors` yields. After any exception `path` is as it was. Unless `durable`, a power
    cut soon afterwards may damage the file.
    """
    check_target(path, overwrite)
    room = len(_encode({METADATA_KEY: metadata})) + sum(len(_encode(name)) + _ENTRY_BYTES for name in possible_names)
    room += -room % _ALIGNMENT
    if room > MAX_HEADER_BYTES:
        raise WriteError(path, f"the header would need {room:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    partial = path.with_name(f"w8a8-{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("xb") as stream:
            stream.seek(8 + room)
            with closing(WriteBehind(stream, durable)) as data:
                entries = _write_data(data, tensors)
            header = _encode({METADATA_KEY: metadata, **entries} if metadata else entries)
            if len(header) > room:
                raise WriteError(path, "the header outgrew the room set aside for it")
            size = stream.tell()
            stream.seek(0)
            stream.write(room.to_bytes(8, "little") + header.ljust(room))
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        _check_free(path, overwrite)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            raise WriteError(path, f"was not written ({error.strerror or error})") from error
        raise
    rename_finished(partial, path)
    return size


def check_target(path: Path, overwrite: bool) -> None:
    """Raises CheckpointError unless `path` can be written. The file system is asked, with a name that is no shorter."""
    if "\0" in str(path):
        raise WriteError(path, "was not written (its name holds a null character)")
    if _ON_WINDOWS and _WINDOWS_TRAP.fullmatch(path.name):
        raise WriteError(path, "was not written (Windows gives this name another meaning)")
    try:
        _check_free(path, overwrite)
        trial = path.with_suffix("." + uuid.uuid4().hex[: max(len(path.suffix) - 1, 8)])
        trial.touch(exist_ok=False)
    except OSError as error:
        raise WriteError(path, f"was not written ({error.strerror or error})") from error
    with suppress(OSError):
        trial.unlink()


def rename_finished(finished: Path, path: Path) -> None:
    for wait in (*_LOCK_WAITS, None):
        try:
            finished.replace(path)
            return
        except OSError as error:
            if wait is None or not isinstance(error, PermissionError):
                cause = f"could not be given its name ({error.strerror}). The finished file is {finished}; rename it"
                raise WriteError(path, cause) from error
            time.sleep(wait)


def _check_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise WriteError(path, "is a folder; give the name of a file")
    if path.exists() and not overwrite:
        raise WriteError(path, "already exists and was left alone")


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _write_data(data: WriteBehind, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    end = 0

    def put(name: str, tensor: torch.Tensor) -> None:
        nonlocal end
        if tensor.numel():
            data.write(tensor)
        span = [end, end := end + tensor.nbytes]
        entries[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}

    # The format allows no padding and readers map tensors in place, so those of an odd size (scalars and configs)
    # wait until the end, widest type first. Every tensor then starts at a multiple of its element size.
    odd = []
    for name, given in tensors:
        tensor = (given.detach() if given.is_cuda else given.detach().cpu()).contiguous()
        if tensor.nbytes % _ALIGNMENT:
            odd.append((name, tensor.cpu()))
        else:
            put(name, tensor)
    for name, tensor in sorted(odd, key=lambda item: -item[1].element_size()):
        put(name, tensor)
    data.finish()
    return entries
