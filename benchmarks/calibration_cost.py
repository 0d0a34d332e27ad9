"""Time and memory of W8A8Calibrate on Flux.1 at 1024x1024, and of the conversions that use its result."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from step_models import FLUX, Architecture, load_float, patched
from step_timing import keep_models_on_gpu, now, release

from comfyui_w8a8.nodes.calibrate import W8A8Calibrate
from comfyui_w8a8.nodes.host.sampling import Sampling


@contextmanager
def _measured(row: dict[str, Any]) -> Iterator[None]:
    """Adds to `row` the seconds, and the peaks of RAM and VRAM above what was in use at the start."""
    process, done, gpu = psutil.Process(), threading.Event(), torch.cuda.is_available()
    ram = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            ram.append(process.memory_info().rss)

    if gpu:
        torch.cuda.reset_peak_memory_stats()
    vram, start = torch.cuda.memory_allocated(), now()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    row["seconds"] = round(now() - start, 2)
    row["ram_gb"] = round((max(ram) - ram[0]) / 1e9, 2)
    row["vram_gb"] = round((torch.cuda.max_memory_allocated() - vram) / 1e9, 2) if gpu else None


def rows(architecture: Architecture = FLUX, steps: int = 20) -> Iterator[dict[str, Any]]:
    model = load_float(architecture, keep_models_on_gpu())
    text = [[torch.randn(1, *architecture.context), {"pooled_output": torch.randn(1, architecture.pooled)}]]
    inputs = {"positive": text, "negative": text, "latent_image": {"samples": torch.zeros(architecture.latent)}}
    Sampling(**inputs, steps=2).run(model)

    with _measured(row := {"job": "sample", "steps": 4}):
        Sampling(**inputs, steps=4).run(model)
    yield row
    # Every probe is one call of the model, so the fewest possible are timed.
    calls = []
    with (
        model.model.diffusion_model.final_layer.register_forward_hook(lambda *_: calls.append(1)),
        _measured(row := {"job": "probe"}),
    ):
        W8A8Calibrate.execute(model, **inputs, steps=1, probes=1, memory_gb=0.2)
    yield row | {"model_calls": len(calls)}
    with _measured(row := {"job": "record", "steps": steps}):
        calibration = W8A8Calibrate.execute(model, **inputs, steps=steps, probes=0).result[0]
    most_rows = max(stats.rows for stats in calibration.layers.values())
    yield row | {"kept_gb": round(calibration.nbytes / 1e9, 2), "rows": most_rows}

    # All blocks of a kind cost the same, so one of each is converted. The first conversion loads the solvers.
    depths = {
        "double_blocks": architecture.config["depth"],
        "single_blocks": architecture.config["depth_single_blocks"],
    }
    for backend in ("auto", "sparse"):
        for kind, depth in depths.items():
            options = {
                "backend": backend,
                "calibration": calibration,
                "overrides": f"* = float\n{kind}.0.* = int8_convrot",
            }
            if kind == "double_blocks":
                patched(model, **options, exclude="*mlp*")
            with _measured(row := {"job": "convert one block", "backend": backend, "block": kind, "blocks": depth}):
                patched(model, **options)
            yield row
    del model, calibration
    release()


def run() -> list[dict[str, Any]]:
    """Needs 30 GB of VRAM, and about half a minute of an H100."""
    with torch.inference_mode():
        return list(rows())
