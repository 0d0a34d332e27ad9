"""The block-scaled quantizer and GEMM as ops. They run the kernels on a GPU and the references elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...kernels.blockscale.table import BLOCK_GEMM, BLOCK_QUANTIZE, BLOCKS, BlockQuantize
from ..feed import Feed
from .operands import check_codes, check_operands, product, run


def _count_blocks(width: int, block: int) -> int:
    if block not in BLOCKS:
        raise ValueError(f"The block size must be 64 or 128, not {block}.")
    return -(-width // block)


@torch.library.custom_op("w8a8::block_quant", mutates_args=())
def block_quant(
    x: Tensor, block: int = 128, tiled: bool = False, input_act: str | None = None
) -> tuple[Tensor, Tensor]:
    """x [..., K], or [..., 2K] for a gated activation -> int8 codes [M, K] and float32 scales [ceil(K / block), M]."""
    feed = Feed(x, input_act)
    _count_blocks(feed.features, block)
    problem = BlockQuantize(feed.tokens, x.shape[-1], x.dtype, input_act, 0, block, tiled)
    return run(BLOCK_QUANTIZE, problem, feed.x, feed.prologue, None)


@block_quant.register_fake
def _(x: Tensor, block: int = 128, tiled: bool = False, input_act: str | None = None) -> tuple[Tensor, Tensor]:
    feed = Feed(x, input_act)
    scales = x.new_empty((_count_blocks(feed.features, block), feed.tokens), dtype=torch.float32)
    return x.new_empty((feed.tokens, feed.features), dtype=torch.int8), scales


@torch.library.custom_op("w8a8::gemm_block", mutates_args=())
def gemm_block(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, block: int = 128
) -> Tensor:
    """`block_quant`'s results times int8 b [N, K] with a scale for each square tile, plus bias -> [M, N] in `dtype`."""
    m, n, k = check_codes("gemm_block", torch.int8, a, b)
    across, down = _count_blocks(k, block), _count_blocks(n, block)
    operands = {"a_scale": (a_scale, (across, m)), "b_scale": (b_scale, (down, across)), "bias": (bias, (n,))}
    check_operands("gemm_block", a.device, **operands)
    return product(BLOCK_GEMM, a, a_scale, b, b_scale, bias, dtype, block=block)


@gemm_block.register_fake
def _(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, dtype: torch.dtype, block: int = 128) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
