"""Checking an op's arguments, since kernels index them by shape and trust what they get, and running it."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.epilogue import Epilogue
from ...kernels.gemm.table import Gemm
from ...kernels.runtime.table import Operation
from ..select import NoKernelError, select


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


def run(operation: Operation, problem: Hashable, *operands: Any) -> Any:
    """On a kernel if one takes the problem, else on the reference."""
    if all(operand.numel() for operand in operands if isinstance(operand, Tensor)):
        with suppress(NoKernelError):
            return select(operation, problem, operands[0].device).launch(*operands)
    return operation.reference(problem, *operands)


def product(
    operation: Operation,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    *meta: Tensor,
    block: int = 0,
) -> Tensor:
    """One of the GEMMs, with a bias for its epilogue."""
    (m, k), n = a.shape, b.shape[0]
    operands = (tensor.contiguous() for tensor in (a, a_scale.float(), b, b_scale.float()))
    epilogue, out = Epilogue(None if bias is None else bias.to(dtype).contiguous()), a.new_empty((m, n), dtype=dtype)
    problem = Gemm(m, n, k, dtype, a.dtype, bias is not None, block=block)
    return run(operation, problem, *operands, epilogue, out, *(tensor.contiguous() for tensor in meta))
