"""Finding the network among a file's keys, and giving it ComfyUI's names without losing its scales."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

import comfy.model_detection
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....ops.checkpoint.container import CheckpointError, Entry
from ....ops.checkpoint.contents import Checkpoint, StoredLayer, layer_name
from ....ops.checkpoint.joining import Rows, join
from ....ops.checkpoint.leftovers import unused_warnings
from ....ops.checkpoint.names import network_prefix, shared_prefixes, stock_renames
from ....ops.checkpoint.sources import FileWeight
from .building import MISFIT_ERRORS, detect, shapes_only

# A traced row is numbered _FIRST + weight * _STRIDE + row.
_FIRST, _STRIDE = 1 << 56, 1 << 32


class _ZeroedMemory(TorchFunctionMode):
    """ComfyUI joins weights in an empty tensor. Where one is missing, reused memory would hold another's numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.zero_() if func in (torch.empty, torch.empty_like) else result


def find_network(checkpoint: Checkpoint) -> Checkpoint:
    """The part of the file that ComfyUI detects as a diffusion model, under keys that it loads."""
    names = checkpoint.names
    stock = comfy.model_detection.unet_prefix_from_state_dict(dict.fromkeys(names))
    for prefix in dict.fromkeys([network_prefix(names), stock, *shared_prefixes(names)]):
        network = checkpoint.under(prefix)
        if network.comfy_layers and stock_renames(network.names):
            key, form = next(iter(network.comfy_layers.items()))
            cause = f"ComfyUI cannot load {form} under diffusers names, and this pack cannot decode it"
            raise CheckpointError(checkpoint.path, cause, layer_name(key))
        try:
            found = network if _detected(network) else _from_diffusers(network)
            if found is not None and (found is network or _detected(found)):
                return found
        except KeyError as error:
            raise CheckpointError(
                checkpoint.path, f"tensor {error} is missing; is this one shard of several?"
            ) from error
        except CheckpointError:
            raise
        except MISFIT_ERRORS as error:
            cause = f"a tensor is missing or has a shape that ComfyUI cannot tell the model from ({error})"
            raise CheckpointError(checkpoint.path, cause) from error
    raise CheckpointError(
        checkpoint.path, "ComfyUI detects no diffusion model in it; a newer ComfyUI may know this one"
    )


def _detected(network: Checkpoint) -> bool:
    return detect(shapes_only(network), network.metadata) is not None


def _from_diffusers(network: Checkpoint) -> Checkpoint | None:
    """ComfyUI's own conversion, run on row numbers in place of weights, tells which rows make up each new weight."""
    biases = {key: entry for key, entry in network.tensors.items() if key.endswith(".bias") and len(entry.shape) == 1}
    sources: dict[str, FileWeight] = {**network.matrices(), **biases, **network.layers}
    state = {key: entry.keep() for key, entry in network.tensors.items() if key not in sources}
    for index, (key, source) in enumerate(sources.items()):
        state[key] = (torch.arange(source.shape[0]) + (_FIRST + index * _STRIDE))[:, None]
    with _ZeroedMemory():
        converted = comfy.model_detection.convert_diffusers_mmdit(state, "")
    if converted is None:
        return None
    network.warnings += unused_warnings(network, state)  # the conversion has taken the others out
    result = replace(network, tensors={}, layers={}, stay_float={})
    numbered = list(sources.values())
    for key, tensor in converted.items():
        if tensor.dtype != torch.int64 or tensor.ndim != 2:
            result.tensors[key] = Entry.of(tensor)
            continue
        parts = _runs(tensor[:, 0] - _FIRST, numbered)
        if parts is None:
            raise CheckpointError(network.path, "one of the weights that it is made of is missing", layer_name(key))
        if len({part.source.shape[1:] for part in parts}) > 1:
            raise CheckpointError(network.path, "the weights that it is made of differ in width", layer_name(key))
        joined = join(parts)
        if isinstance(joined, StoredLayer):
            result.layers[key] = joined
            continue
        result.tensors[key] = joined
        if any(isinstance(part.source, StoredLayer) for part in parts):
            result.stay_float[key] = "decoded, since the file stores its parts in different ways"
    return result


def _runs(numbers: Tensor, sources: list[FileWeight]) -> list[Rows] | None:
    starts = [0, *(numbers.diff().ne(1).nonzero().flatten() + 1).tolist(), len(numbers)]
    runs = []
    for begin, end in pairwise(starts):
        index, row = divmod(int(numbers[begin]), _STRIDE)
        if not 0 <= index < len(sources) or row + end - begin > sources[index].shape[0]:
            return None
        runs.append(Rows(sources[index], row, row + end - begin))
    return runs
