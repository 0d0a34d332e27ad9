"""Writing a quantized model with its LoRAs merged in, a layer at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import comfy.model_base
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor

from ....ops.checkpoint.container import CheckpointError
from ....ops.checkpoint.saving import Saved, save_model
from ....ops.checkpoint.shards import open_model
from ....ops.weights import LowRank, QuantWeight
from ..copy_tree import make_pristine
from ..exporting import REARRANGED_ON_SAVING
from ..layer import QLinear, quantized_layers
from ..lora.branches import side_branch, sort_patches
from ..lora.merging import baked_weight
from ..patcher import source_recipe
from ..progress import Progress

_NETWORK = "diffusion_model."


def save_patcher(patcher: Any, path: Path, clip: Any = None, vae: Any = None) -> tuple[Saved, list[str]]:
    """The file, and warnings. The model is unloaded, and otherwise left as it is."""
    quantized = quantized_layers(patcher.model.diffusion_model)
    if not quantized:
        raise ValueError("W8A8: this model has no W8A8 layers to save. Pass it through W8A8 Patch Model first.")
    if patcher.injections or patcher.weight_wrapper_patches:
        raise ValueError(
            "W8A8: this model has a patch that acts only while it runs, such as a bypass LoRA, and a file cannot hold "
            "it. Use the plain LoRA loader on the way to W8A8 Save Model."
        )
    metadata, warnings = _source_metadata(patcher)
    make_pristine(patcher)
    clip_state, vae_state = clip and _clip_state(clip), vae and _vae_state(vae)
    if clip and quantized_layers(clip.patcher.model):
        warnings.append("The text encoder was saved in float16. Use W8A8 Patch Text Encoder again after loading.")
    # The marks go inside the prefix for a diffusion model loader, and beside it for a checkpoint loader.
    marks = _sampling_marks(patcher.model)
    state = _state(patcher, quantized) | marks
    # ComfyUI adds the key prefix that this architecture is found under, and any tensors beside the network.
    state = patcher.model.state_dict_for_saving(state, clip_state_dict=clip_state, vae_state_dict=vae_state) | marks
    layers = {key: partial(_baked, patcher, item) for key, item in state.items() if isinstance(item, _Layer)}
    tensors = {key: item if callable(item) else item.detach for key, item in state.items() if key not in layers}
    saved = save_model(path, tensors, layers, metadata, step=Progress(len(state)).step)
    return replace(saved, loader="W8A8 Load Checkpoint") if clip or vae else saved, warnings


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
    return state


def _sampling_marks(model: Any) -> dict[str, torch.Tensor]:
    """The keys by which ComfyUI tells what an SDXL model predicts."""
    if not isinstance(model, comfy.model_base.SDXL):
        return {}
    kinds, sampling = comfy.model_base.ModelType, model.model_sampling
    if model.model_type == kinds.V_PREDICTION:
        return dict.fromkeys(("v_pred", "ztsnr") if getattr(sampling, "zsnr", False) else ("v_pred",), torch.empty(0))
    if model.model_type == kinds.V_PREDICTION_EDM:
        return {"edm_vpred.sigma_max": sampling.sigma_max, "edm_vpred.sigma_min": sampling.sigma_min}
    if model.model_type == kinds.EDM:
        return {"edm_mean": model.latent_format.latents_mean, "edm_std": model.latent_format.latents_std}
    return {}


def _clip_state(clip: Any) -> dict[str, Any]:
    """With its LoRAs, and with a function for each tensor that ComfyUI only renames. W8A8 layers are decoded."""
    clip.load_model()  # which patches the tensors that ComfyUI does not patch on request
    ours = {f"{name}.weight" for name in quantized_layers(clip.patcher.model)}

    def read(key: str, lazy: torch.Tensor) -> torch.Tensor:
        return lazy.to("cpu").half() if key in ours else lazy.to("cpu")

    state = clip.state_dict_for_saving().items()
    return {key: read(key, t) if REARRANGED_ON_SAVING.search(key) else partial(read, key, t) for key, t in state}


def _vae_state(vae: Any) -> dict[str, Any]:
    vae.throw_exception_if_invalid()
    return dict(vae.get_sd())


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
            return open_model(source).metadata, []
        except CheckpointError as error:
            cause = str(error)
    return {}, [f"The header metadata of the model's source was not copied: {cause}."]
