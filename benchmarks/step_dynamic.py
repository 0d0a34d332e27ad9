"""Steps as ComfyUI runs them with no flags: dynamic VRAM, with room for all the weights.

Every layer then asks the memory manager for its weights at every call, which costs time on the host. Each value of
W8A8_DISABLE has a process of its own, in which a disabled Triton cannot be imported either.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The speed-up over bf16 that a step must have on an H100, and the one aimed at. Those of FLUX_512 and of the U-Nets
# are bound by Python, and need CUDA graphs.
TARGETS = {
    "FLUX": (1.75, 1.85),
    "FLUX_PATCHED": (1.6, 1.7),
    "MOSS": (1.6, 1.75),
    "QWEN": (1.6, 1.8),
    "QWEN_REFERENCE": (1.5, 1.65),
    "LTX": (1.55, 1.7),
    "ANIMA": (1.45, 1.6),
    "FLUX_512": (2.2, 2.6),
    "SDXL": (2.3, 3.0),
    "SDXL_IP_ADAPTER": (1.3, 2.0),
    "SD15": (1.8, 3.0),
}
# W8A8_DISABLE: the models, and the variants of each
CASES = {
    "": (",".join([*TARGETS, "KLEIN", "Z_IMAGE"]), "bf16,w8a8,stock_int8"),
    "triton": ("KLEIN,Z_IMAGE", "bf16,w8a8"),
    "hopper,triton": ("KLEIN,Z_IMAGE", "bf16,w8a8"),
}


def start_comfyui() -> None:
    """Dynamic VRAM hooks the CUDA driver, so this comes before torch is imported."""
    if "triton" in os.environ.get("W8A8_DISABLE", ""):
        sys.modules["triton"] = None  # type: ignore[assignment]
    here = Path(__file__).resolve().parent
    sys.path += [str(here), str(here.parent / "tests")]
    bootstrap, modes = (importlib.import_module(f"support.{name}") for name in ("bootstrap", "vram_modes"))
    sys.path.insert(0, str(bootstrap.find_comfyui()))
    modes.start_comfyui([])
    importlib.import_module("comfy_aimdo.control").set_log_warning()  # it would print every allocation
    bootstrap.load_pack()


def measure(name: str, variants: Sequence[str]) -> list[dict[str, Any]]:
    import step_models
    import step_timing as timing
    import torch
    from step_variants import Contenders

    rows, baseline = [], None
    with torch.inference_mode():
        contenders = Contenders(getattr(step_models, name), torch.device("cpu"))
        for variant in variants:
            model = contenders.get(variant)
            timing.sample(model, contenders.architecture, 1)
            sampled = timing.sample(model, contenders.architecture, 9)
            baseline = baseline or sampled
            case: dict[str, Any] = {"model": name.lower(), "disabled": os.environ.get("W8A8_DISABLE", "")}
            if variant == "w8a8" and name in TARGETS:
                case |= dict(zip(("must", "aim"), TARGETS[name], strict=True))
            rows.append(case | timing.row(variant, model, sampled, baseline))
        timing.release()
    return rows


def run() -> list[dict[str, Any]]:
    rows = []
    for disabled, arguments in CASES.items():
        command, env = [sys.executable, __file__, *arguments], os.environ | {"W8A8_DISABLE": disabled}
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
        rows += [row for line in output.splitlines() if line.startswith("[{") for row in json.loads(line)]
    return rows


if __name__ == "__main__":
    model_names, variant_names = (argument.split(",") for argument in sys.argv[1:])
    start_comfyui()  # which takes over sys.argv
    for model_name in model_names:
        print(json.dumps(measure(model_name, variant_names)), flush=True)
