"""Replay: where Python is slower than the GPU, later steps run as CUDA graphs. See docs/replay.md.

Graphs last for one pass of a sampler, since ComfyUI moves a model's small weights at every load.
"""

from __future__ import annotations

import threading
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from comfy.cli_args import args as flags
from comfy.patcher_extension import WrappersMP

from ....kernels.runtime.device import card, disabled
from .. import compat

KEY = "w8a8_replay"
_runs: WeakKeyDictionary[torch.nn.Module, Any] = WeakKeyDictionary()  # those that are under way, by the model
_thread = threading.local()


def graphs_for(device: torch.device) -> Any:
    """None where there are no CUDA graphs that we know to work."""
    from ....kernels.runtime.graphs import Graphs

    return Graphs(device) if card(device).sm else None


def _obstacle(patcher: Any, options: dict[str, Any]) -> str | None:
    if "replay" in disabled():
        return "W8A8_DISABLE names replay"
    if getattr(flags, "disable_cuda_graphs", False):
        return "ComfyUI was started with --disable-cuda-graphs"
    if _runs:
        return "another sampler was running"
    if "multigpu_clones" in options:
        return "it runs on several GPUs"
    return None if compat.can_follow_weights(patcher.is_dynamic()) else "this ComfyUI moves weights in an unknown way"


def _sample(executor: Any, guider: Any, sigmas: Any, extra: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
    from .run import Replayer  # which imports the fusion, as only a conversion should

    patcher, _thread.lines = guider.model_patcher, []
    if (graphs := graphs_for(patcher.load_device)) is None:
        return executor(guider, sigmas, extra, callback, *args, **kwargs)
    if reason := _obstacle(patcher, extra["model_options"]):
        _thread.lines = [f"The model was not replayed, because {reason}."]
        with _runs[patcher.model].paused() if patcher.model in _runs else nullcontext():
            return executor(guider, sigmas, extra, callback, *args, **kwargs)
    run = _runs[patcher.model] = Replayer(patcher.model, graphs, len(sigmas) - 1)

    def counting(*progress: Any, **named: Any) -> Any:
        run.means.steps_left -= 1
        return None if callback is None else callback(*progress, **named)

    try:
        run.move_conditioning(guider.conds)
        return executor(guider, sigmas, extra, counting, *args, **kwargs)
    finally:
        del _runs[patcher.model]
        run.release()
        _thread.lines = run.lines()


def _apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
    run = None if torch.compiler.is_compiling() else _runs.get(executor.class_obj)
    return executor(*args, **kwargs) if run is None else run.apply_model(executor, *args, **kwargs)


def install(patcher: Any) -> None:
    """For this patcher and its later clones. The model need not be quantized."""
    patcher.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, _sample)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, _apply_model)


def lines(patcher: Any) -> list[str]:
    """What was replayed in the pass that has just ended."""
    return getattr(_thread, "lines", []) if patcher.get_wrappers(WrappersMP.SAMPLER_SAMPLE, KEY) else []


def held_bytes(model: torch.nn.Module) -> int:
    return _runs[model].means.nbytes if model in _runs else 0


def release(model: torch.nn.Module) -> None:
    """Call it while the weights are still in their places."""
    if model in _runs:
        _runs[model].release()
