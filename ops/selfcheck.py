"""Trying a kernel on a small known problem before it sees a user's model."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.runtime.device import is_out_of_memory
from ..kernels.runtime.log import log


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
