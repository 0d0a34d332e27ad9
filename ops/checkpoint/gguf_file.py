"""GGUF files, through the optional `gguf` package. Their blocks are decoded to float, a tensor at a time."""

from __future__ import annotations

import importlib
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..convert.report import Report, format_bytes
from .container import DTYPES, CheckpointError, Entry, Packing, TensorFile, span_entry, stamp_of

GGUF_SUFFIX = ".gguf"
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that was reshaped to fit the blocks
_OWN_METADATA = ("GGUF.", "general.", "tokenizer.")


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    except OSError:
        return False  # the reader of other files names the cause


def open_gguf(path: Path) -> TensorFile:
    """Index the file. No tensor data is read, and the package's mapping of it is not kept."""
    try:
        gguf = importlib.import_module("gguf")
    except ImportError as error:
        cause = f"this is a GGUF file, which takes the gguf package ({error}). Install it with: pip install gguf"
        raise CheckpointError(path, cause) from error
    try:
        stamp, reader = stamp_of(path.stat()), gguf.GGUFReader(path)
        texts = {key: item for key, item in reader.fields.items() if item.types == [gguf.GGUFValueType.STRING]}
        metadata = {key: item.contents() for key, item in texts.items() if not key.startswith(_OWN_METADATA)}
        entries = {tensor.name: _entry(path, stamp, tensor, _shape(reader, tensor)) for tensor in reader.tensors}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        cause = f"this GGUF file is truncated or damaged, or needs a newer gguf package ({error})"
        raise CheckpointError(path, cause) from error
    if reader.byte_order != "I":
        raise CheckpointError(path, "this GGUF file is for a machine of the other byte order")
    if any(name.startswith(("token_embd.", "blk.", "enc.blk.", "v.blk.")) for name in entries):
        raise CheckpointError(
            path,
            "this is a text or image encoder under llama.cpp's names. Load a text encoder with ComfyUI-GGUF's "
            "CLIP loader, and pass it through W8A8 Patch Text Encoder",
        )
    return TensorFile(path, entries, metadata, {path: stamp}, mappable=False, stock_opens=False)


def decode(blocks: Tensor, kind: Any, shape: tuple[int, ...]) -> Tensor:
    """The float32 values of the bytes of a tensor of the GGML type `kind`."""
    gguf = importlib.import_module("gguf")
    return torch.from_numpy(gguf.quants.dequantize(blocks.cpu().numpy(), kind)).reshape(shape)


def compare_sizes(report: Report, gguf_bytes: int) -> None:
    """Add to the finished report of a model that came from GGUF blocks. `gguf_bytes` is 0 for any other."""
    if not gguf_bytes:
        return
    report.packed_bytes = gguf_bytes
    report.notes.append("The weights were decoded from GGUF and rounded again. The float file gives a closer result.")
    if report.bytes_after > gguf_bytes:
        report.warn(
            f"The model takes {format_bytes(report.bytes_after)} now, and {format_bytes(gguf_bytes)} as GGUF. If "
            "memory is short, choose a weight-only scheme: int4_weight, fp5_weight or fp6_weight."
        )


def _shape(reader: Any, tensor: Any) -> tuple[int, ...]:
    given = reader.get_field(_TRUE_SHAPE + tensor.name)
    shape = tuple(map(int, reversed(tensor.shape) if given is None else given.contents()))
    if math.prod(shape) != tensor.n_elements:
        raise ValueError(f"tensor {tensor.name} does not have the shape {list(shape)}")
    return shape


def _entry(path: Path, stamp: tuple[int, int], tensor: Any, shape: tuple[int, ...]) -> Entry:
    name, kind = tensor.name, tensor.tensor_type
    if kind.name in DTYPES:
        return span_entry(path, stamp, tensor.data_offset, DTYPES[kind.name], shape)
    blocks = span_entry(path, stamp, tensor.data_offset, torch.uint8, tensor.data.shape)
    packing = Packing(f"GGUF {kind.name}", blocks.nbytes)
    read = partial(_read, path, name, blocks, kind, shape)
    return Entry(torch.float32, shape, read, ends_in_zeros=blocks.ends_in_zeros, packing=packing)


def _read(path: Path, name: str, blocks: Entry, kind: Any, shape: tuple[int, ...]) -> Tensor:
    try:
        return decode(blocks.read(), kind, shape)
    except NotImplementedError as error:
        raise CheckpointError(path, f"tensor {name} is {kind.name}, which the gguf package cannot decode") from error
