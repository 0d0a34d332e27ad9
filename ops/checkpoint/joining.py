"""A weight made of rows of others, such as one projection from separate q, k and v. Codes are copied, not rounded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..weights import WeightFormat
from .container import Entry
from .contents import StoredLayer
from .sources import FileWeight

_ROW_FIELDS = ("codes", "scale", "zero", "meta", "up")


class Rows(NamedTuple):
    source: FileWeight
    start: int
    stop: int


def join(parts: Sequence[Rows]) -> FileWeight:
    """A quantized layer if all the parts are stored alike, else a float weight. Nothing large is read yet."""
    first = parts[0]
    if len(parts) == 1 and first.stop - first.start == first.source.shape[0]:
        return first.source
    layers = [part.source for part in parts if isinstance(part.source, StoredLayer)]
    if len(layers) == len(parts) and all(_alike(layers[0], layer) for layer in layers) and _on_tile_edges(parts):
        return _join_stored(parts, layers)
    return _concatenate([(s.decoded() if isinstance(s, StoredLayer) else s, start, stop) for s, start, stop in parts])


def _alike(a: StoredLayer, b: StoredLayer) -> bool:
    if _common_format(a) != _common_format(b) or a.fields.keys() != b.fields.keys() or _height(a) != _height(b):
        return False
    shared = a.fields.keys() - {*_ROW_FIELDS, "input_scale"}
    same_codes = a.fields["codes"].dtype == b.fields["codes"].dtype
    return same_codes and all(torch.equal(a.fields[name].read(), b.fields[name].read()) for name in shared)


def _common_format(layer: StoredLayer) -> WeightFormat:
    fmt = layer.format
    return replace(fmt, out_features=0, scheme="int8_row" if fmt.scheme == "int8_tensor" else fmt.scheme)


def _height(layer: StoredLayer) -> int:
    """How many rows share a row of the scale, once a scalar has been spread."""
    shape = layer.fields["scale"].shape
    return layer.format.group if shape and shape[0] != layer.format.out_features else 1


def _on_tile_edges(parts: Sequence[Rows]) -> bool:
    assert isinstance(parts[0].source, StoredLayer)
    height = _height(parts[0].source)
    return all(part.start % height == 0 for part in parts) and all(part.stop % height == 0 for part in parts[:-1])


def _join_stored(parts: Sequence[Rows], layers: Sequence[StoredLayer]) -> StoredLayer:
    first = layers[0]
    fields = dict(first.fields)
    for name in fields.keys() & _ROW_FIELDS:
        height = _height(first) if name == "scale" else 1
        spans = []
        for (_, start, stop), layer in zip(parts, layers, strict=True):
            entry = layer.fields[name]
            entry = entry if entry.shape else Entry.of(entry.read().expand(layer.shape[0], 1))
            spans.append((entry, start // height, math.ceil(stop / height)))
        fields[name] = _concatenate(spans)
    if "input_scale" in fields:  # the parts get the same input, so the largest clips none of them
        fields["input_scale"] = Entry.of(torch.stack([layer.fields["input_scale"].read() for layer in layers]).amax())
    fmt = replace(_common_format(first), out_features=fields["codes"].shape[0])
    return replace(first, format=fmt, fields=fields)


def _concatenate(spans: Sequence[tuple[Entry, int, int]]) -> Entry:
    dtypes = {entry.dtype for entry, _, _ in spans}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    shape = sum(stop - start for _, start, stop in spans), *spans[0][0].shape[1:]
    return Entry(dtype, shape, lambda: torch.cat([entry.read()[start:stop].to(dtype) for entry, start, stop in spans]))
