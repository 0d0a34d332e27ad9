"""Writing a quantized model with its LoRAs merged in, a layer at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import comfy.model_base
import comfy.utils
import folder_paths
import torch
from comfy_kitchen.tensor import QuantizedTensor

from ....ops.checkpoint.container import CheckpointError, open_tensor_file
from ....ops.checkpoint.saving import Saved, save_model
from ....ops.weights import LowRank, QuantWeight
from ..copy_tree import make_pristine
from ..layer import QLinear, quantized_layers
from ..lora.branches import side_branch, sort_patches
from ..lora.merging import baked_weight
from ..patcher import source_recipe
from ..progress import Progress

_NETWORK = "diffusion_model."


def output_path(filename_prefix: str) -> Path:
    """The next free name under ComfyUI's output folder, numbered as its own save nodes do."""
    root = folder_paths.get_output_directory()
    prefix = filename_prefix.strip().replace("\\", "/")
    if not prefix or not Path(root, prefix + "_").resolve().is_relative_to(Path(root).resolve()):
        raise ValueError(f"W8A8: filename_prefix must be a name inside the output folder, not {filename_prefix!r}.")
    folder, name, counter, *_ = folder_paths.get_save_image_path(prefix, root)
    return Path(folder, f"{name}_{counter:05}_.safetensors")


def save_patcher(patcher: Any, path: Path) -> tuple[Saved, list[str]]:
    """The file, and warnings. The model is unloaded, and otherwise left as it is."""
    quantized = quantized_layers(patcher.model.diffusion_model)
    if not quantized:
        raise ValueError("W8A8: this model has no W8A8 layers to save. Pass it through W8A8Patch or W8A8Loader first.")
    if patcher.injections or patcher.weight_wrapper_patches:
        raise ValueError(
            "W8A8: this model has a patch that acts only while it runs, such as a bypass LoRA, and a file cannot hold "
            "it. Use the plain LoRA loader on the way to W8A8Save."
        )
    metadata, warnings = _source_metadata(patcher)
    make_pristine(patcher)
    state = _state(patcher, quantized)
    # ComfyUI adds the key prefix that this architecture is found under, and any tensors beside the network.
    state = patcher.model.state_dict_for_saving(state)
    layers = {key: partial(_baked, patcher, item) for key, item in state.items() if isinstance(item, _Layer)}
    tensors = {key: item if callable(item) else item.detach for key, item in state.items() if key not in layers}
    saved = save_model(path, tensors, layers, metadata, step=Progress(len(state)).step)
    return saved, warnings


class _Layer(str):
    """The name of a quantized layer, as a value in a state dict."""


def _state(patcher: Any, quantized: dict[str, QLinear]) -> dict[str, Any]:
    """The network's state dict, with a function or a `_Layer` for each value that takes work to make."""
    network = patcher.model.diffusion_model
    state: dict[str, Any] = dict(network.state_dict())
    for name, layer in quantized.items():
        for key in layer.weight.state_dict(f"{name}.weight"):
            del state[key]
        state[f"{name}.weight"] = _Layer(_NETWORK + name)
    patched = lru_cache(maxsize=1)(partial(_patched, patcher))  # the parts of one weight are written in a row
    for key in [key for key in state if _NETWORK + key in patcher.patches and not isinstance(state[key], _Layer)]:
        for part in _parts(key, comfy.utils.get_attr(network, key)):
            state[part] = partial(lambda key, part: patched(key)[part], key, part)
    # Inside the prefix, where a diffusion model loader still sees them.
    if patcher.model.model_type == comfy.model_base.ModelType.V_PREDICTION and isinstance(
        patcher.model, comfy.model_base.SDXL
    ):
        zero_snr = getattr(patcher.model.model_sampling, "zsnr", False)
        state |= dict.fromkeys(("v_pred", "ztsnr") if zero_snr else ("v_pred",), torch.empty(0))
    return state


def _parts(key: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """A weight in one of ComfyUI's other quantized formats is several tensors."""
    return weight.state_dict(key) if isinstance(weight, QuantizedTensor) else {key: weight}  # type: ignore[no-any-return]


def _patched(patcher: Any, key: str) -> dict[str, torch.Tensor]:
    return _parts(key, patcher.patch_weight_to_device(_NETWORK + key, patcher.load_device, return_weight=True))


def _baked(patcher: Any, name: str) -> QuantWeight:
    layer, key = comfy.utils.get_attr(patcher.model, name), f"{name}.weight"
    weight: QuantWeight = layer.quant
    patches = sort_patches(patcher.model, {key: patcher.patches.get(key, ())})
    if not (patches.side or patches.merged):
        return weight
    if patches.merged or not weight.format.sparse:
        return baked_weight(patcher, name)
    # Merging would undo the pruning, so plain LoRAs join the layer's low-rank correction.
    branch = side_branch(layer, patches.side[key], weight.codes.device)
    if weight.down is not None and weight.up is not None:
        branch = branch.stacked(LowRank(weight.down, weight.up))
    return replace(weight, down=branch.down, up=branch.up)


def _source_metadata(patcher: Any) -> tuple[dict[str, str], list[str]]:
    """The header of the file that the model came from. ComfyUI needs it to detect some models, such as LTX-2."""
    recipe = source_recipe(patcher)
    source = recipe[1][0] if recipe and recipe[1] else None
    cause = "its loader does not say which file that was"
    if isinstance(source, str | Path):
        try:
            return open_tensor_file(source).metadata, []
        except CheckpointError as error:
            cause = str(error)
    return {}, [f"The header metadata of the model's source was not copied: {cause}."]
