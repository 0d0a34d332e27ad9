"""What a card can do, and whether Triton is there to drive it. Asking launches nothing."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch


@dataclass(frozen=True)
class Card:
    name: str
    arch: str  # "sm_89", "gfx1100"
    processors: int
    shared_memory: int  # bytes that one block may ask for

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability as 86 or 120; 0 on other cards."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def int8_dot(self) -> bool:
        """Whether Triton builds INT8 matrix instructions for it. It fails on Turing and can hang RDNA2."""
        return self.sm >= 80 or self.arch.startswith(("gfx11", "gfx12", "gfx90a", "gfx94", "gfx95"))

    @property
    def int8_library(self) -> bool:
        """Whether `torch._int_mm` runs on tensor cores. Some Turing chips have none, and RDNA2 crashes in it."""
        if self.sm == 75:
            return "RTX" in self.name.upper() or self.name.upper().endswith("T4")
        return self.int8_dot


@cache
def card(device: torch.device) -> Card:
    """The facts of a CUDA or ROCm device. The CPU, where only Triton's interpreter runs kernels, gets modest ones."""
    if device.type != "cuda":
        return Card(device.type, device.type, 4, 64 << 10)
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(facts.name, facts.gcnArchName.split(":")[0], facts.multi_processor_count, 64 << 10)
    shared = getattr(facts, "shared_memory_per_block_optin", 99 << 10)  # older torch does not tell
    return Card(facts.name, f"sm_{facts.major}{facts.minor}", facts.multi_processor_count, shared)


def triton_obstacle(device: torch.device) -> str | None:
    """Why our Triton kernels cannot run on this device, or None."""
    if device.type != "cuda":
        return f"the kernels need an NVIDIA or AMD GPU, and this layer runs on {device.type}"
    if not card(device).int8_dot:
        return f"Triton has no INT8 matrix instructions for {card(device).name} ({card(device).arch})"
    return _import_obstacle()


@cache
def _import_obstacle() -> str | None:
    try:
        triton = importlib.import_module("triton")
    except Exception as error:  # a broken install raises OSError or RuntimeError as often as ImportError
        package = "triton-windows" if sys.platform == "win32" else "triton"
        return f"Triton cannot be imported ({error}); install the {package} release that matches your torch"
    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active.get_current_target()  # builds Triton's own C module, as every kernel will
    except Exception as error:
        return f"Triton cannot compile here ({type(error).__name__}); {compiler_remedy()}"
    return None


def compiler_remedy() -> str:
    if sys.platform == "win32":
        return "install triton-windows, and in portable ComfyUI copy Python's include and libs into python_embeded"
    return "install a C compiler and Python's headers (on Debian: apt install gcc python3-dev)"


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may be timed or read back."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_out_of_memory(error: Exception) -> bool:
    """A full card says nothing about a kernel. torch, Triton and cuBLAS each report it in their own way."""
    return isinstance(error, torch.OutOfMemoryError) or any(s in str(error) for s in ("out of memory", "ALLOC_FAILED"))


def cache_directory() -> Path:
    """Where compiled kernels and tuning results are kept. It may not exist yet."""
    if chosen := os.environ.get("W8A8_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "comfyui-w8a8"
