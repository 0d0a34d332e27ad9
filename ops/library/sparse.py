"""The 2:4 GEMM and expansion as ops. They run the kernels on a GPU that can, and the references elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.epilogue import Epilogue, gemm_dense_ref
from ...kernels.runtime.device import triton_obstacle
from ...kernels.sparse import gemm_cuda as kernel
from ..engines.sparse import aligned, kernel_obstacle
from ..sparsity import check_compressed, expand


def _check_weight(values: Tensor, meta: Tensor) -> None:
    check_compressed(values, meta)
    if values.dtype != torch.int8:
        raise ValueError(f"The 2:4 kernels take int8 values, not {values.dtype}.")


@torch.library.custom_op("w8a8::sparse_expand", mutates_args=())
def sparse_expand(values: Tensor, meta: Tensor) -> Tensor:
    """Int8 values [N, K/2] and uint8 metadata [N, K/8] -> int8 [N, K]."""
    _check_weight(values, meta)
    if triton_obstacle(values.device) or not values.numel():
        return expand(values, meta)
    from ...kernels.sparse.expand_triton import sparse_expand

    return sparse_expand(aligned(values), aligned(meta))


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
    out = x.new_empty((m, n), dtype=dtype)
    x_scale, w_scale = (scale.float().reshape(-1).contiguous() for scale in (x_scale, w_scale))
    epilogue = Epilogue(None if bias is None else bias.to(dtype).contiguous())
    if not m * n * k or kernel_obstacle(n, k, x.device) or not kernel.fits(epilogue, out):
        return gemm_dense_ref(x, x_scale, expand(values, meta), w_scale, epilogue, out)
    return kernel.gemm_sparse(aligned(x), x_scale, aligned(values), aligned(meta), w_scale, epilogue, out)


@gemm_sparse.register_fake
def _(x: Tensor, x_scale: Any, values: Tensor, meta: Any, w_scale: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], values.shape[0]), dtype=dtype)
