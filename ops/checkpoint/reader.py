"""Sorting a file's tensors into quantized layers and the rest. Only small tensors are read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from ..text import examples
from .config import CONFIG_KEY, FLOAT_INPUT_KEY, HEADER_KEY, VERSION_KEY, LayerConfig, config_tensor, read_config
from .container import FNUZ, CheckpointError, Entry, TensorFile, parse_json_object
from .contents import Checkpoint, LayerError, Stock, StoredLayer, layer_name
from .damage import zero_warnings
from .layouts import FP8_FORMATS, INT8_FORMATS, NATIVE_FP8, PART_KEYS, SCALE_KEYS, TURBO_KEYS, read_scale, recognise
from .leftovers import ACTIVATION_RANGE, attached, changes_codes, check_extras, check_stray_codes
from .names import is_adapter, is_token_table, is_turbo_branch, network_prefix, without_wrappers
from .other_tools import translate_keys
from .pack_layout import FIELD_KEYS, PACK_FORMAT, recognise_pack

# What ComfyUI reads and this pack does not. The loader asks the running ComfyUI instead.
COMFY_FORMATS = ("nvfp4", "mxfp8", "convrot_w4a4", "asym_w4a8_int8", "w3a8_int8", "w5a8_int8", "w6a8_int8")

_MARKERS = ("scaled_fp8", "scaled_int8")
_FSDP_WRAPPER = "._checkpoint_wrapped_module."
_WAN_PATCH = (1, 2, 2)
_SCALED_FP8_PEAK = 224  # A scale takes the largest code to 448. No diffusion model's weight is near it.
_FP8_SAMPLES = 4
_FP8 = (*NATIVE_FP8, *FNUZ)


def read_checkpoint(file: TensorFile, host_formats: Collection[str] = COMFY_FORMATS) -> Checkpoint:
    """Layers in one of `host_formats` are passed through. Raises CheckpointError for whatever cannot be decoded."""
    if not file.entries:
        raise CheckpointError(file.path, "it holds no tensors")
    if is_adapter(file.entries):
        raise CheckpointError(file.path, "this is a LoRA, not a model; apply it to a model with a LoRA loader")
    if any(key.endswith(".codes") and f"{key.removesuffix('codes')}format" in file.entries for key in file.entries):
        raise CheckpointError(
            file.path,
            "this is the state dict of a module with QuantLinear layers. Give it to load_state_dict of a module that "
            "was quantized with the same options; save_quantized then writes a model file",
        )
    return _Reader(file, host_formats).read()


class _Reader:
    def __init__(self, file: TensorFile, host_formats: Collection[str]) -> None:
        self.host_formats = host_formats
        self.tensors = {key.replace(_FSDP_WRAPPER, "."): entry for key, entry in file.entries.items()}
        metadata = {key: value for key, value in file.metadata.items() if key != HEADER_KEY}
        self.result = Checkpoint(file.path, metadata, self.tensors, warnings=list(file.warnings))
        self.result.stock_opens = file.stock_opens
        self.tools = translate_keys(self.result, next(iter(file.stamps)).parent)
        self.header = _header_configs(file)
        self.prefix = network_prefix(self.tensors)
        markers = [key for key in self.tensors if key.rpartition(".")[2] in _MARKERS]
        self.markers = {key[: key.rfind(".") + 1]: self.tensors.pop(key) for key in markers}
        self.owners = {key.rpartition(".")[0] for key in self.tensors if key.endswith((".weight", ".int8_weight"))}
        self.attached = attached(self.tensors, self.owners)
        self.bare: list[str] = []  # INT8 layers with nothing that says whether they are rotated
        claimed = {spelling for name in self.owners for spelling in self._spellings(name)}
        self.unclaimed = {without_wrappers(name): name for name in self.header if name not in claimed}
        self.unknown_in_header = sorted(self.header.keys() - set(map(self._listed_as, self.owners)) - claimed)

    def read(self) -> Checkpoint:
        result = self.result
        try:
            for name in sorted(self.owners):
                self._read_layer(name)
            for key in self.tensors:
                name, _, word = key.rpartition(".")
                if word in (*SCALE_KEYS, CONFIG_KEY, "_weight_scale", "_scale") and name not in self.owners:
                    if word != "_scale" or name.endswith(".weight"):
                        raise LayerError(f"it has a {word} but its weight is missing")
        except LayerError as error:
            raise CheckpointError(result.path, str(error), layer_name(name)) from error
        check_stray_codes(result, self.prefix)
        self._check_lost_rotations()
        if key := self._fp8_without_its_scale():
            cause = "its weight is scaled FP8 but its scale is missing, so it cannot be decoded"
            raise CheckpointError(result.path, cause, layer_name(key))
        self._mend_turbodiffusion()
        self.tensors |= {key: entry.to(torch.bfloat16) for key, entry in self.tensors.items() if entry.dtype in FNUZ}
        result.warnings += zero_warnings(result)
        return result

    def _check_lost_rotations(self) -> None:
        """A layer that has lost its config or its matrix passes for a plain one. Only the rest of the file can tell."""
        layers, path = self.result.layers, self.result.path
        if self.bare and VERSION_KEY in self.result.metadata:
            raise CheckpointError(path, "its config is missing, so there is no telling if it is rotated", self.bare[0])
        rotated = {key: layer for key, layer in layers.items() if layer.format.rotation or "basis" in layer.fields}
        odd = self.bare if rotated else []
        if any("input_gain" in layer.fields for layer in rotated.values()):
            odd = odd + [layer_name(key) for key, layer in rotated.items() if layer.layout == "Toolkit QuaRot"]
        if odd:
            self.result.warnings.append(
                f"{path.name} gives other layers a rotation or an input gain, but none to {examples(odd)}. "
                "If that was lost, results are wrong."
            )

    def _fp8_without_its_scale(self) -> str:
        """The key of a weight that passes for a plain cast but holds codes."""
        plain = {
            key: entry
            for key, entry in self.result.matrices().items()
            if entry.dtype in _FP8 and entry.numel and key.startswith(self.prefix) and not is_token_table(key)
        }

        def holds_codes(key: str) -> bool:
            return bool(plain[key].read().half().abs().max() >= _SCALED_FP8_PEAK)

        layers = (layer for key, layer in self.result.layers.items() if key.startswith(self.prefix))
        if any(layer.fields["codes"].dtype in NATIVE_FP8 for layer in layers):
            return next(filter(holds_codes, plain), "")
        # With no scale anywhere, a few of the largest weights tell, and the rest of the file stays unread.
        samples = sorted(plain, key=lambda key: -plain[key].numel)[:_FP8_SAMPLES]
        return samples[0] if samples and all(map(holds_codes, samples)) else ""

    def _spellings(self, name: str) -> tuple[str, ...]:
        """The names that the header may list a layer under. ComfyUI knows the first two."""
        return name, name.removeprefix(self.prefix), f"model.diffusion_model.{name}"

    def _listed_as(self, name: str) -> str:
        listed = next((spelling for spelling in self._spellings(name) if spelling in self.header), None)
        if listed is None and name.startswith(self.prefix):
            listed = self.unclaimed.get(without_wrappers(name))
        return listed or name

    def _find(self, name: str, words: Collection[str]) -> dict[str, str]:
        """The keys of the layer's parts. Some writers add or drop a leading `model.` on scales and configs."""
        strays = [other for other in (f"model.{name}", name.removeprefix("model.")) if other not in self.owners]
        return {word: key for owner in (*strays, name) for word in words if (key := f"{owner}.{word}") in self.tensors}

    def _take(self, keys: dict[str, str]) -> dict[str, Entry]:
        return {word: self.tensors.pop(key) for word, key in keys.items()}

    def _read_layer(self, name: str) -> None:
        key = f"{name}.weight"
        turbo = key not in self.tensors
        keys = self._find(name, (*(TURBO_KEYS if turbo else ("weight",)), *PART_KEYS, CONFIG_KEY))
        moved = any(not part.startswith(f"{name}.") for part in keys.values())
        listed = self._listed_as(name)
        config = read_config(self.tensors.pop(keys.pop(CONFIG_KEY, ""), None), self.header.get(listed))
        marker = next((entry for prefix, entry in self.markers.items() if name.startswith(prefix)), None)
        if config is None and marker is not None and "scale_weight" in keys:
            config = LayerConfig({FLOAT_INPUT_KEY: True}) if marker.numel == 2 else None
        weight = self.tensors[keys["int8_weight" if turbo else "weight"]]

        if config is not None and config.format == PACK_FORMAT and not turbo:
            keys = self._find(name, FIELD_KEYS.values())
            self._check_extras(name, keys, config)
            self.result.layers[key] = recognise_pack(self._take(keys), config)
        elif config is not None and self._is_comfys(name, config):
            self.result.comfy_layers[key] = config.format
            self.tensors[f"{name}.{CONFIG_KEY}"] = Entry.of(config_tensor(config.values))
        elif not turbo and _is_float(weight, keys, self._extras(name, keys), config):
            self._read_float(name, keys, marker is not None or (config is not None and bool(config.format)))
        else:
            if config is None and weight.dtype == torch.int8 and self.unknown_in_header:
                raise LayerError(
                    f"it has no config, and {HEADER_KEY} lists layers under names that the file does not have, such "
                    f"as {self.unknown_in_header[0][:200]}. There is no telling whether it is rotated"
                )
            if name in self.tools:  # its input scale may be for activations of any type
                keys.pop("input_scale", None)
            self._check_extras(name, keys, config)
            layer = recognise(self._take(keys), config, marker is not None)
            self.result.layers[key] = self._judged(layer, name, moved or listed not in self._spellings(name)[:2])
            unmarked = config is None and name not in self.tools and not {"SCB", "quarot_hadamard"} & keys.keys()
            if unmarked and not turbo and weight.dtype == torch.int8:
                self.bare.append(name)

    def _judged(self, layer: StoredLayer, name: str, misplaced: bool) -> StoredLayer:
        """The layer, with what its place in the file adds to its layout and to stock ComfyUI's reading of it."""
        if name in self.tools:
            return replace(layer, layout=self.tools[name], stock=Stock.MISREADS)
        if isinstance(self.header.get(self._listed_as(name)), str):
            return replace(layer, stock=Stock.REFUSES)
        return replace(layer, stock=max(layer.stock, Stock.MISREADS)) if misplaced else layer

    def _extras(self, name: str, keys: dict[str, str]) -> list[str]:
        """The last words of the layer's tensors that are neither its bias nor among `keys`."""
        return [word for word in self.attached[name] if word not in keys and f"{name}.{word}" in self.tensors]

    def _check_extras(self, name: str, keys: dict[str, str], config: LayerConfig | None) -> None:
        extras = {word: self.tensors[f"{name}.{word}"] for word in self._extras(name, keys)}
        for word in check_extras(extras, described=config is not None and bool(config.format)):
            del self.tensors[f"{name}.{word}"]

    def _is_comfys(self, name: str, config: LayerConfig) -> bool:
        if config.format in (*INT8_FORMATS, *FP8_FORMATS):
            return "num_experts" in config.values or f"{name}.pre_quant_scale" in self.tensors
        if config.format and config.format not in self.host_formats:
            remedy = "update ComfyUI" if config.format in COMFY_FORMATS else "it needs the tool that wrote it"
            raise LayerError(f"its format {config.format[:60]!r} is unknown to this pack and to ComfyUI; {remedy}")
        return bool(config.format)

    def _read_float(self, name: str, keys: dict[str, str], scaled: bool) -> None:
        """A float weight, or codes that are no matrix, such as a convolution's. Those are decoded."""
        key, scales = keys["weight"], {word: part for word, part in keys.items() if word in SCALE_KEYS}
        weight = self.tensors[key]
        for word in self._extras(name, {"weight": key, **scales}):
            if ACTIVATION_RANGE.fullmatch(word) and (scaled or self.tools or len(weight.shape) == 2):
                del self.tensors[f"{name}.{word}"]
            elif changes_codes(word) and len(weight.shape) == 2:
                self.result.stay_float[key] = f"has another quantizer's {word}"
        if not scales:
            return
        if weight.dtype.itemsize == 1:
            self._check_extras(name, {"weight": key, **scales}, None)
        scale = read_scale(self._take(scales))
        if weight.dtype.is_floating_point and (scale == 1).all():
            return
        by_rows = weight.dtype.itemsize == 1 and scale.shape[:1] == weight.shape[:1] == (scale.numel(),)
        if not by_rows and (scale.numel() != 1 or not (scaled or weight.dtype.itemsize == 1)):
            raise LayerError(
                f"it has a scale, but its weight is {weight.dtype} {list(weight.shape)}, not a matrix of codes"
            )
        scale = scale.reshape([-1, *[1] * len(weight.shape)][: len(weight.shape)])
        self.tensors[key] = replace(
            weight, dtype=torch.float32, read=lambda: weight.read().float() * scale, at_hand=None
        )
        self.result.decoded.append(key)

    def _mend_turbodiffusion(self) -> None:
        key = f"{self.prefix}patch_embedding.weight"
        flat = self.tensors.get(key)
        wan = f"{self.prefix}head.modulation" in self.tensors
        if wan and flat is not None and len(flat.shape) == 2 and flat.shape[1] % 4 == 0:
            self.tensors[key] = Entry.of(flat.read().reshape(flat.shape[0], -1, *_WAN_PATCH))
            self.result.stock_opens = False
        if branch := [key for key in self.tensors if is_turbo_branch(key)]:
            self.result.stay_float |= dict.fromkeys(branch, "unused by ComfyUI")
            self.result.warnings.append(
                "The weights of TurboDiffusion's sparse-linear attention (proj_l) are unused: ComfyUI runs "
                "full attention in its place, so results differ from TurboDiffusion's own and attention is no faster."
            )


