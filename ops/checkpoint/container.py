"""Read tensors one at a time from a safetensors file or a torch pickle.

Safetensors data is read with plain file reads, not through a mapping: a mapping keeps every page that was touched in
the process, and on Windows a private mapping is charged in full against the page file.
"""

from __future__ import annotations

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

MAX_HEADER_BYTES = 100_000_000  # The format's own limit. A 20-billion-parameter model needs about 300 kB.
METADATA_KEY = "__metadata__"

_TORCH_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "BOOL": "bool", "C64": "complex64",
}  # fmt: skip
DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)
}


class CheckpointError(ValueError):
    """A file cannot be read or written. The message names the file, the layer if there is one, and the cause."""

    def __init__(self, path: Path | str, cause: str, layer: str | None = None) -> None:
        super().__init__(f"{path}: layer {layer}: {cause}" if layer else f"{path}: {cause}")


@dataclass(frozen=True)
class Entry:
    """A tensor whose type and shape are known and whose data is fetched by `read()`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    at_hand: torch.Tensor | None = None  # the same data, where it is already in memory or mapped

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Entry:
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor, tensor)

    def keep(self) -> torch.Tensor:
        """The data for a caller that holds on to it, and so gains from a mapping."""
        return self.read() if self.at_hand is None else self.at_hand

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class TensorFile:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]
    pickled: bool = False

    def mapped_as(self, tensors: Mapping[str, torch.Tensor]) -> TensorFile:
        """The same file, given someone else's memory mapping of it."""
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
            return _index_pickle(path)
    except OSError as error:
        raise CheckpointError(path, f"cannot be read ({error.strerror or error})") from error
    raise CheckpointError(path, _what_it_is(start))


def _what_it_is(start: bytes) -> str:
    if len(start) < 9:
        return f"the file has only {len(start)} bytes; download it again"
    if start.startswith(b"GGUF"):
        return "this is a GGUF file; use the model's safetensors release"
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
    size = path.stat().st_size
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
        entries[name] = Entry(dtype, shape, partial(_read_span, path, name, base + begin, dtype, shape))
        position = end
    return TensorFile(path, entries, metadata)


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


def _read_span(path: Path, name: str, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    with path.open("rb") as stream:
        stream.seek(offset)
        if tensor.numel() and stream.readinto(raw_bytes(tensor)) != tensor.nbytes:
            raise CheckpointError(path, f"the file became shorter while tensor {name} was read")
    return tensor


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous, non-empty CPU tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _index_pickle(path: Path) -> TensorFile:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        cause = "this pickle is damaged or holds more than tensors, and loading it could run code, so it is refused"
        raise CheckpointError(path, cause) from error
    except Exception as error:  # torch reports a damaged archive with many exception types
        raise CheckpointError(path, f"this torch checkpoint is truncated or damaged ({error})") from error
    if isinstance(content, Mapping):
        inner = next(iter(content.values())) if len(content) == 1 else content.get("state_dict")
        content = inner if isinstance(inner, Mapping) else content
    tensors = content.items() if isinstance(content, Mapping) else ()
    entries = {str(name): Entry.of(value.detach()) for name, value in tensors if isinstance(value, torch.Tensor)}
    for name, entry in entries.items():
        if entry.dtype not in DTYPES.values():
            raise CheckpointError(path, f"tensor {name} has the unknown type {entry.dtype}")
    return TensorFile(path, entries, {}, pickled=True)
