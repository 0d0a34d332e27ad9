"""Finding out whether one of ComfyUI's own loaders has misread the file that a model came from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.quant_ops
import comfy.sd

from ....ops.checkpoint.container import SAFETENSORS_SUFFIXES, CheckpointError
from ....ops.checkpoint.contents import Stock
from ....ops.checkpoint.reader import read_checkpoint
from ....ops.checkpoint.shards import open_model
from ....ops.checkpoint.stock import encoders_verdict, model_kind, verdict


def source_warnings(patcher: Any) -> list[str]:
    """Empty for a model from another pack's loader, which may read what ComfyUI cannot."""
    load, arguments, *_ = patcher.cached_patcher_init or (None, [])
    if getattr(load, "__module__", None) != comfy.sd.__name__:
        return []
    if any(isinstance(argument, dict) and argument.get("custom_operations") for argument in arguments):
        return []
    several = isinstance(arguments[0], list | tuple)  # the files of a text encoder loader
    beside_network = not several and not hasattr(patcher.model, "diffusion_model")
    paths = [Path(path) for path in (arguments[0] if several else arguments[:1])]
    readable = [path for path in paths if path.suffix.lower() in SAFETENSORS_SUFFIXES and path.exists()]
    return [warning for path in readable for warning in _warnings(path, beside_network)]


def _warnings(path: Path, beside_network: bool) -> list[str]:
    try:
        file = open_model(path)
        checkpoint = read_checkpoint(file, comfy.quant_ops.QUANT_ALGOS)
    except CheckpointError as error:
        return [f"ComfyUI's loader may have misread this model. {error}."]
    misread = (encoders_verdict if beside_network else verdict)(checkpoint) == Stock.MISREADS
    if not misread and len(file.stamps) == 1:
        return checkpoint.warnings
    fault = "has misread the quantized layers of" if misread else "has read only the one shard"
    remedy = "Load the float text encoder" if beside_network else model_kind(checkpoint.shapes).remedy
    return [f"ComfyUI's loader {fault} {path.name}, so results are noise. {remedy}.", *checkpoint.warnings]
