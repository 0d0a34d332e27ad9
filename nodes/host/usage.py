"""What really ran: the time of a step, the fused blocks, and the quantized layers that something went around."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...kernels.runtime.log import warn_once
from ...ops.text import examples
from . import replay
from .after_run import SamplerRun
from .layer import quantized_layers
from .layout import LayerTag

KEY = "w8a8"


def watch(patcher: Any) -> Callable[[SamplerRun], list[str]]:
    """The lines that the converting node shows after a run."""
    from .fused import account, journal  # which only a conversion should import

    journal.start_run()
    return lambda run: [*_timing(run.step_seconds), *account.lines(patcher.model), *replay.lines(patcher)]


def _timing(seconds: list[float]) -> list[str]:
    if len(seconds) < 2:
        return [f"{_duration(only)} for the only step, warm-up included." for only in seconds]
    typical = _duration(statistics.median(seconds[1:]))
    return [f"{typical} a step, over {len(seconds)} steps. The first took {_duration(seconds[0])}."]


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def start_run(model: torch.nn.Module) -> None:
    for layer in quantized_layers(model).values():
        layer.tag.ran = False


def start_encoding(encoder: torch.nn.Module) -> None:
    """Each length of prompt needs a tape, and a run may record only so many."""
    from .fused import journal

    journal.start_run(encoder)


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
    names = examples([tag.name for tag in tags])
    return f"{len(tags)} quantized layer{'s' if len(tags) > 1 else ''} ({names})"
