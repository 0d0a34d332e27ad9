"""Checking an op's arguments, since kernels index them by shape and trust what they get."""

from __future__ import annotations

import torch
from torch import Tensor


def check_codes(op: str, dtype: torch.dtype, a: Tensor, b: Tensor) -> tuple[int, int, int]:
    """M, N and K of the codes a [M, K] and b [N, K]."""
    if a.dtype != dtype or b.dtype != dtype or a.dim() != 2 or b.shape[1:] != a.shape[1:]:
        raise ValueError(f"{op} takes {dtype} [M, K] and [N, K], not {a.dtype} {a.shape} and {b.dtype} {b.shape}.")
    check_operands(op, a.device, b=(b, tuple(b.shape)))
    return a.shape[0], b.shape[0], a.shape[1]


def check_operands(op: str, device: torch.device, **operands: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Each operand is a tensor or None, with the shape that it must have."""
    for name, (tensor, shape) in operands.items():
        if tensor is not None and (tensor.shape != shape or tensor.device != device):
            raise ValueError(f"{op} takes {name} as {shape} on {device}, not {tuple(tensor.shape)} on {tensor.device}.")
