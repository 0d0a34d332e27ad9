"""Trying a kernel on a small known problem before it sees a user's model."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..kernels.device import is_out_of_memory

log = logging.getLogger("comfyui_w8a8")


@cache
def warn_once(message: str) -> None:
    log.warning("W8A8: %s", message)


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Gaussian float32 values on the CPU that leave the user's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def failure(trial: Callable[[], tuple[Tensor, Tensor]], tolerance: float) -> str | None:
    """Run `trial`, which returns a result and its reference. Says what went wrong, or None."""
    try:
        with torch.no_grad():
            result, expected = (tensor.float().cpu() for tensor in trial())
    except Exception as error:  # compilers and drivers raise anything
        if is_out_of_memory(error):
            raise  # so that it is not remembered against the kernel
        log.debug("W8A8 self-check failed", exc_info=True)
        lines = str(error).strip().splitlines() or [""]
        detail = lines[-1] if "Compilation" in type(error).__name__ else lines[0]  # Triton quotes the source first
        return f"its kernel could not be built or run ({type(error).__name__}: {detail[:200]}); see `w8a8 doctor`"
    off = float((result - expected).norm() / expected.norm())
    return None if off <= tolerance else f"its kernel failed the numerical self-check (off by {off:.1%})"
