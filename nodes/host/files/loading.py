"""Loading a model file straight into quantized layers, so that the float model is never in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import comfy.memory_management
import comfy.model_management
import comfy.quant_ops
import comfy.utils
import comfyui_version
import folder_paths
import psutil
import torch

from ....ops.checkpoint.cache import Host, use_cache
from ....ops.checkpoint.container import CheckpointError, Entry, TensorFile
from ....ops.checkpoint.contents import SAMPLING_KEYS, Checkpoint, StoredLayer
from ....ops.checkpoint.damage import check_values
from ....ops.checkpoint.gguf_file import GGUF_SUFFIX, compare_sizes
from ....ops.checkpoint.names import is_turbo_branch
from ....ops.checkpoint.reader import read_checkpoint
from ....ops.checkpoint.shards import open_model
from ....ops.checkpoint.sources import FileWeight, file_conversion, file_source
from ....ops.convert.options import Options
from ....ops.convert.pipeline import Conversion
from ....ops.convert.report import Report
from ....ops.text import examples
from ..copy_tree import clone_onto, copy_tree
from ..linears import describe, float32_notes, linears, loaded_source
from ..patcher import adopt
from ..patching import convert_layers, placement
from ..progress import Progress, conversion_device, may_pin
from .building import build, fill, stock_bytes
from .renaming import find_network


class ModelFile(NamedTuple):
    file: TensorFile
    whole: Checkpoint
    network: Checkpoint


def model_files(folder: str) -> list[str]:
    """What ComfyUI lists in one of its model folders, and the GGUF files there."""
    found = (folder_paths.recursive_search(path, [".git"])[0] for path in folder_paths.get_folder_paths(folder))
    gguf = (name for names in found for name in folder_paths.filter_files_extensions(names, [GGUF_SUFFIX]))
    return sorted({*folder_paths.get_filename_list(folder), *gguf})


def load_model(path: Path | str, options: Options, requantize: bool = False, cache: bool = False) -> tuple[Any, Report]:
    """Float weights are quantized as `options` say. Stored codes are kept, unless `requantize` is set."""
    return load_network(open_model_file(Path(path), requantize), options, requantize, cache)


def load_network(
    source: ModelFile, options: Options, requantize: bool, cache: bool, loaded: Collection[str] = ()
) -> tuple[Any, Report]:
    """`loaded` has the prefixes of the file's other parts that the caller has loaded."""
    network, path = source.network, source.file.path
    rest = (name for name in source.whole.names if not name.startswith((network.prefix, *loaded, *SAMPLING_KEYS)))
    if parts := dict.fromkeys(name.partition(".")[0] for name in rest):
        only = "Not loaded: the file's" if loaded else "Only the diffusion model was loaded, and not the file's"
        network.notes.append(f"{only} {examples(parts)}.")
    patcher, keys = build(network)
    conversion, weights = _plan(network, patcher, keys, options, requantize)
    layers = linears(patcher.model)
    rounded = {keys[layers[name]] for name, plan in conversion.plans.items() if plan.format and not plan.as_stored}
    check_values(network, skip=rounded | network.unused)  # the former are checked as they are quantized
    cache_notes = [use_cache(conversion, source.file, _cache_host(conversion))] if cache else []

    def leave(layer: Any) -> None:
        if (weight := weights.get(layer)) is not None:
            tensor = weight.decoded().read() if isinstance(weight, StoredLayer) else weight.keep()
            fill(layer, tensor.to(patcher.offload_device), patcher.is_dynamic())

    replacements, report = convert_layers(patcher, conversion, leave)
    # A copy, because the model may also hold a layer outside its tree, and would run that with its placeholder.
    patcher = clone_onto(patcher, copy_tree(patcher.model, replacements)[id(patcher.model)])
    pairs: Iterable[tuple[Any, Any]] = replacements.items()  # as on the patch node, a bias counts as it came
    cast = sum(new.bias.nbytes - old.bias.nbytes for old, new in pairs if old.bias is not None)
    report.other_bytes = comfy.model_management.module_size(patcher.model) - report.bytes_after - cast
    compare_sizes(report, network.packed_bytes)
    patcher.cached_patcher_init = load_model, (str(path), options, requantize), 0  # names the file for W8A8Save
    patcher = adopt(patcher, options, report)
    report.notes += float32_notes(patcher, report) + cache_notes
    return patcher, report


