"""Writing a model: in ComfyUI's own layout wherever it has one for the weight, else in ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..convert.report import format_bytes
from ..schemes.fp8 import FLOAT_INPUT, FP8_SCHEMES
from ..schemes.int8 import W8A8_SCHEMES
from ..weights import QuantWeight
from .config import CONFIG_KEY, FLOAT_INPUT_KEY, HEADER_KEY, config_tensor
from .contents import layer_name
from .layouts import NATIVE_FP8, NATIVE_INT8
from .own import FIELD_KEYS, VERSION, own_config
from .writer import write_tensors

VERSION_KEY = "w8a8_version"
# These describe the tensors of the source, and would be wrong for the new ones.
_STALE_METADATA = (HEADER_KEY, "modelspec.hash_sha256")
_LAYER_KEYS = (*FIELD_KEYS.values(), "input_scale", CONFIG_KEY)


@dataclass(frozen=True)
class Saved:
    path: Path
    size: int
    own_layers: int  # how many layers are in our layout

    def __str__(self) -> str:
        opens = "Stock ComfyUI opens it without this pack."
        if self.own_layers:
            opens = f"Only W8A8Loader opens it: {self.own_layers} layers are in a form that ComfyUI cannot read."
        return f"Wrote {self.path} ({format_bytes(self.size)}).\n{opens}"


def save_model(
    path: Path,
    tensors: Mapping[str, Callable[[], Tensor]],
    layers: Mapping[str, Callable[[], QuantWeight]],
    metadata: Mapping[str, str],
    *,
    overwrite: bool = False,
    step: Callable[[], object] = lambda: None,
) -> Saved:
    """Make and write each tensor and layer in turn, calling `step` before each. A layer's key is its weight's."""
    own_layers = 0

    def produce() -> Iterator[tuple[str, Tensor]]:
        nonlocal own_layers
        for key, make_tensor in tensors.items():
            step()
            yield key, make_tensor()
        for key, make_layer in layers.items():
            step()
            weight = make_layer()
            parts = _native_parts(weight)
            own_layers += parts is None
            for word, tensor in (parts or _own_parts(weight)).items():
                yield f"{layer_name(key)}.{word}", tensor

    names = [*tensors, *(f"{layer_name(key)}.{word}" for key in layers for word in _LAYER_KEYS)]
    kept = {key: value for key, value in metadata.items() if key not in _STALE_METADATA} | {VERSION_KEY: str(VERSION)}
    size = write_tensors(path, produce(), names, kept, overwrite=overwrite)
    return Saved(path, size, own_layers)


def _native_parts(weight: QuantWeight) -> dict[str, Tensor] | None:
    fmt = weight.format
    if fmt.group or not weight.tensors().keys() <= {"codes", "scale", "input_scale"}:
        return None
    # Never [N]: ComfyUI would spread that over the columns when it merges a LoRA.
    scale = weight.scale.float().reshape(() if weight.scale.numel() == 1 else (-1, 1))
    parts = {"weight": weight.codes, "weight_scale": scale}
    config: dict[str, Any]
    if fmt.scheme in (*W8A8_SCHEMES, "int8_weight"):
        config = {"format": NATIVE_INT8}
        if fmt.rotation:
            config |= {"convrot": True, "convrot_groupsize": fmt.rotation}
    elif fmt.scheme in FP8_SCHEMES and not scale.ndim and not fmt.rotation:
        config = {"format": NATIVE_FP8[weight.codes.dtype]}
        if weight.input_scale is not None:
            parts["input_scale"] = weight.input_scale.float().reshape(())
    else:
        return None
    if fmt.scheme == "int8_weight" or fmt.variant == FLOAT_INPUT:
        config[FLOAT_INPUT_KEY] = True
    return parts | {CONFIG_KEY: config_tensor(config)}


def _own_parts(weight: QuantWeight) -> dict[str, Tensor]:
    parts = {FIELD_KEYS[name]: tensor for name, tensor in weight.tensors().items()}
    return parts | {CONFIG_KEY: config_tensor(own_config(weight.format))}
