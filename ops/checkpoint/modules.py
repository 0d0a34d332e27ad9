"""Saving and loading a plain PyTorch model, in the layout that `w8a8 convert` writes."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..convert.layers import LayerInfo, Placement
from ..convert.model import check_module, module_bytes
from ..convert.options import Options, idle_options
from ..convert.report import Report
from ..convert.torch_layers import LinearTree
from ..linear import QuantLinear
from ..text import examples
from .container import CheckpointError
from .contents import Checkpoint, Stock, StoredLayer, layer_name
from .damage import check_values, value_fault
from .names import GUARD_PREFIX, network_prefix, stock_renames
from .reader import read_checkpoint
from .saving import save_model
from .shards import open_model
from .sources import FileWeight, file_conversion, file_source
from .stock import model_kind


def save_quantized(module: nn.Module, path: Path | str, *, overwrite: bool = False) -> None:
    """Write the module's tensors as one safetensors file, which appears only once it is whole."""
    check_module(module, "save_quantized")
    layers = {name: m for name, m in module.named_modules(remove_duplicate=False) if isinstance(m, QuantLinear)}
    if not layers or "" in layers:
        raise ValueError("save_quantized takes a module that holds quantized layers. Call quantize_model first.")
    state = module.state_dict()
    for name, layer in layers.items():
        if layer.side is not None:
            raise ValueError(f"Layer {name!r} has a LoRA in its `side`, which the file cannot hold. Set it to None.")
        for field in (*layer._buffers, "format", "weight"):
            del state[f"{name}.{field}"]
    if unfit := [key for key, value in state.items() if not isinstance(value, Tensor) or value.is_meta]:
        raise ValueError(f"The module cannot be saved: {examples(unfit)} hold no tensor data.")
    shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    shapes |= {f"{name}.weight": (layer.out_features, layer.in_features) for name, layer in layers.items()}
    prefix = GUARD_PREFIX if stock_renames(shapes) or model_kind(shapes).quantized == Stock.MISREADS else ""
    tensors = {prefix + key: tensor.detach for key, tensor in state.items()}
    weights = {f"{prefix}{name}.weight": partial(layer.quant_weight.to, "cpu") for name, layer in layers.items()}
    save_model(Path(path), tensors, weights, {}, overwrite=overwrite)


def load_quantized(module: nn.Module, path: Path | str, *, requantize: bool = False, **options: Any) -> Report:
    """Fill a float or meta module from a file, in place. If anything raises, the module is as it was.

    Stored codes are kept unless `requantize` is set; a float file is quantized a layer at a time, as `options` say.
    Tensors take the dtype and device that the module has for them, with the CPU in place of the meta device.
    """
    chosen = Options.of(**options)
    check_module(module, "load_quantized")
    if any(isinstance(part, QuantLinear) for part in module.modules()):
        raise ValueError("load_quantized takes a float module, or one on the meta device. This one is quantized.")
    state = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    _check_fillable(module, state)
    network = _matching_part(read_checkpoint(open_model(path), host_formats=()), state)
    in_file: dict[str, FileWeight] = {**network.tensors, **network.layers}
    found = _find_weights(network.path, in_file, state)

    check_values(network, skip=network.tensors)  # the FP8 codes; the rest is checked as it is read

    tree, sources = LinearTree(module), []
    for name, layer in tree.layers.items():
        if (key := f"{name}.weight") in found:
            home, obstacle = _home(layer.weight), tree.obstacle(name) or network.stay_float.get(key, "")
            info = LayerInfo(name, layer.out_features, layer.in_features, obstacle)
            sources.append(file_source(info, found[key], Placement(home, (home, layer.weight.dtype))))
    conversion = file_conversion(network, sources, chosen, requantize, "requantize=True")
    conversion.report.warnings += idle_options(chosen, options)
    if unused := sorted(in_file.keys() - state.keys()):
        conversion.report.warn(f"The module has no place for {len(unused)} of the file's tensors: {examples(unused)}.")

    quantized = [name for name, plan in conversion.plans.items() if plan.format is not None]
    replaced = {id(tree.layers[name].weight) for name in quantized}
    kept = {id(tensor): key for key, tensor in state.items() if id(tensor) not in replaced}  # tied ones are read once
    values = {identity: _read(network.path, key, found[key], state[key]) for identity, key in kept.items()}
    replacements: dict[str, nn.Module] = {
        name: QuantLinear._replacing(tree.layers[name], values.get(id(tree.layers[name].bias)), conversion, name)
        for name in quantized
    }
    module.load_state_dict({key: values[id(t)] for key, t in state.items() if id(t) in values}, False, assign=True)
    tree.replace(replacements)
    report = conversion.finish(lambda name: tree.layers[name].weight.nbytes)
    report.other_bytes = module_bytes(module) - report.bytes_after
    report.log_warnings()
    return report


def _check_fillable(module: nn.Module, state: dict[str, Tensor]) -> None:
    saved = set(map(id, state.values()))
    empty = [
        f"{path}.{name}".lstrip(".")
        for path, part in module.named_modules()
        for name, value in (part._buffers | vars(part)).items()
        if isinstance(value, Tensor) and value.is_meta and id(value) not in saved
    ]
    if empty:
        raise ValueError(
            f"The module computes {examples(empty)} when it is built, and no file holds that. Build it under "
            "accelerate.init_empty_weights(), which puts only parameters on the meta device."
        )


def _matching_part(checkpoint: Checkpoint, state: dict[str, Tensor]) -> Checkpoint:
    parts = map(checkpoint.under, ("", GUARD_PREFIX, network_prefix(checkpoint.names)))
    return max(parts, key=lambda part: len(state.keys() & part.names))


def _find_weights(path: Path, in_file: dict[str, FileWeight], state: dict[str, Tensor]) -> dict[str, FileWeight]:
    """The file's weight for each key of `state`. A file may hold tied tensors under only one of their names."""
    names = defaultdict(list)
    for key, tensor in state.items():
        names[id(tensor)].append(key)
    found = {key: in_file[name] for key, tensor in state.items() for name in names[id(tensor)][::-1] if name in in_file}
    if missing := [key for key in state if key not in found]:
        raise CheckpointError(path, f"it lacks {len(missing)} of the module's tensors: {examples(missing)}")
    for key, weight in found.items():
        if tuple(weight.shape) != state[key].shape:
            cause = f"it is {list(weight.shape)} in the file and {list(state[key].shape)} in the module"
            raise CheckpointError(path, cause, layer_name(key))
    return found


def _home(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def _read(path: Path, key: str, weight: FileWeight, like: Tensor) -> Tensor:
    tensor = (weight.decoded() if isinstance(weight, StoredLayer) else weight).read()
    if fault := value_fault(key, tensor):
        raise CheckpointError(path, fault)
    tensor = tensor.to(_home(like), like.dtype)
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor
