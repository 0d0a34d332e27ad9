"""This pack's layout, for the weights that ComfyUI has none for: a `QuantWeight`'s fields and format, as they are."""

from __future__ import annotations

import math
from dataclasses import asdict, fields, replace
from functools import cache
from typing import Any

import torch

from ...kernels.quantize.rotation import hadamard
from ..schemes import SCHEMES, quantize
from ..schemes.fp8 import FP8_SCHEMES
from ..sparsity import is_valid_meta
from ..weights import TENSOR_FIELDS, QuantWeight, WeightFormat
from .config import MAX_ROTATION, LayerConfig
from .container import Entry
from .contents import LayerError, Stock, StoredLayer
from .layouts import NATIVE_FP8, is_orthogonal, read_finite, read_multiplier

PACK_FORMAT = "comfyui-w8a8"
VERSION = 1
FIELD_KEYS = {name: "weight" if name == "codes" else f"weight_{name}" for name in TENSOR_FIELDS}

_Shape = tuple[int, ...]
_PROBE_ROWS = 2
_LARGEST_INT4 = 15
_MOST_CODES_A_BYTE = 4  # 2:4 INT4


def pack_config(weight: QuantWeight) -> dict[str, Any]:
    return {"format": PACK_FORMAT, "version": VERSION, **asdict(weight.format), "fields": list(weight.tensors())}


def recognise_pack(parts: dict[str, Entry], config: LayerConfig) -> StoredLayer:
    """Kernels index these tensors by the format alone, so each must be exactly what the format implies."""
    fmt = _format(config.values)
    found = {name: parts[key] for name, key in FIELD_KEYS.items() if key in parts}
    n, k = fmt.out_features, fmt.in_features
    if n * k > found["codes"].nbytes * _MOST_CODES_A_BYTE:
        raise LayerError(f"its weight is {list(found['codes'].shape)}, too small for the [{n}, {k}] of its config")
    required = _required(fmt)
    listed = config.values.get("fields", list(found))  # the first files of version 1 have no such list
    if not isinstance(listed, list):
        raise LayerError("its config has no valid fields")
    for name, key in FIELD_KEYS.items():
        if name not in found and (name in required or name in listed):
            raise LayerError(f"its {key} is missing")
        if name in found and name not in listed:
            raise LayerError(f"it has a {key} that its config does not list")
    optional = _optional(fmt, found)
    for name, entry in found.items():
        key = FIELD_KEYS[name]
        dtypes, shapes = required.get(name) or ((entry.dtype,), optional.get(name, ()))
        if entry.dtype not in dtypes or entry.shape not in shapes:
            raise LayerError(
                f"its {key} is {entry.dtype} {list(entry.shape)}, which does not fit {fmt.scheme} [{n}, {k}]"
            )
        if name == "meta" and not is_valid_meta(entry.read()):
            raise LayerError(f"its {key} holds positions that are not a 2:4 pattern")
        if name == "zero" and int(entry.read().amax()) > _LARGEST_INT4:
            raise LayerError(f"its {key} has values that do not fit in 4 bits")
        if name == "basis" and not is_orthogonal(read_finite(entry, key)):
            raise LayerError(f"its {key} is not an orthogonal matrix")
        if name in ("scale", "input_scale", "input_gain"):
            if not read_multiplier(entry, key).all() and name != "scale":
                raise LayerError(f"its {key} has zeros")
        elif name in ("down", "up"):
            read_finite(entry, key)
    return StoredLayer(f"W8A8 version {VERSION}", fmt, found, Stock.REFUSES)


def stored_bytes(fmt: WeightFormat) -> int:
    """The most that a weight of this format takes, without a low-rank correction."""
    return sum(types[0].itemsize * max(map(math.prod, shapes)) for types, shapes in _required(fmt).values())


def _format(values: dict[str, Any]) -> WeightFormat:
    if values.get("version") != VERSION:
        version = values.get("version")
        raise LayerError(f"it is in version {version} of this pack's layout, and this reads {VERSION}; update the pack")
    example = WeightFormat("", 0, 0)
    given = {field.name: values.get(field.name) for field in fields(example)}
    for name, value in given.items():
        if type(value) is not type(getattr(example, name)) or (isinstance(value, int) and not 0 <= value < 2**31):
            raise LayerError(f"its config has no valid {name}")
    fmt = replace(example, **given)  # type: ignore[arg-type]
    if fmt.scheme not in SCHEMES:
        raise LayerError(f"its scheme {fmt.scheme} is unknown; update the pack")
    if not fmt.out_features * fmt.in_features or max(fmt.rotation, fmt.group) > MAX_ROTATION:
        raise LayerError("its config has sizes that are out of range")
    return fmt


@cache
def _required(fmt: WeightFormat) -> dict[str, tuple[tuple[torch.dtype, ...], tuple[_Shape, ...]]]:
    """The types and shapes that each field may have, learned from the scheme itself on a few rows of zeros."""
    n = fmt.out_features
    try:
        if fmt.rotation:
            hadamard(fmt.rotation, "meta")
        probe = quantize(torch.zeros(_PROBE_ROWS, fmt.in_features), replace(fmt, out_features=_PROBE_ROWS))
        if fmt.sparse != (probe.meta is not None):
            raise ValueError("it has no 2:4 form")
    except (ValueError, RuntimeError, ArithmeticError) as error:
        raise LayerError(f"its config is not a valid one for {fmt.scheme} ({error})") from error
    fp8 = fmt.scheme in FP8_SCHEMES
    required = {}
    for name, tensor in probe.tensors().items():
        rest = tuple(tensor.shape[1:])
        shapes: tuple[_Shape, ...] = ((n, *rest),) if tensor.ndim else ((),)
        if tensor.ndim and len(tensor) != _PROBE_ROWS:  # a scale for each tile
            shapes = ((math.ceil(n / fmt.group), *rest), *(shapes if fp8 else ()))
        elif name == "scale" and fp8 and not fmt.group:
            shapes = ((), (n, 1))
        required[name] = (tuple(NATIVE_FP8) if fp8 and name == "codes" else (tensor.dtype,)), shapes
    if fmt.scheme == "fp8_static":
        required["input_scale"] = (torch.float32,), ((),)
    return required


def _optional(fmt: WeightFormat, found: dict[str, Entry]) -> dict[str, tuple[_Shape, ...]]:
    n, k = fmt.out_features, fmt.in_features
    shapes: dict[str, tuple[_Shape, ...]] = {"input_gain": ((k,),)}
    if "basis" in found and (size := math.isqrt(found["basis"].numel)) and k % size == 0:
        shapes["basis"] = ((size, size),)
    if "down" in found and "up" in found:
        rank = found["down"].numel // k
        shapes |= {"down": ((rank, k),), "up": ((n, rank),)}
    return shapes
