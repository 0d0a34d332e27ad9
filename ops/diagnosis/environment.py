"""Versions and hardware."""

from __future__ import annotations

import platform
from contextlib import suppress
from importlib import metadata

import torch

from ...kernels.runtime import nvrtc
from ...kernels.runtime.device import card, disabled
from ..versions import pack_version

_PACKAGES = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm", "bitsandbytes", "comfy-kitchen")


def environment(device: torch.device, comfyui: str | None = None) -> dict[str, str]:
    """It holds no path or host name, as it is meant for public bug reports."""
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    facts = {
        "comfyui-w8a8": pack_version(),
        **({"comfyui": comfyui} if comfyui else {}),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": f"{torch.__version__} ({runtime or 'no GPU support'})",
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    if disabled():
        facts["W8A8_DISABLE"] = ",".join(sorted(disabled()))
    if device.type != "cuda":
        return {**facts, "device": device.type}
    gpu, memory = card(device), torch.cuda.get_device_properties(device).total_memory
    facts["nvrtc"] = "missing" if nvrtc.obstacle() else "found"
    return {**facts, "device": f"{gpu.name} ({gpu.arch}, {memory / 2**30:.0f} GiB)"}
