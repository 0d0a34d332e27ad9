"""A layer's JSON config, from its `comfy_quant` tensor or from the file's header."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from .container import Entry, parse_json_object
from .contents import LayerError

CONFIG_KEY = "comfy_quant"
HEADER_KEY = "_quantization_metadata"
MAX_CONFIG_BYTES = 65_536  # Real configs have about 100.
MAX_ROTATION = 4096  # The largest that any converter writes. Its matrix is built in full.
VERSION_KEY = "w8a8_version"  # in the header of each file that this pack writes
FLOAT_INPUT_KEY = "full_precision_matrix_mult"
_DEFAULT_ROTATION = 256


@dataclass(frozen=True)
class LayerConfig:
    values: dict[str, Any]

    def _get(self, key: str, kind: type) -> Any:
        nested = self.values.get("params")
        value = self.values.get(key, nested.get(key) if isinstance(nested, dict) else None)
        if kind is bool and value in (0, 1):
            return bool(value)
        if value is not None and type(value) is not kind:
            raise LayerError(f"its config has {key} = {json.dumps(value)[:40]}, which is not of type {kind.__name__}")
        return value

    def _size(self, key: str, default: int) -> int:
        size: int | None = self._get(key, int)
        if size is not None and size < 1:
            raise LayerError(f"its config has {key} = {size}, which is not a size")
        return size or default

    @property
    def format(self) -> str:
        return self._get("format", str) or ""

    @property
    def rotation_key(self) -> str:
        """The flag that turns the rotation on. INT8-Fast first called ConvRot `quarot`."""
        return next((key for key in ("convrot", "quarot") if self._get(key, bool)), "")

    @property
    def rotation(self) -> int:
        key = self.rotation_key
        return self._size(f"{key}_groupsize", _DEFAULT_ROTATION) if key else 0

    @property
    def block(self) -> int:
        return self._size("group_size", 0)

    @property
    def float_input(self) -> bool:
        return bool(self._get(FLOAT_INPUT_KEY, bool))


def config_tensor(values: dict[str, Any]) -> torch.Tensor:
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8, device="cpu")


def read_config(entry: Entry | None, from_header: Any) -> LayerConfig | None:
    """The config that the two places give together. ComfyUI lets the header win, which can drop a rotation."""
    stored = None if entry is None else _parse(entry)
    if from_header is None:
        if stored is None and entry is not None:
            raise LayerError("its config holds only zeros, as in an unfinished download; get the file again")
        return stored
    if not isinstance(from_header, dict | str):
        raise LayerError(f"its entry in {HEADER_KEY} is not a JSON object")
    header = LayerConfig({"format": from_header} if isinstance(from_header, str) else from_header)
    if stored is None:
        return header
    for what in ("format", "rotation", "block"):
        ours, theirs = getattr(stored, what), getattr(header, what)
        if ours != theirs and (what == "rotation" or (ours and theirs)):
            raise LayerError(
                f"the header contradicts the layer's config: {what} is {theirs or 'none'} in {HEADER_KEY} and "
                f"{ours or 'none'} in {CONFIG_KEY}. There is no telling which is right; get the file again"
            )
    return LayerConfig(stored.values | header.values)


def _parse(entry: Entry) -> LayerConfig | None:
    """None for a blank one, which some writers leave when the header has the configs."""
    if entry.nbytes > MAX_CONFIG_BYTES:
        raise LayerError(f"its config has {entry.nbytes:,} bytes; the limit is {MAX_CONFIG_BYTES:,}")
    if entry.dtype != torch.uint8:
        raise LayerError(f"its config should be JSON in a uint8 tensor, but is {entry.dtype} {list(entry.shape)}")
    text = bytes(entry.read().flatten().tolist()).rstrip(b"\0")
    try:
        return LayerConfig(parse_json_object(text)) if text else None
    except ValueError as error:
        raise LayerError(f"its config {error}") from error
