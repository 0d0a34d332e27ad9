"""Peak RAM and time of W8A8Loader, W8A8Save and `w8a8 convert`, on a Flux.1 of full width and 6 of its 57 blocks.

RAM is the growth of the process's resident size, mapped file pages included. The file is in the page cache.
"""

from __future__ import annotations

import gc
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from step_models import FLUX, load_float

from comfyui_w8a8.nodes.host.files.loading import load_model
from comfyui_w8a8.nodes.host.files.saving import save_patcher
from comfyui_w8a8.nodes.host.patching import patch_model
from comfyui_w8a8.ops.checkpoint.convert import convert_file
from comfyui_w8a8.ops.convert.options import Options
from support import layouts, memory


def _write(path: Path, **changes: int) -> Path:
    model = load_float(replace(FLUX, config=FLUX.config | changes), torch.device("cpu"))
    layouts.save(path, model.model.diffusion_model.state_dict())
    return path


def _jobs(source: Path) -> dict[str, Callable[[], int]]:
    """Each returns the size of its result."""
    options, converted, kept = Options(), source.with_stem(source.stem + "-int8"), []

    def load(path: Path) -> int:
        kept.append(load_model(path, options)[0])
        return int(kept[-1].model_size())

    return {
        "W8A8Loader, bf16 file": lambda: load(source),
        "W8A8Save": lambda: save_patcher(kept[0], source.with_stem(source.stem + "-saved"))[0].size,
        "w8a8 convert": lambda: (
            convert_file(source, converted, options, device=comfy.model_management.get_torch_device())[0].size
        ),
        "W8A8Loader, INT8 file": lambda: load(converted),
        "stock loader, then W8A8Patch": lambda: patch_model(comfy.sd.load_diffusion_model(str(source)), options)[
            0
        ].model_size(),
    }


@torch.inference_mode()
def run() -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for job in _jobs(
            _write(Path(folder, "small.safetensors"), hidden_size=256, num_heads=2, depth=1, depth_single_blocks=1)
        ).values():
            job()  # imports, kernels and their self-checks
        source = _write(Path(folder, "flux.safetensors"), depth=2, depth_single_blocks=4)
        for name, job in _jobs(source).items():
            gc.collect()
            start = time.perf_counter()
            size, peak = memory.peak_growth(job)
            seconds = round(time.perf_counter() - start, 1)
            sizes = {"source GB": source.stat().st_size, "result GB": size, "peak RAM GB": peak}
            in_gb = {column: round(count / 1e9, 2) for column, count in sizes.items()}
            rows.append({"job": name, **in_gb, "peak / result": round(peak / size, 2), "seconds": seconds})
    return rows
