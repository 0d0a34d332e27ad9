"""Converting a file to a file, a layer at a time. With no model to ask, linear layers are known by name and shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..convert.layers import LayerInfo, Placement
from ..convert.options import Options, idle_options
from ..convert.report import Report
from ..weights import QuantWeight
from .container import CheckpointError
from .contents import Stock, StoredLayer, layer_name
from .gguf_file import compare_sizes
from .leftovers import extras_warnings
from .names import GUARD_PREFIX, network_prefix, stock_finds, stock_renames
from .reader import read_checkpoint
from .saving import Saved, save_model
from .shards import SHARD_NAME, open_model
from .sources import FileWeight, file_conversion, file_source
from .stock import model_kind
from .writer import check_target


def convert_file(
    source: Path,
    target: Path,
    options: Options,
    *,
    requantize: bool = False,
    overwrite: bool = False,
    device: torch.device | None = None,
    progress: Callable[[int], Callable[[], object]] = lambda total: lambda: None,
) -> tuple[Saved, Report]:
    """`progress(total)` returns what to call at each step. Of an all-in-one file only the network is quantized."""
    check_target(target, overwrite)
    if SHARD_NAME.fullmatch(target.name):
        raise CheckpointError(target, "is named like one shard, but would hold the whole model; give it another name")
    file = open_model(source)
    checkpoint = read_checkpoint(file)
    if target.exists() and any(map(target.samefile, file.stamps)):
        raise CheckpointError(target, "is the source itself; give the result another name")
    prefix = network_prefix(checkpoint.names)
    network, placement = checkpoint.under(prefix), Placement(torch.device("cpu"))
    weights: dict[str, FileWeight] = {**network.matrices(), **network.layers}
    sources = [
        file_source(LayerInfo(layer_name(key), w.shape[0], w.shape[1], network.stay_float.get(key, "")), w, placement)
        for key, w in weights.items()
    ]
    conversion = file_conversion(network, sources, options, requantize, "--requantize")
    plans, report = conversion.plans, conversion.report
    report.warnings += idle_options(options)
    if network.comfy_layers:
        report.notes.append(f"{len(network.comfy_layers)} layers in formats of ComfyUI's own stay as they are.")
    if not checkpoint.layers and not any(plan.format for plan in plans.values()):
        reasons = Counter(plan.reason for plan in plans.values())
        lines = [*report.warnings, *(f"{count:>5} {reason}" for reason, count in reasons.items()), *report.notes]
        raise CheckpointError(source, "it has no layer to quantize, so nothing was written.", details=lines)

    entries = {key: entry.to(torch.float16) if entry.packing else entry for key, entry in checkpoint.tensors.items()}
    tensors: dict[str, Callable[[], Tensor]] = {key: entry.read for key, entry in entries.items()}
    layers: dict[str, Callable[[], QuantWeight]] = {key: layer.load for key, layer in checkpoint.layers.items()}
    floats = {}
    for (key, weight), (name, plan) in zip(weights.items(), plans.items(), strict=True):
        if plan.format is not None:
            tensors.pop(prefix + key, None)
            layers[prefix + key] = partial(conversion.weight, name, device)
        else:
            layers.pop(prefix + key, None)
            floats[name] = weight.decoded() if isinstance(weight, StoredLayer) else entries[prefix + key]
            tensors[prefix + key] = floats[name].read

    kind = model_kind(checkpoint.shapes)
    if layers and kind.quantized == Stock.MISREADS:
        cause = f"this is {kind.name}, and ComfyUI would load it into noise if it were quantized"
        raise CheckpointError(source, f"{cause}, so nothing was written. {kind.remedy}.")
    report.warnings += extras_warnings(tensors, layers)
    guarded = stock_renames(network.names)
    new_prefix = GUARD_PREFIX if guarded else prefix if stock_finds(prefix) else ""

    def rename(key: str) -> str:
        return new_prefix + key.removeprefix(prefix) if key.startswith(prefix) else key

    if guarded:
        report.warn(
            "This model has diffusers names, and stock ComfyUI drops the scales when it renames those. "
            "For a file that it opens, pass the model through W8A8 Load Diffusion Model and W8A8 Save Model."
        )
    with conversion.reading_ahead(device or placement.home):
        saved = save_model(
            target,
            {rename(key): read for key, read in tensors.items()},
            {rename(key): read for key, read in layers.items()},
            checkpoint.metadata,
            overwrite=overwrite,
            step=progress(len(tensors) + len(layers)),
        )
    conversion.finish(lambda name: floats[name].nbytes)
    everything: dict[str, FileWeight] = {**entries, **checkpoint.layers}
    linear = {prefix + key for key in weights}
    report.other_bytes = sum(item.nbytes for key, item in everything.items() if key not in linear)
    compare_sizes(report, checkpoint.packed_bytes)
    return replace(saved, kind=kind, pack_layers=len(layers) if guarded else saved.pack_layers), report
