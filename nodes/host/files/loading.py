"""Loading a model file straight into quantized layers, so that the float model is never in memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.quant_ops
import comfy.utils
import torch

from ....ops.checkpoint.container import CheckpointError, Entry, TensorFile, open_tensor_file
from ....ops.checkpoint.contents import Checkpoint, StoredLayer, layer_name
from ....ops.checkpoint.names import is_turbo_branch
from ....ops.checkpoint.reader import read_checkpoint
from ....ops.checkpoint.sources import Source, explain_kept, keeps_codes, quantized_weight, settle
from ....ops.convert.options import Options
from ....ops.convert.policy import LayerPlan, plan_layers
from ....ops.convert.report import Report
from ..copy_tree import clone_onto, copy_tree
from ..layer import QLinear
from ..linears import describe, linears, weight_bytes
from ..patcher import adopt
from ..patching import compute_dtype
from ..progress import Progress, conversion_device
from .building import build, fill, stand_in
from .renaming import find_network


def load_model(path: Path | str, options: Options, requantize: bool = False) -> tuple[Any, Report]:
    """Float weights are quantized as `options` say. Stored codes are kept, unless `requantize` is set."""
    network = _open(Path(path), requantize)
    patcher, keys, decoded = build(network)
    layers = linears(patcher.model)
    report = Report(warnings=list(network.warnings))
    if decoded:
        names = ", ".join(map(layer_name, decoded[:3]))
        report.notes.append(f"{len(decoded)} quantized tensors are no linear layer's, and were decoded: {names}.")
    jobs = _plan(network, patcher.model, keys, options, requantize, report)

    converted = (plan for plan, source in jobs if source is not None and not keeps_codes(source, plan, requantize))
    device, dtype = conversion_device(converted, options), compute_dtype(patcher)
    progress = Progress(len(jobs))
    replacements = {}
    for plan, source in jobs:
        progress.step()
        layer = layers[plan.name]
        if source is None or plan.format is None:
            if source is not None:
                weight = source.decoded().read() if isinstance(source, StoredLayer) else source.keep()
                fill(layer, weight.to(patcher.offload_device), patcher.is_dynamic())
            report.add_float(plan, weight_bytes(layer))
            continue
        quant = quantized_weight(network, source, plan, options, requantize, device, report).to(patcher.offload_device)
        replacements[layer] = new = QLinear(plan.name, quant, layer.bias, dtype, plan.backend, options.situ)
        report.add_quantized(new.runner, quant, source.nbytes, patcher.load_device, plan.reason)
    # A copy, because the model may also hold a layer outside its tree, and would run that with its stand-in.
    patcher = clone_onto(patcher, copy_tree(patcher.model, replacements)[id(patcher.model)])
    report.other_bytes = comfy.model_management.module_size(patcher.model) - report.bytes_after
    patcher.cached_patcher_init = load_model, (str(path), options, requantize), 0  # names the file for W8A8Save
    return adopt(patcher, options, report), report


def _open(path: Path, requantize: bool) -> Checkpoint:
    file = open_tensor_file(path)
    if _worth_mapping(file, requantize):
        try:
            file = file.mapped_as(comfy.utils.load_torch_file(str(path)))
        except Exception as error:  # safetensors has an exception type of its own
            raise CheckpointError(path, f"ComfyUI cannot open it ({error})") from error
    checkpoint = read_checkpoint(file, comfy.quant_ops.QUANT_ALGOS)
    checkpoint.tensors = {key: entry for key, entry in checkpoint.tensors.items() if not is_turbo_branch(key)}
    return find_network(checkpoint)


def _worth_mapping(file: TensorFile, requantize: bool) -> bool:
    """Whether the model would keep tensors of ComfyUI's mapping, which the system can drop and read again.

    Otherwise a mapping only costs: Windows charges the whole file against the page file.
    """
    if file.pickled or file.path.suffix.lower() not in (".safetensors", ".sft"):
        return False
    keeps_any = not requantize and any(entry.dtype.itemsize == 1 for entry in file.entries.values())
    return bool(comfy.memory_management.aimdo_enabled or (keeps_any and not comfy.utils.DISABLE_MMAP))


def _plan(
    network: Checkpoint,
    model: torch.nn.Module,
    keys: dict[torch.nn.Module, str],
    options: Options,
    requantize: bool,
    report: Report,
) -> list[tuple[LayerPlan, Source | None]]:
    """Each linear layer's plan and source. The source is None where ComfyUI has loaded the weight itself."""
    layers = linears(model)
    infos = [
        info._replace(obstacle=info.obstacle or _obstacle(network, keys.get(layers[info.name])))
        for info in describe(model)
    ]
    plans, warnings = plan_layers(infos, options)
    report.warnings += warnings
    jobs: list[tuple[LayerPlan, Source | None]] = []
    for info, plan in zip(infos, plans, strict=True):
        key = keys.get(layers[plan.name])
        if key is None:
            jobs.append((plan, None))
        elif not key:
            if plan.format is not None:
                raise CheckpointError(network.path, "its weight is missing; is this one shard of several?", plan.name)
            report.warn(f"The file has no weight for {plan.name}, which is left at zero.")
            jobs.append((plan, Entry.of(stand_in((plan.out_features, plan.in_features)).contiguous())))
        else:
            source = network.layers.get(key) or network.tensors[key]
            jobs.append((plan if info.obstacle else settle(network, source, plan, options, requantize), source))
    if not requantize:
        explain_kept((plan for plan, _ in jobs), options, "Turning on requantize", report)
    return jobs


def _obstacle(network: Checkpoint, key: str | None) -> str:
    return "ComfyUI rearranges its weight while loading" if key is None else network.fixed.get(key, "")
