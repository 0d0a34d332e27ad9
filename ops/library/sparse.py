"""The 2:4 GEMM and expansion as ops. They run the kernels on a GPU that can, and the references elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...kernels.sparse.compressed import check_compressed
from ...kernels.sparse.table import EXPAND, SPARSE_GEMM, Expand
from .operands import product, run


def _check_weight(values: Tensor, meta: Tensor) -> None:
    check_compressed(values, meta)
    if values.dtype != torch.int8:
        raise ValueError(f"The 2:4 kernels take int8 values, not {values.dtype}.")


@torch.library.custom_op("w8a8::sparse_expand", mutates_args=())
def sparse_expand(values: Tensor, meta: Tensor) -> Tensor:
    """Int8 values [N, K/2] and uint8 metadata [N, K/8] -> int8 [N, K]."""
    _check_weight(values, meta)
    return run(EXPAND, Expand(len(values), 2 * values.shape[1]), values.contiguous(), meta.contiguous())


@sparse_expand.register_fake
def _(values: Tensor, meta: Any) -> Tensor:
    return values.new_empty((values.shape[0], 2 * values.shape[1]))


@torch.library.custom_op("w8a8::gemm_sparse", mutates_args=())
def gemm_sparse(
    x: Tensor, x_scale: Tensor, values: Tensor, meta: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """(x w^T) * x_scale [M] * w_scale [N or 1] + bias [N] for int8 x [M, K] and a compressed w -> [M, N] in `dtype`."""
    _check_weight(values, meta)
    n, k = values.shape[0], 2 * values.shape[1]
    if x.dtype != torch.int8 or x.shape[1:] != (k,):
        raise ValueError(f"gemm_sparse takes int8 [M, {k}] for this weight, not {x.dtype} {tuple(x.shape)}.")
    m = x.shape[0]
    if x_scale.numel() != m or w_scale.numel() not in (1, n) or (bias is not None and bias.shape != (n,)):
        raise ValueError(f"gemm_sparse takes {m} activation scales, 1 or {n} weight scales, and {n} biases or none.")
    if any(tensor is not None and tensor.device != x.device for tensor in (x_scale, values, w_scale, bias)):
        raise ValueError("gemm_sparse takes tensors on one device.")
    return product(SPARSE_GEMM, x, x_scale.reshape(-1), values, w_scale.reshape(-1), bias, dtype, meta)


@gemm_sparse.register_fake
def _(x: Tensor, x_scale: Any, values: Tensor, meta: Any, w_scale: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], values.shape[0]), dtype=dtype)
