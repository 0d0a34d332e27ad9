"""Steps as ComfyUI runs them with no flags: dynamic VRAM, with room for all the weights.

Every layer then asks the memory manager for its weights at every call, which costs time on the host. Each value of
W8A8_DISABLE has a process of its own, in which a disabled Triton cannot be imported either.

python benchmarks/step_dynamic.py SDXL,SDXL_IP_ADAPTER [bf16,w8a8]     models with the same weights, and variants
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# The speed-up over bf16 that a step must have on an H100, and the one aimed at.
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
ATTENTION_TARGETS = {"FLUX": (2.25, 2.5), "WAN": (2.0, 2.3), "WAN_SMALL": (1.9, 2.3)}
_BOUND_BY_PYTHON = ("FLUX_512", "ANIMA", "SDXL", "SDXL_IP_ADAPTER", "SD15")
# Models that have the same weights are converted once.
GROUPS = (
    "FLUX,FLUX_PATCHED,FLUX_512",
    "QWEN,QWEN_REFERENCE",
    "SDXL,SDXL_IP_ADAPTER",
    *("MOSS", "LTX", "ANIMA", "SD15", "KLEIN", "Z_IMAGE", "WAN", "WAN_SMALL"),
)
# W8A8_DISABLE, the models, and the variants if not the usual ones
CASES = (
    *(("", group) for group in GROUPS),
    *((disabled, name, "bf16,w8a8") for disabled in ("triton", "hopper,triton") for name in ("KLEIN", "Z_IMAGE")),
)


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


def usual_variants(name: str) -> list[str]:
    replayed = ["bf16+replay"] * (name in _BOUND_BY_PYTHON) + ["w8a8_no_replay"] * name.startswith("SD")
    attention = ["bf16+cudnn", "w8a8+exact", "w8a8+attention"] * (name in ATTENTION_TARGETS)
    return ["bf16", "w8a8", *replayed, *attention, "stock_int8"]


def _measure(name: str, variant: str, model: Any, architecture: Any) -> tuple[Any, dict[str, Any]]:
    """The first run loads the model, and the second lets replay find out what it gains."""
    import step_timing as timing

    timing.sample(model, architecture, 1)
    columns: dict[str, Any] = {}
    is_video = name.startswith("WAN")  # its steps are long and steady
    if (variant.startswith("w8a8") or "+replay" in variant) and not is_video:
        timing.sample(model, architecture, 8)
    sampled = timing.sample(model, architecture, 3 if is_video else 9)
    if name in _BOUND_BY_PYTHON and variant != "stock_int8":
        seconds = []
        for _ in range(2):  # Python's garbage collector may stop one for half a second
            start = timing.now()
            timing.sample(model, architecture, 3)
            seconds.append(timing.now() - start)
        columns["four_steps_ms"] = round(1e3 * min(seconds))
    if target := {"w8a8": TARGETS, "w8a8+attention": ATTENTION_TARGETS}.get(variant, {}).get(name):
        columns |= dict(zip(("must", "aim"), target, strict=True))
    return sampled, columns


def measure(names: Sequence[str], variants: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """For models with the same weights."""
    import step_models
    import step_timing as timing
    import torch
    from step_variants import Contenders

    wanted = [(variant, name) for name in names for variant in variants or usual_variants(name)]
    bases, baselines = list(dict.fromkeys(variant.partition("+")[0] for variant, _ in wanted)), {}
    with torch.inference_mode():
        contenders = Contenders(getattr(step_models, names[0]), torch.device("cpu"))
        for base in bases:
            for variant, name in (case for case in wanted if case[0].partition("+")[0] == base):
                contenders.architecture = getattr(step_models, name)
                model = contenders.get(variant)
                sampled, columns = _measure(name, variant, model, contenders.architecture)
                case = {"model": name.lower(), "disabled": os.environ.get("W8A8_DISABLE", "")}
                yield case | timing.row(variant, model, sampled, baselines.setdefault(name, sampled)) | columns
            model.unpin_all_weights()
            del model
            contenders.forget()


def run() -> list[dict[str, Any]]:
    rows = []
    for disabled, *arguments in CASES:
        command, env = [sys.executable, __file__, *arguments], os.environ | {"W8A8_DISABLE": disabled}
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
        rows += [json.loads(line) for line in output.splitlines() if line.startswith('{"model"')]
    return rows


if __name__ == "__main__":
    lists = [argument.split(",") for argument in sys.argv[1:]]
    start_comfyui()  # which takes over sys.argv
    for row in measure(*lists):
        print(json.dumps(row), flush=True)
