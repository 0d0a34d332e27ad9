"""SDXL as ComfyUI runs it with no flags: dynamic VRAM, with room for all its weights.

Every layer then asks the memory manager for its weights at every call, which costs time on the host.
"""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any


def start_comfyui() -> None:
    """Dynamic VRAM hooks the CUDA driver, so this comes before torch is imported."""
    here = Path(__file__).resolve().parent
    sys.path += [str(here), str(here.parent / "tests")]
    bootstrap, modes = (importlib.import_module(f"support.{name}") for name in ("bootstrap", "vram_modes"))
    sys.path.insert(0, str(bootstrap.find_comfyui()))
    modes.start_comfyui([])
    importlib.import_module("comfy_aimdo.control").set_log_warning()  # it would print every allocation
    bootstrap.load_pack()


def measure(
    names: Sequence[str] = ("SDXL",),
    variants: Sequence[str] = ("bf16", "w8a8"),
    quiet: Callable[[], Any] = nullcontext,
) -> list[dict[str, Any]]:
    import step_models
    import step_timing as timing
    import torch
    from step_variants import Contenders

    with torch.inference_mode():
        entries = []
        for name in names:
            contenders = Contenders(getattr(step_models, name), torch.device("cpu"))
            for variant in variants:
                entries.append((name, variant, contenders.get(variant), contenders.architecture))
                timing.sample(*entries[-1][2:], 1)
        rows: list[dict[str, Any]] = []
        baselines: dict[str, timing.Sampled] = {}
        with quiet():
            for name, variant, model, architecture in entries:
                sampled = timing.sample(model, architecture, 7)
                row = timing.row(variant, model, sampled, baselines.setdefault(name, sampled))
                rows.append({"model": name.lower(), **row, "resident_gb": round(model.loaded_size() / 1e9, 2)})
    return rows


def run() -> list[dict[str, Any]]:
    output = subprocess.run([sys.executable, __file__], stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith("[{")))


if __name__ == "__main__":
    start_comfyui()
    print(json.dumps(measure()))
