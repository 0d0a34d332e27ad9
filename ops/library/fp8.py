"""The FP8 quantizer and GEMM as ops. They run the kernels on a card with E4M3 and the references elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.table import GEMM
from ..feed import Feed
from ..schemes.fp8 import E4M3
from .operands import check_codes, check_operands, product


@torch.library.custom_op("w8a8::fp8_quant", mutates_args=())
def fp8_quant(x: Tensor, static_scale: Tensor | None = None, input_act: str | None = None) -> tuple[Tensor, Tensor]:
    """x [..., K], or [..., 2K] for a gated activation -> E4M3 codes [M, K] and float32 scales [M].

    Each token gets absmax / 448, or else the scalar `static_scale`, past whose range values saturate.
    """
    check_operands("fp8_quant", x.device, static_scale=(static_scale, ()))
    return Feed(x, input_act).quantized(0, E4M3, None if static_scale is None else static_scale.float())


@fp8_quant.register_fake
def _(x: Tensor, static_scale: Any = None, input_act: str | None = None) -> tuple[Tensor, Tensor]:
    feed = Feed(x, input_act)
    return x.new_empty((feed.tokens, feed.features), dtype=E4M3), x.new_empty(feed.tokens, dtype=torch.float32)


@torch.library.custom_op("w8a8::gemm_fp8", mutates_args=())
def gemm_fp8(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """(a b^T) * a_scale [M] * b_scale [N or 1] + bias [N] for E4M3 a [M, K] and b [N, K] -> [M, N] in `dtype`.

    Codes may also come as their uint8 bytes.
    """
    a, b = (codes.view(E4M3) if codes.dtype == torch.uint8 else codes for codes in (a, b))
    m, n, _ = check_codes("gemm_fp8", E4M3, a, b)
    b_scale = b_scale.flatten()
    shape = (1 if len(b_scale) == 1 else n,)
    check_operands("gemm_fp8", a.device, a_scale=(a_scale, (m,)), b_scale=(b_scale, shape), bias=(bias, (n,)))
    return product(GEMM, a, a_scale, b, b_scale, bias, dtype)


@gemm_fp8.register_fake
def _(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
