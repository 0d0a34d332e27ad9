"""The quantizer, SiTU and the dense GEMM as ops. They run the kernels on a GPU and the references elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.table import GEMM
from ...kernels.quantize.rotation import check_rotation
from ..feed import Feed
from .operands import check_codes, check_operands, product


@torch.library.custom_op("w8a8::act_quant", mutates_args=())
def act_quant(x: Tensor, rotation: int = 0, input_act: str | None = None) -> tuple[Tensor, Tensor]:
    """x [..., K], or [..., 2K] for a gated activation -> int8 codes [M, K] and float32 scales [M]."""
    feed = Feed(x, input_act)
    check_rotation(rotation, feed.features)
    return feed.quantized(rotation)


@act_quant.register_fake
def _(x: Tensor, rotation: int = 0, input_act: str | None = None) -> tuple[Tensor, Tensor]:
    feed = Feed(x, input_act)
    return x.new_empty((feed.tokens, feed.features), dtype=torch.int8), x.new_empty(feed.tokens, dtype=torch.float32)


@torch.library.custom_op("w8a8::situ", mutates_args=())
def situ(x: Tensor) -> Tensor:
    """[..., 2K] as [hidden | gate] -> 4 tanh(gate / 4) sigmoid(gate) 25 tanh(hidden / 25), [..., K]."""
    feed = Feed(x, "situ")
    return feed.dense().view(*feed.lead, feed.features)


@situ.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


@torch.library.custom_op("w8a8::gemm_dense", mutates_args=())
def gemm_dense(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """(a b^T) * a_scale [M] * b_scale [N or 1] + bias [N] for int8 a [M, K] and b [N, K] -> [M, N] in `dtype`."""
    m, n, _ = check_codes("gemm_dense", torch.int8, a, b)
    a_scale, b_scale = (scale.reshape(-1) for scale in (a_scale, b_scale))
    scales = (1,) if b_scale.numel() == 1 else (n,)
    check_operands("gemm_dense", a.device, a_scale=(a_scale, (m,)), b_scale=(b_scale, scales), bias=(bias, (n,)))
    return product(GEMM, a, a_scale, b, b_scale, bias, dtype)


@gemm_dense.register_fake
def _(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