def _is_float(weight: Entry, keys: dict[str, str], extras: list[str], config: LayerConfig | None) -> bool:
    declared = config.format if config else ""
    scaled = any(word in keys for word in SCALE_KEYS)
    if weight.dtype in _FP8:
        unknown_scale = len(weight.shape) > 1 and any("scale" in word and changes_codes(word) for word in extras)
        return len(weight.shape) != 2 if scaled else not (declared or unknown_scale)
    if weight.dtype == torch.int8 and len(weight.shape) > 2:
        return scaled and config is None and keys.keys() <= {"weight", "weight_scale", "input_scale"}
    if not weight.dtype.is_floating_point:
        return weight.dtype.itemsize > 1 and config is None and len(keys) == 1  # a table of indices
    return config is None or not (declared in INT8_FORMATS or config.rotation)


def _header_configs(file: TensorFile) -> dict[str, Any]:
    if HEADER_KEY not in file.metadata:
        return {}
    try:
        layers = parse_json_object(file.metadata[HEADER_KEY]).get("layers")
    except ValueError as error:
        raise CheckpointError(file.path, f"{HEADER_KEY} in its header {error}") from error
    if not isinstance(layers, dict):
        raise CheckpointError(file.path, f"{HEADER_KEY} in its header has no table of layers")
    return layers
