"""Choosing the activation quantizer for a device: a kernel that has passed its check, or plain torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..kernels.quantize.prologue import Prologue
from ..kernels.quantize.quantize_cuda import act_quant_cuda
from ..kernels.quantize.ref import act_quant_ref
from ..kernels.runtime import nvrtc
from ..kernels.runtime.device import card, is_capturing, triton_obstacle
from ..kernels.runtime.log import warn_once
from ..kernels.runtime.table import noise
from .selfcheck import failure

Quantizer = Callable[[Tensor, Prologue, int, torch.dtype, "Tensor | None"], tuple[Tensor, Tensor]]
_LARGEST_KERNEL_ROTATION = 4096


def _self_check(quantizer: Callable[..., Any], device: torch.device) -> str | None:
    def trial() -> tuple[Tensor, Tensor]:
        x, prologue = noise(5, 2560).half(), Prologue(act="swiglu")
        x[3] = 0
        codes, scales = quantizer(x.to(device), prologue, 256, torch.int8, None)
        return codes * scales[:, None], act_quant_ref(x, prologue, 256, torch.float32)[0]

    return None if is_capturing(device) else failure(trial, tolerance=0.02)


def _triton_quantizer(
    x: Tensor, prologue: Prologue, rotation: int, dtype: torch.dtype, static_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    from ..kernels.quantize.quantize_triton import act_quant

    return act_quant(x, prologue, rotation, dtype, static_scale)


@cache
def cuda_quantizer_obstacle(device: torch.device) -> str | None:
    if card(device).sm < 80:
        return "it needs an NVIDIA card from the RTX 30 series on"
    return nvrtc.obstacle() or _self_check(act_quant_cuda, device)


@cache
def triton_quantizer_obstacle(device: torch.device) -> str | None:
    return triton_obstacle(device) or _self_check(_triton_quantizer, device)


@cache
def quantizer_for(device: torch.device) -> Quantizer:
    """A function like `act_quant_ref` that gives each call to the fastest kernel that takes it."""
    if device.type != "cuda":
        return act_quant_ref
    cuda_obstacle = cuda_quantizer_obstacle(device)
    if cuda_obstacle is not None and card(device).sm >= 80:
        warn_once(f"not using the CUDA quantizer: {cuda_obstacle}")

    def quantize(
        x: Tensor, prologue: Prologue, rotation: int, dtype: torch.dtype, static_scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if cuda_obstacle is None and (result := act_quant_cuda(x, prologue, rotation, dtype, static_scale)):
            return result
        if reason := triton_quantizer_obstacle(device):
            warn_once(f"quantizing activations in plain torch, which is slower: {reason}")
        elif rotation <= _LARGEST_KERNEL_ROTATION:
            return _triton_quantizer(x, prologue, rotation, dtype, static_scale)
        return act_quant_ref(x, prologue, rotation, dtype, static_scale)

    return quantize
