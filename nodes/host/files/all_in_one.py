"""Loading a checkpoint that holds a network, its text encoders and a VAE. ComfyUI builds the last two."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.sd
import folder_paths
import torch
from torch import Tensor

from ....ops.checkpoint.container import CheckpointError
from ....ops.checkpoint.contents import Stock
from ....ops.checkpoint.damage import value_fault
from ....ops.checkpoint.stock import encoders_verdict
from ....ops.convert.options import Options
from ....ops.convert.report import Report
from ....ops.text import examples
from .building import MISFIT_ERRORS, shapes_only
from .loading import ModelFile, load_network, open_model_file

_NETWORK = "model.diffusion_model."
_SGM_ENCODERS = "conditioner.embedders."  # of SD2 and SDXL, whose configs do not list it


def load_checkpoint(
    path: Path | str, options: Options, requantize: bool = False, cache: bool = False
) -> tuple[Any, Any, Any, Report]:
    """The model, the CLIP, the VAE and the report. Like ComfyUI, it gives None for a CLIP that the file lacks."""
    source = open_model_file(Path(path), requantize)
    clip, vae, loaded = _load_parts(source)  # first, because it is quick and may fail
    model, report = load_network(source, options, requantize, cache, loaded)
    return model, clip, vae, report


def _load_parts(source: ModelFile, clip: bool = True, vae: bool = True, **how: bool) -> tuple[Any, Any, list[str]]:
    """The CLIP, the VAE and the prefixes of their keys. What the user should know goes into the network's warnings."""
    network, path = source.network, source.file.path
    shapes = {_NETWORK + key: tensor for key, tensor in shapes_only(network).items()}
    config = comfy.model_detection.model_config_from_unet(shapes, _NETWORK, metadata=network.metadata)
    encoder, autoencoder, loaded = None, None, []
    if config is not None and network.prefix:
        state, metadata = _other_tensors(source, tuple(config.vae_key_prefix))
        prefixes = (*config.vae_key_prefix, *config.text_encoder_key_prefix, _SGM_ENCODERS)
        if bad := [key for key, tensor in state.items() if key.startswith(prefixes) and value_fault(key, tensor)]:
            network.warnings.append(f"{path.name} has NaN or infinite values in {examples(bad)}.")
        try:
            _, encoder, autoencoder, *_ = comfy.sd.load_state_dict_guess_config(
                state | shapes,
                output_vae=vae,
                output_clip=clip,
                output_model=False,
                embedding_directory=folder_paths.get_folder_paths("embeddings"),
                metadata=metadata,
                **how,
            )
        except MISFIT_ERRORS as error:
            raise CheckpointError(path, f"ComfyUI cannot load its text encoder or VAE ({error})") from error
    # ComfyUI builds a part again for hooks and for other GPUs.
    if encoder is None:
        network.notes.append("The file has no text encoder that ComfyUI loads, so the CLIP output is empty.")
    else:
        encoder.patcher.cached_patcher_init = _reload, (str(path), True)
        loaded += [*config.text_encoder_key_prefix, _SGM_ENCODERS]
    if getattr(autoencoder, "first_stage_model", None) is None:
        network.notes.append("The file has no VAE that ComfyUI loads, so the VAE output is empty.")
    else:
        autoencoder.patcher.cached_patcher_init = _reload, (str(path), False)  # type: ignore[union-attr]
        loaded += config.vae_key_prefix
    return encoder, autoencoder or comfy.sd.VAE(sd={}), loaded  # an empty VAE explains itself when it is used


def _other_tensors(source: ModelFile, vae_prefixes: tuple[str, ...]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """All but the network, and the header: as stored if ComfyUI reads that rightly, else with its layers decoded."""
    file, whole, network = source
    coded = [key for key in (*whole.layers, *whole.decoded) if not key.startswith(network.prefix)]
    in_encoders = all(key in whole.layers and not key.startswith(vae_prefixes) for key in coded)
    if in_encoders and encoders_verdict(whole) == Stock.OPENS:
        entries, metadata = file.entries, file.metadata
    else:
        layers = {key: layer.decoded().to(torch.float16) for key, layer in whole.layers.items()}
        entries, metadata = whole.tensors | layers, whole.metadata
        network.notes.append(f"{len(coded)} layers of the text encoder or VAE were decoded: ComfyUI cannot read them.")
    return {key: entry.keep() for key, entry in entries.items() if not key.startswith(network.prefix)}, dict(metadata)


def _reload(path: str, is_clip: bool, disable_dynamic: bool = False) -> Any:
    clip, vae, _ = _load_parts(
        open_model_file(Path(path), False), is_clip, not is_clip, disable_dynamic=disable_dynamic
    )
    return (clip if is_clip else vae).patcher
