"""Why a kind of kernel cannot run on a device, or None. Asking launches nothing."""

from __future__ import annotations

import importlib
import re
import sys
from functools import cache

import torch

from . import nvrtc
from .device import Card, card, disabled
from .reasons import Kind, Reason

OLDEST_TRITON = (3, 3)  # which torch 2.7 brings
_NVIDIA_FROM = {75: "the RTX 20 series", 80: "the RTX 30 series"}


def _switched_off(name: str) -> Reason | None:
    return Reason(Kind.DISABLED, f"W8A8_DISABLE has {name}") if name in disabled() else None


def _unsupported(facts: Card, needs: str) -> Reason:
    if facts.arch == "zluda":
        return Reason(Kind.MISSING, "the kernels do not run under ZLUDA", "install a ROCm build of torch in its place")
    where = facts.name if facts.name == facts.arch else f"{facts.name} ({facts.arch})"
    return Reason(Kind.UNSUPPORTED, f"the kernels need {needs}, and this layer runs on {where}")


def no_obstacle(device: torch.device) -> Reason | None:
    return None


def nvidia_obstacle(device: torch.device, sm: int = 75) -> Reason | None:
    facts = card(device)
    if facts.sm < sm or not facts.int8_units:
        return _unsupported(facts, f"an NVIDIA GPU with tensor cores, from {_NVIDIA_FROM[sm]} on")
    return _switched_off("cuda")


def cuda_obstacle(device: torch.device, sm: int = 75) -> Reason | None:
    """For our CUDA sources, which NVRTC compiles."""
    return nvidia_obstacle(device, sm) or nvrtc.obstacle()


def is_before(version: str | None, first: tuple[int, int]) -> bool:
    return version is not None and tuple(map(int, version.split(".")[:2])) < first


def compiles_sparse() -> bool:
    """NVRTC before 12.5 does not know `mma.sp::ordered_metadata`."""
    return not is_before(torch.version.cuda, (12, 5))


def ampere_obstacle(device: torch.device) -> Reason | None:
    """For the 2:4 kernels."""
    reason, cuda = cuda_obstacle(device, 80), torch.version.cuda
    if reason is None and not compiles_sparse():
        return Reason(Kind.MISSING, f"the 2:4 kernels do not compile with CUDA {cuda}", "use a torch for 12.6 or later")
    return reason


def hopper_obstacle(device: torch.device) -> Reason | None:
    if card(device).sm != 90:
        return _unsupported(card(device), "a Hopper GPU")
    return _switched_off("hopper") or cuda_obstacle(device)


def triton_obstacle(device: torch.device) -> Reason | None:
    facts = card(device)
    if not facts.int8_units or facts.sm == 75:  # its INT8 product fails on Turing, and can hang RDNA2
        return _unsupported(facts, "an NVIDIA or AMD GPU with INT8 matrix units")
    return _switched_off("triton") or _triton_import_obstacle()


@cache
def _triton_import_obstacle() -> Reason | None:
    try:
        triton = importlib.import_module("triton")
        version = triton.__version__  # an uninstall can leave an empty folder, which imports
    except Exception as error:  # a broken install raises OSError or RuntimeError as often as ImportError
        package = "triton-windows" if sys.platform == "win32" else "triton"
        remedy = f"install the {package} release that matches your torch"
        return Reason(Kind.MISSING, f"Triton cannot be imported ({error})", remedy)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRITON:
        text = "the kernels need Triton {}.{} or later, and this is {}".format(*OLDEST_TRITON, version)
        return Reason(Kind.MISSING, text, "use torch 2.7 or later, with the Triton release that matches it")
    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active.get_current_target()  # builds Triton's own C module, as every kernel will
    except Exception as error:
        return Reason(Kind.MISSING, f"Triton cannot compile here ({type(error).__name__})", _compiler_remedy())
    return None


def _compiler_remedy() -> str:
    if sys.platform == "win32":
        return "install triton-windows, and in portable ComfyUI copy Python's include and libs into python_embeded"
    return "install a C compiler and Python's headers (on Debian: apt install gcc python3-dev)"


def triton_remedy(device: torch.device) -> str:
    """What to do about a Triton kernel that does not build."""
    if card(device).sm == 121:  # before Triton 3.6 its own assembler does not know the DGX Spark
        return "set TRITON_PTXAS_PATH to the ptxas of CUDA 13, or use torch 2.10 or later"
    return f"use the Triton release that your torch asks for, and {_compiler_remedy()}"