def open_model_file(path: Path, requantize: bool) -> ModelFile:
    file = open_model(path)
    if _worth_mapping(file, requantize):
        file = file.mapped_by(_map)
    checkpoint = read_checkpoint(file, comfy.quant_ops.QUANT_ALGOS)
    checkpoint.tensors = {key: entry for key, entry in checkpoint.tensors.items() if not is_turbo_branch(key)}
    return ModelFile(file, checkpoint, find_network(checkpoint))


def _map(path: Path) -> dict[str, torch.Tensor]:
    try:
        return dict(comfy.utils.load_torch_file(str(path)))
    except Exception as error:  # safetensors has an exception type of its own
        raise CheckpointError(path, f"ComfyUI cannot open it ({error})") from error


def _cache_host(conversion: Conversion) -> Host:
    def begin() -> Callable[[], None]:
        conversion_device(conversion.workspace_bytes)
        return Progress(len(conversion.pending)).step

    memory = comfy.model_management
    cancel = memory.throw_exception_if_processing_interrupted
    boot = int(psutil.boot_time()) // 10  # on Windows it wavers by a second
    return Host(comfyui_version.__version__, memory.get_torch_device(), may_pin(), _map, begin, cancel, boot)


def _worth_mapping(file: TensorFile, requantize: bool) -> bool:
    """Whether the model would keep tensors of ComfyUI's mapping, which the system can drop and read again.

    Otherwise a mapping only costs: Windows charges the whole file against the page file.
    """
    if not file.mappable:
        return False
    keeps_any = not requantize and any(entry.dtype.itemsize == 1 for entry in file.entries.values())
    return bool(comfy.memory_management.aimdo_enabled or (keeps_any and not comfy.utils.DISABLE_MMAP))


def _plan(
    network: Checkpoint, patcher: Any, keys: dict[torch.nn.Module, str], options: Options, requantize: bool
) -> tuple[Conversion, dict[torch.nn.Module, FileWeight]]:
    """The conversion, and the weight of each linear layer that ComfyUI has not loaded itself."""
    layers, where = linears(patcher.model), placement(patcher)
    weights: dict[torch.nn.Module, FileWeight] = {}
    sources = []
    for info in describe(patcher.model):
        layer = layers[info.name]
        key = keys.get(layer)
        if key is None:
            obstacle = info.obstacle or "ComfyUI rearranges its weight while loading"
            sources.append(loaded_source(info._replace(obstacle=obstacle), layer, where))
            continue
        weights[layer] = (network.layers.get(key) or network.tensors[key]) if key else _zeros(layer.weight.shape)
        obstacle = info.obstacle or network.stay_float.get(key, "")
        source = file_source(info._replace(obstacle=obstacle), weights[layer], where)
        sources.append(source._replace(nbytes=stock_bytes(layer, weights[layer], patcher.is_dynamic())))
    conversion = file_conversion(network, sources, options, requantize, "Turning on requantize")
    for name, plan in conversion.plans.items():
        if keys.get(layers[name]) == "":
            if plan.format is not None or plan.as_stored:
                raise CheckpointError(network.path, "its weight is missing; is this one shard of several?", name)
            conversion.report.warn(f"{network.path.name} has no weight for {name}, which is left at zero.")
    return conversion, weights


def _zeros(shape: tuple[int, ...]) -> Entry:
    return Entry(torch.bfloat16, tuple(shape), lambda: torch.zeros(shape, dtype=torch.bfloat16))
