"""Reports quantized layers that ComfyUI or another node went around, so that it never happens unnoticed."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch

from ...kernels.runtime.log import warn_once
from .layer import quantized_layers
from .layout import LayerTag


def start_run(model: torch.nn.Module) -> None:
    for layer in quantized_layers(model).values():
        layer.tag.ran = False


def finish_run(model: torch.nn.Module) -> None:
    """Warn of layers that sat out a sampling run in which others worked."""
    tags = [layer.tag for layer in quantized_layers(model).values()]
    idle = [tag for tag in tags if not tag.ran and not tag.decoded]
    cut_short = sys.exc_info()[0] is not None  # ComfyUI also cleans up after a cancelled or failed run
    if idle and len(idle) < len(tags) and not cut_short:
        loras = " LoRAs on them had no effect." if any(tag.side is not None for tag in idle) else ""
        warn_once(
            f"{_listed(idle)} never ran during sampling.{loras} That is normal for parts of the model that this "
            "workflow does not use; otherwise a node is going around them, and they belong in `exclude`."
        )
    report_float_use(model)


def report_float_use(model: torch.nn.Module) -> None:
    decoded = [layer.tag for layer in quantized_layers(model).values() if layer.tag.decoded]
    if decoded:
        warn_once(
            f"{_listed(decoded)} ran in float, because the model or a node uses the weight itself. "
            "The result is right, LoRAs included, but slower."
        )
    for tag in decoded:
        tag.decoded = False


def _listed(tags: Sequence[LayerTag]) -> str:
    names = ", ".join(tag.name for tag in tags[:3]) + (", ..." if len(tags) > 3 else "")
    return f"{len(tags)} quantized layer{'s' if len(tags) > 1 else ''} ({names})"
