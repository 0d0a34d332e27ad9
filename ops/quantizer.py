"""Choosing the activation quantizer for a device: a kernel that has passed its check, or plain torch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.prologue import Prologue, act_quant_ref

Quantizer = Callable[[Tensor, Prologue, int, torch.dtype, "Tensor | None"], tuple[Tensor, Tensor]]


def quantizer_for(device: torch.device) -> Quantizer:
    return act_quant_ref
