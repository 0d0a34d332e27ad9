"""Timing the steps of ComfyUI's own Euler sampler, and dividing a step's GPU time among kinds of kernel."""

from __future__ import annotations

import gc
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import comfy.model_management
import comfy.sample
import torch
from step_models import Architecture
from torch import Tensor

_PROFILED_STEPS = 5  # a card that has rested runs its first step at a higher clock
_KERNEL_KINDS = {  # the first match counts
    "attention": re.compile("flash|fmha|sdpa|attention", re.IGNORECASE),
    "convolution": re.compile("conv(?!rot|ert)|fprop|nchwToNhwc|nhwcToNchw"),
    "gemm": re.compile("gemm|gemv|matmul|nvjet|cutlass|weight_only|wgmma|lora_down", re.IGNORECASE),
    "quantize": re.compile("quant", re.IGNORECASE),
    "other": re.compile(""),
}


class Sampled(NamedTuple):
    first_s: float  # from the call to the end of the first step, loading included
    step_ms: float  # median of the later steps
    prediction: Tensor  # the network's output in the first step, up to a factor


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def sample(
    model: Any, architecture: Architecture, steps: int, after_step: Callable[[int], None] | None = None
) -> Sampled:
    """One step that is not counted, then `steps` that are."""
    generator = torch.Generator().manual_seed(0)

    def text() -> list[Any]:
        pooled = {"pooled_output": torch.randn(1, architecture.pooled, generator=generator)}
        entries = (pooled if architecture.pooled else {}) | architecture.conditioning
        return [[torch.randn(1, *architecture.context, generator=generator), entries]]

    noise, positive, negative = torch.randn(architecture.latent, generator=generator), text(), text()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    first: list[tuple[float, Tensor]] = []

    # Events, not waits: the stock sampler does not wait between steps, so its host work overlaps the GPU's.
    def callback(step: int, denoised: Tensor, x: Tensor, total: int) -> None:
        if step == 0:
            first.append((now(), (x - denoised).cpu()))
        if after_step is not None:
            after_step(step)
        marks[step].record()

    settings = (noise, steps + 1, architecture.cfg, "euler", "simple", positive, negative, torch.zeros_like(noise))
    start = now()
    comfy.sample.sample(model, *settings, callback=callback, disable_pbar=True)
    torch.cuda.synchronize()
    [(first_end, prediction)] = first
    return Sampled(first_end - start, statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)), prediction)


def _kernel_times(profiler: Any) -> Counter[str]:
    """Nanoseconds on the GPU by kernel name. Where kernels overlap, the earlier one gets the time."""
    events = [e for e in profiler.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]
    times: Counter[str] = Counter()
    busy_until = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        end = max(event.start_ns() + event.duration_ns(), busy_until)
        times[event.name()[:80]] += end - max(event.start_ns(), busy_until)
        busy_until = end
    return times


def profile(model: Any, architecture: Architecture) -> dict[str, Any]:
    """A step's milliseconds by kind of kernel, and their sum as a share of a step under the profiler."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    sampled = sample(model, architecture, _PROFILED_STEPS, lambda step: None if step else profiler.start())
    profiler.stop()
    kinds = dict.fromkeys(_KERNEL_KINDS, 0.0)
    for name, nanos in _kernel_times(profiler).items():
        kind = next(kind for kind, pattern in _KERNEL_KINDS.items() if pattern.search(name))
        kinds[kind] += nanos / 1e6 / _PROFILED_STEPS
    busy = round(sum(kinds.values()) / sampled.step_ms, 3)
    return {f"{kind}_ms": round(ms, 1) for kind, ms in kinds.items() if ms} | {"gpu_busy": busy}


def row(name: str, model: Any, sampled: Sampled, baseline: Sampled) -> dict[str, Any]:
    error = (sampled.prediction - baseline.prediction).norm() / baseline.prediction.norm()
    return {
        "variant": name,
        "step_ms": round(sampled.step_ms, 1),
        "speedup": round(baseline.step_ms / sampled.step_ms, 3),
        "error": round(float(error), 4),
        "weight_gb": round(model.model_size() / 1e9, 2),
    }


def keep_models_on_gpu() -> torch.device:
    """As --highvram does."""
    comfy.model_management.vram_state = comfy.model_management.VRAMState.HIGH_VRAM
    return comfy.model_management.get_torch_device()


def release() -> None:
    comfy.model_management.unload_all_models()
    gc.collect()
    comfy.model_management.soft_empty_cache()
