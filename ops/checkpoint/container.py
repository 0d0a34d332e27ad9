"""Read tensors one at a time from a safetensors file or a torch pickle.

Safetensors data is read with plain file reads, not through a mapping: a mapping keeps every page that was touched in
the process, and on Windows a private mapping is charged in full against the page file.
"""

from __future__ import annotations

import json
import math
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ..text import examples, printable_lines

MAX_HEADER_BYTES = 100_000_000  # The format's own limit. A 20-billion-parameter model needs about 300 kB.
METADATA_KEY = "__metadata__"
SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
_PROBED_BYTES = 65_536  # several rows of any real weight, so that one dead row does not count

_TORCH_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "BOOL": "bool", "C64": "complex64",
}  # fmt: skip
DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)
}
# The FP8 types of AMD's data-centre cards, and the usual ones with the same bits of precision.
FNUZ = {torch.float8_e4m3fnuz: torch.float8_e4m3fn, torch.float8_e5m2fnuz: torch.float8_e5m2}


class CheckpointError(ValueError):
    """A file cannot be read or written. The message names the file, the layer if there is one, and the cause."""

    def __init__(self, path: Path | str, cause: str, layer: str | None = None, details: Iterable[str] = ()) -> None:
        super().__init__(
            printable_lines([f"{path}: layer {layer}: {cause}" if layer else f"{path}: {cause}", *details])
        )


class Packing(NamedTuple):
    """How a tensor that is decoded as it is read lies in the file."""

    name: str
    nbytes: int


@dataclass(frozen=True)
class Entry:
    """A tensor whose type and shape are known and whose data is fetched by `read()`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    at_hand: torch.Tensor | None = None  # the same data, where it is already in memory or mapped
    ends_in_zeros: Callable[[], bool] = lambda: False  # looks at the end of a matrix in a file
    packing: Packing | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Entry:
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor, tensor)

    def keep(self) -> torch.Tensor:
        """The data for a caller that holds on to it, and so gains from a mapping."""
        return self.read() if self.at_hand is None else self.at_hand

    def to(self, dtype: torch.dtype) -> Entry:
        return replace(self, dtype=dtype, read=lambda: self.read().float().to(dtype), at_hand=None)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def file_bytes(self) -> int:
        return self.packing.nbytes if self.packing else self.nbytes


@dataclass
class TensorFile:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]
    stamps: dict[Path, tuple[int, int]]  # the size and time of change of each file that it is read from
    mappable: bool = True  # ComfyUI can map those files
    stock_opens: bool = True  # ComfyUI's loaders find the same tensors in it
    warnings: list[str] = field(default_factory=list)

    def mapped_by(self, load: Callable[[Path], Mapping[str, torch.Tensor]]) -> TensorFile:
        """The same file, with someone else's memory mapping of it."""
        tensors: dict[str, torch.Tensor] = {}
        for path, stamp in self.stamps.items():
            tensors |= load(path)
            _check_unchanged(path, stamp, path.stat())
        return replace(self, entries={key: replace(e, at_hand=tensors.get(key)) for key, e in self.entries.items()})


def open_tensor_file(path: Path | str) -> TensorFile:
    """Index a file, whatever its extension. No tensor data is read and no handle stays open."""
    path = Path(path)
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
            if start[8:9] == b"{":
                return _index_safetensors(path, stream)
            if start.startswith((b"PK\x03\x04", b"\x80")):
                return _index_pickle(path, stream)
    except OSError as error:
        raise CheckpointError(path, f"cannot be read ({error.strerror or error})") from error
    raise CheckpointError(path, _what_it_is(start))


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _check_unchanged(path: Path, stamp: tuple[int, int], status: os.stat_result) -> None:
    if stamp_of(status) != stamp:
        raise CheckpointError(path, "the file was changed or replaced while it was read; try again once it is whole")


def _what_it_is(start: bytes) -> str:
    if len(start) < 9:
        return f"the file has only {len(start)} bytes; download it again"
    if not any(start):
        return "the file begins with zeros, as an unfinished download does; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; download the file itself"
    if start.lstrip().startswith(b"<"):
        return "this is a web page, not the model; download the file itself"
    return "this is neither a safetensors file nor a torch checkpoint"


