"""Converting a file to a file, a layer at a time. With no model to ask, linear layers are known by name and shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..convert.options import Options
from ..convert.policy import LayerInfo, LayerPlan, plan_layers
from ..convert.report import LayerRecord, Report
from ..weights import QuantWeight
from .container import CheckpointError, open_tensor_file
from .contents import Checkpoint, StoredLayer, layer_name
from .names import GUARD_PREFIX, network_prefix, stock_finds, stock_renames
from .reader import read_checkpoint
from .saving import Saved, save_model
from .sources import Source, explain_kept, quantized_weight, settle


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
    checkpoint = read_checkpoint(open_tensor_file(source))
    if target.exists() and target.samefile(source):
        raise CheckpointError(target, "is the source itself; give the result another name")
    prefix = network_prefix(checkpoint.names)
    plans, report = _plan(checkpoint.under(prefix), options, requantize)
    if not checkpoint.layers and not any(plan.format for plan in plans.values()):
        reasons = Counter(plan.reason for plan in plans.values())
        lines = [*report.warnings, *(f"{count:>5} {reason}" for reason, count in reasons.items()), *report.notes]
        raise CheckpointError(source, "\n".join(["it has no layer to quantize, so nothing was written.", *lines]))

    def make(origin: Source, plan: LayerPlan) -> QuantWeight:
        weight = quantized_weight(checkpoint, origin, plan, options, requantize, device or torch.device("cpu"), report)
        fmt = weight.format
        sizes = fmt.out_features, fmt.in_features, origin.nbytes, weight.nbytes
        report.layers.append(LayerRecord(plan.name, fmt.scheme, "", plan.reason, *sizes, fmt.sparse))
        return weight

    tensors: dict[str, Callable[[], Tensor]] = {key: entry.read for key, entry in checkpoint.tensors.items()}
    layers: dict[str, Callable[[], QuantWeight]] = {key: layer.load for key, layer in checkpoint.layers.items()}
    for name, plan in plans.items():
        key = prefix + name
        origin = checkpoint.layers.get(key) or checkpoint.tensors[key]
        if plan.format is not None:
            tensors.pop(key, None)
            layers[key] = partial(make, origin, plan)
        elif isinstance(origin, StoredLayer):
            del layers[key]
            tensors[key] = origin.decoded().read
            report.add_float(plan, origin.decoded().nbytes)
        else:
            report.add_float(plan, origin.nbytes)

    guarded = stock_renames(checkpoint.under(prefix).names)
    new_prefix = GUARD_PREFIX if guarded else prefix if stock_finds(prefix) else ""

    def rename(key: str) -> str:
        return new_prefix + key.removeprefix(prefix) if key.startswith(prefix) else key

    if guarded:
        report.warn(
            "This model has diffusers names, and stock ComfyUI drops the scales when it renames those. "
            "For a file that it opens, pass the model through W8A8Loader and W8A8Save."
        )
    saved = save_model(
        target,
        {rename(key): read for key, read in tensors.items()},
        {rename(key): read for key, read in layers.items()},
        checkpoint.metadata,
        overwrite=overwrite,
        step=progress(len(tensors) + len(layers)),
    )
    everything: list[Source] = [*checkpoint.tensors.values(), *checkpoint.layers.values()]
    planned = {prefix + name for name in plans}
    report.other_bytes = sum(
        item.nbytes for key, item in zip(checkpoint.names, everything, strict=True) if key not in planned
    )
    return replace(saved, own_layers=len(layers)) if guarded else saved, report


def _plan(network: Checkpoint, options: Options, requantize: bool) -> tuple[dict[str, LayerPlan], Report]:
    sources: dict[str, Source] = {**network.matrices(), **network.layers}
    infos = [
        LayerInfo(layer_name(key), source.shape[0], source.shape[1], network.fixed.get(key, ""))
        for key, source in sources.items()
    ]
    try:
        plans, warnings = plan_layers(infos, options)
    except ValueError as error:  # such as another model's calibration
        raise CheckpointError(network.path, str(error)) from error
    report = Report(warnings=network.warnings + warnings)
    pairs = zip(sources.items(), plans, strict=True)
    settled = {key: settle(network, source, plan, options, requantize) for (key, source), plan in pairs}
    if not requantize:
        explain_kept(settled.values(), options, "--requantize", report)
    if network.foreign:
        report.notes.append(f"{len(network.foreign)} layers in formats of ComfyUI's own stay as they are.")
    return settled, report
