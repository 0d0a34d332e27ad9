"""The facts of a card. Asking launches nothing."""

from __future__ import annotations

import os
import re
import threading
from dataclasses import dataclass
from functools import cache

import torch

SWITCHES = ("hopper", "cuda", "triton", "replay")
GEFORCE_SHARED = 99 << 10
HOPPER_SHARED = 227 << 10


def disabled() -> frozenset[str]:
    """The kernels and features that W8A8_DISABLE names."""
    names = frozenset(re.findall(r"\w+", os.environ.get("W8A8_DISABLE", "").lower()))
    if unknown := names.difference(SWITCHES):
        raise ValueError(f"W8A8_DISABLE has {min(unknown)!r}. It takes any of: {', '.join(SWITCHES)}.")
    return names


@dataclass(frozen=True)
class Card:
    name: str
    arch: str  # "sm_89", "gfx1100", "zluda", or torch's word for another kind of device
    processors: int
    shared_memory: int  # bytes that one block may ask for

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability as 86 or 120; 0 on other cards."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def int8_units(self) -> bool:
        """Whether it has INT8 matrix instructions. The GTX 16 series and its kin are Turing without tensor cores."""
        if self.sm == 75:
            return bool(re.search(r"RTX|\bT(4G?|10|40)\b|CMP [45]0HX", self.name.upper()))
        return self.sm >= 80 or self.arch.startswith(("gfx11", "gfx12", "gfx90a", "gfx94", "gfx95"))

    @property
    def e4m3_units(self) -> bool:
        """Ada and later have E4M3 matrix instructions, as do RDNA4 and CDNA4. CDNA3's FP8 has another bias."""
        return self.sm >= 89 or self.arch.startswith(("gfx12", "gfx95"))


def card(device: torch.device) -> Card:
    """All that the choice of a kernel knows of a device."""
    return _read_card(device)


@cache
def _read_card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type, device.type, 4, 64 << 10)
    facts = torch.cuda.get_device_properties(device)
    name, processors = facts.name, facts.multi_processor_count
    if torch.version.hip:
        return Card(name, facts.gcnArchName.split(":")[0], processors, 64 << 10)
    if "ZLUDA" in name:  # a Radeon that poses as sm_88, whatever it can do
        return Card(name, "zluda", processors, 64 << 10)
    shared = getattr(facts, "shared_memory_per_block_optin", GEFORCE_SHARED if facts.major >= 8 else 64 << 10)
    if facts.major == 9 and "hopper" in disabled():
        shared = GEFORCE_SHARED
    return Card(name, f"sm_{facts.major}{facts.minor}", processors, shared)


def indexed(device: torch.device) -> torch.device:
    """The device as its tensors name it: `cuda:0`, not `cuda`."""
    return device if device.index is not None or device.type == "cpu" else torch.empty(0, device=device).device


class NotWarm(BaseException):
    """Work for a first call came up in a capture of our own. It is no Exception, or that work might handle it."""


own_capture = threading.local()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may be timed or read back. Only a first call asks.

    Its way round may give other bits than the next call would, so a capture of our own is given up instead.
    """
    if getattr(own_capture, "active", False):
        raise NotWarm
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_nearly_full(device: torch.device) -> bool:
    """Windows then serves allocations from the host's memory and raises nothing, so a timing means little."""
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 128 << 20


def is_out_of_memory(error: Exception) -> bool:
    """A full card says nothing about a kernel. torch, Triton and cuBLAS each report it in their own way."""
    return isinstance(error, torch.OutOfMemoryError) or any(s in str(error) for s in ("out of memory", "ALLOC_FAILED"))
