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
from ..text import printable_lines
from ..weights import QuantWeight
from .config import CONFIG_KEY, FLOAT_INPUT_KEY, HEADER_KEY, VERSION_KEY, LayerConfig, config_tensor
from .container import CheckpointError, Entry
from .contents import LayerError, Stock, layer_name
from .damage import is_finite, value_fault
from .layouts import NATIVE_FP8, NATIVE_INT8, recognise
from .names import network_prefix
from .pack_layout import FIELD_KEYS, VERSION, pack_config, recognise_pack
from .stock import DIFFUSION, ModelKind
from .writer import write_tensors

# These describe the tensors of the source, and would be wrong for the new ones.
_STALE_METADATA = (HEADER_KEY, "modelspec.hash_sha256")
_LAYER_KEYS = (*FIELD_KEYS.values(), "input_scale", CONFIG_KEY)


@dataclass(frozen=True)
class Saved:
    path: Path
    size: int
    pack_layers: int  # how many layers are in this pack's layout
    kind: ModelKind = DIFFUSION
    loader: str = "W8A8 Load Diffusion Model"

    @property
    def stock(self) -> Stock:
        return Stock.REFUSES if self.pack_layers else self.kind.quantized

    def __str__(self) -> str:
        opens = "Stock ComfyUI opens it without this pack."
        if self.pack_layers:
            reader = self.loader if self.kind == DIFFUSION else "this pack's load_quantized()"
            opens = f"Only {reader} opens it: {self.pack_layers} layers are in a form that ComfyUI cannot read."
        elif self.stock != Stock.OPENS:
            opens = (
                f"This is {self.kind.name}. ComfyUI reads quantized layers only in the diffusion models that it "
                "detects and in large text encoders, so it may not open this file."
            )
        return printable_lines([f"Wrote {self.path} ({format_bytes(self.size)}).", opens])


def save_model(
    path: Path,
    tensors: Mapping[str, Callable[[], Tensor]],
    layers: Mapping[str, Callable[[], QuantWeight]],
    metadata: Mapping[str, str],
    *,
    overwrite: bool = False,
    step: Callable[[], object] = lambda: None,
) -> Saved:
    """Make and write each tensor and layer in turn, calling `step` before each. A layer's key is its weight's.

    Whatever the loader would refuse raises CheckpointError, and nothing is written.
    """
    pack_layers = 0
    network = network_prefix([*tensors, *layers])

    def produce() -> Iterator[tuple[str, Tensor]]:
        nonlocal pack_layers
        for key, make_tensor in tensors.items():
            step()
            tensor = make_tensor()
            if key.startswith(network) and (fault := value_fault(key, tensor)):
                raise CheckpointError(path, f"was not written: {fault}")
            yield key, tensor
        for key, make_layer in layers.items():
            step()
            try:
                parts, native = _checked_parts(make_layer())
            except LayerError as error:
                raise CheckpointError(path, f"was not written: layer {layer_name(key)}: {error}") from error
            pack_layers += not native
            for word, tensor in parts.items():
                yield f"{layer_name(key)}.{word}", tensor

    names = [*tensors, *(f"{layer_name(key)}.{word}" for key in layers for word in _LAYER_KEYS)]
    kept = {key: value for key, value in metadata.items() if key not in _STALE_METADATA} | {VERSION_KEY: str(VERSION)}
    size = write_tensors(path, produce(), names, kept, overwrite=overwrite)
    return Saved(path, size, pack_layers)


def _checked_parts(weight: QuantWeight) -> tuple[dict[str, Tensor], bool]:
    """The layer's tensors, which the reader has accepted, and whether they are in ComfyUI's layout."""
    on_gpu = weight.codes if weight.codes.is_cuda else None  # the writer downloads them piece by piece
    weight = weight.map(lambda tensor: tensor if tensor is on_gpu else tensor.cpu())
    if not is_finite(weight.codes):
        raise LayerError("its codes hold NaN")
    native = _native_parts(weight)
    parts, config = native or ({FIELD_KEYS[name]: t for name, t in weight.tensors().items()}, pack_config(weight))
    entries = {word: Entry.of(tensor) for word, tensor in parts.items()}
    if native:
        recognise(entries, LayerConfig(config), legacy_marker=False)
    else:
        recognise_pack(entries, LayerConfig(config))
    return parts | {CONFIG_KEY: config_tensor(config)}, bool(native)


def _native_parts(weight: QuantWeight) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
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
    return parts, config
