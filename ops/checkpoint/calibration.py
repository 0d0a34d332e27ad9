"""A calibration as a safetensors file, so that it outlives its process and reaches `w8a8 convert`.

The header's `w8a8_calibration` is JSON: the version, the model's class, and each layer's numbers. The tensors are
`<layer>.rows`, the bytes of E4M3 [rows, K], and `<layer>.excerpt`; a layer may lack either.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..calibration.statistics import Calibration, LayerStats
from .container import CheckpointError, TensorFile, open_tensor_file, parse_json_object
from .writer import write_tensors

VERSION = 1
_KEY = "w8a8_calibration"
_COUNTS = ("out_features", "in_features", "tokens", "calls")
_MEASURES = ("peak", "sensitivity")


def save_calibration(calibration: Calibration, path: Path | str, *, overwrite: bool = False) -> None:
    """The file appears only once it is whole."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, stats in calibration.layers.items():
            if stats.rows:
                yield f"{name}.rows", stats.codes(torch.device("cpu"))
            if stats.excerpt is not None:
                yield f"{name}.excerpt", stats.excerpt

    layers = {
        name: {field: getattr(stats, field) for field in _COUNTS + _MEASURES}
        for name, stats in calibration.layers.items()
    }
    header = json.dumps({"version": VERSION, "model": calibration.model, "layers": layers})
    names = [f"{name}.{part}" for name in layers for part in ("rows", "excerpt")]
    write_tensors(Path(path), tensors(), names, {_KEY: header}, overwrite=overwrite)


def load_calibration(path: Path | str) -> Calibration:
    file = open_tensor_file(path)
    if _KEY not in file.metadata:
        raise CheckpointError(path, "is not a calibration; make one with W8A8 Save Calibration or save_calibration()")
    try:
        header = parse_json_object(file.metadata[_KEY])
    except ValueError as error:
        raise CheckpointError(path, f"its calibration header is damaged ({error})") from error
    if header.get("version") != VERSION:
        raise CheckpointError(path, f"is a calibration of version {header.get('version')!r}; update ComfyUI-W8A8")
    layers = header.get("layers")
    if not isinstance(layers, dict) or not layers:
        raise CheckpointError(path, "its calibration header lists no layers")
    return Calibration(str(header.get("model")), {name: _layer(file, name, facts) for name, facts in layers.items()})


def _layer(file: TensorFile, name: str, facts: Any) -> LayerStats:
    def valid(field: str) -> bool:
        value = facts.get(field)
        if value is None:
            return field == "sensitivity"
        return type(value) in ((int,) if field in _COUNTS else (int, float)) and 0 <= value < math.inf

    def tensor(part: str, dtype: torch.dtype) -> Tensor | None:
        entry = file.entries.get(f"{name}.{part}")
        if entry is not None and (entry.dtype != dtype or entry.shape[1:] != (facts["in_features"],)):
            raise CheckpointError(file.path, f"its {part} cannot be {entry.dtype} of shape {entry.shape}", name)
        return None if entry is None else entry.read()

    for field in _COUNTS + _MEASURES:
        if not (isinstance(facts, dict) and valid(field)):
            raise CheckpointError(file.path, f"its {field} is missing or not a usable number", name)
    rows = tensor("rows", torch.uint8)
    if rows is not None and bool((rows & 0x7F == 0x7F).any()):
        raise CheckpointError(file.path, "its rows hold NaN", name)
    numbers = {field: facts.get(field) for field in _COUNTS + _MEASURES}
    return LayerStats(samples=() if rows is None else (rows,), excerpt=tensor("excerpt", torch.bfloat16), **numbers)