def parse_json_object(text: bytes | str) -> dict[str, Any]:
    """Raises ValueError, with a phrase that can follow the name of what was parsed."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object")
    return value


def _index_safetensors(path: Path, stream: BinaryIO) -> TensorFile:
    stamp = stamp_of(os.fstat(stream.fileno()))
    size = stamp[0]
    stream.seek(0)
    header_bytes = int.from_bytes(stream.read(8), "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise CheckpointError(path, f"its header claims {header_bytes:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    base = 8 + header_bytes
    if base > size:
        raise CheckpointError(path, "the file is truncated inside its header; download it again")
    try:
        header = parse_json_object(stream.read(header_bytes))
    except ValueError as error:
        raise CheckpointError(path, f"its header {error}") from error
    metadata = header.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError(path, "its header metadata is not a table of strings")

    entries = {}
    position = 0
    for begin, end, name, dtype, shape in sorted(_span(path, name, info) for name, info in header.items()):
        if begin != position:
            raise CheckpointError(path, f"tensor {name} does not start where the one before it ends")
        if base + end > size:
            cause = f"the file is truncated: it ends inside tensor {name}, after {size:,} bytes; download it again"
            raise CheckpointError(path, cause)
        entries[name] = span_entry(path, stamp, base + begin, dtype, shape)
        position = end
    extra = size - base - position
    opens = path.suffix.lower() in SAFETENSORS_SUFFIXES and not extra
    mappable = opens and not any(entry.dtype in FNUZ for entry in entries.values())
    warning = f"{path.name} has {extra:,} bytes after its last tensor. If it was downloaded, compare its hash."
    return TensorFile(path, entries, metadata, {path: stamp}, mappable, opens, [warning] if extra else [])


def _span(path: Path, name: str, info: Any) -> tuple[int, int, str, torch.dtype, tuple[int, ...]]:
    try:
        code, shape, (begin, end) = str(info["dtype"]), tuple(info["shape"]), info["data_offsets"]
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(path, f"the header entry of tensor {name} is malformed") from error
    if code not in DTYPES:
        raise CheckpointError(path, f"tensor {name} has the unknown type {code}")
    counts = all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end))
    if not counts or end - begin != math.prod(shape) * DTYPES[code].itemsize:
        raise CheckpointError(path, f"the shape and offsets of tensor {name} do not agree")
    return begin, end, name, DTYPES[code], shape


@dataclass(frozen=True)
class Span:
    """A tensor's bytes in a file. Calling it reads them."""

    path: Path
    stamp: tuple[int, int]
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __call__(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.fill(raw_bytes(tensor) if tensor.numel() else memoryview(bytearray()))
        return tensor

    def fill(self, buffer: memoryview, start: int = 0) -> None:
        """With the tensor's bytes from `start` on. Any thread may call it."""
        try:
            with self.path.open("rb") as stream:
                stream.seek(self.offset + start)
                count = stream.readinto(buffer)
                _check_unchanged(self.path, self.stamp, os.fstat(stream.fileno()))
        except OSError as error:
            raise CheckpointError(self.path, f"can no longer be read ({error.strerror or error})") from error
        if count != len(buffer):
            raise CheckpointError(self.path, "the file became shorter while it was read")


def span_entry(path: Path, stamp: tuple[int, int], offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Entry:
    """The tensor whose bytes start at `offset`."""
    span = Span(path, stamp, offset, dtype, shape)
    probed = min(span.nbytes, _PROBED_BYTES) if len(shape) > 1 else 0
    end = Span(path, stamp, offset + span.nbytes - probed, torch.uint8, (probed,))
    return Entry(dtype, shape, span, None, lambda: bool(probed) and not end().amax())


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor as a vector of uint8."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous, non-empty CPU tensor."""
    return as_bytes(tensor).numpy().data


def _index_pickle(path: Path, stream: BinaryIO) -> TensorFile:
    misnamed = path.suffix.lower() in SAFETENSORS_SUFFIXES  # given its path, torch would believe the name
    mapped = not misnamed and zipfile.is_zipfile(stream)
    stream.seek(0)
    try:
        content = torch.load(path if mapped else stream, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        needs = "".join(f" ({name})" for name in re.findall(r"GLOBAL ([\w.]+)", str(error))[:1])
        cause = f"this pickle is damaged or holds more than tensors{needs}. Loading it could run code, so it is refused"
        raise CheckpointError(path, cause) from error
    except Exception as error:  # torch reports a damaged archive with many exception types
        raise CheckpointError(path, f"this torch checkpoint is truncated or damaged ({error})") from error
    content = content if isinstance(content, Mapping) else {}
    tables = {str(name): _tensors_in(value) for name, value in content.items()} | {"": _tensors_in(content)}
    tables = {name: table for name, table in tables.items() if table}
    chosen = "state_dict" if "state_dict" in tables else max(tables, key=lambda name: len(tables[name]), default="")
    tensors = tables.pop(chosen, {})
    if chosen not in ("", "state_dict") and any(len(table) == len(tensors) for table in tables.values()):
        raise CheckpointError(path, f"it holds several models ({examples([chosen, *tables])}); save one by itself")
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPES.values():
            raise CheckpointError(path, f"tensor {name} has the unknown type {tensor.dtype}")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            raise CheckpointError(path, f"tensor {name} is a {type(tensor).__name__} that holds no plain values")
    entries = {name: Entry.of(tensor.detach()) for name, tensor in tensors.items()}
    opens = not misnamed and (chosen in ("", "state_dict") or len(content) == 1)
    unread = [f"{name}.{key}".lstrip(".") for name, table in tables.items() for key in table]
    warnings = [f"{path.name} holds tensors beside the model that are not read: {examples(unread)}."] if unread else []
    return TensorFile(path, entries, {}, {path: stamp_of(os.fstat(stream.fileno()))}, False, opens, warnings)


def _tensors_in(table: object) -> dict[str, torch.Tensor]:
    items = table.items() if isinstance(table, Mapping) else ()
    return {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
