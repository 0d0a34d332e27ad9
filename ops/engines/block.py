"""Block-scaled INT8 on tensor cores."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.blockscale.gemm_hopper import BLOCK, gemm_block_hopper
from ...kernels.gemm.epilogue import Epilogue
from ...kernels.quantize.prologue import PLAIN
from ...kernels.runtime.device import card, triton_obstacle
from ..feed import Feed, Sink
from ..schemes.block import BLOCK_SCHEMES, TILED
from ..weights import LowRank, QuantWeight, WeightFormat
from .base import Engine
from .fusing import deliver, epilogue_for

BLOCKS = (64, 128)


def _obstacle(fmt: WeightFormat, device: torch.device) -> str | None:
    if fmt.group not in BLOCKS:
        return f"the kernels take blocks of 64 or 128, not {fmt.group}"
    return triton_obstacle(device)


def quantize_input(feed: Feed, block: int, tiled: bool) -> tuple[Tensor, Tensor]:
    """Int8 codes [M, K] and float32 scales [ceil(K / block), M]."""
    from ...kernels.blockscale.quantize_triton import block_quant

    prologue = feed.prologue
    if prologue.norm is None and prologue.scale is None and prologue.shift is None:
        return block_quant(feed.x, block, tiled, prologue)
    return block_quant(feed.dense(), block, tiled, PLAIN)  # a norm needs whole rows, and this kernel sees tiles


def gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor, block: int) -> Tensor:
    """`gemm_block_ref` on the fastest kernel that takes these operands."""
    facts = card(a.device)
    if facts.sm == 90 and block == BLOCK and gemm_block_hopper(a, a_scale, b, b_scale, epilogue, out) is not None:
        return out
    from ...kernels.blockscale.gemm_triton import block_tile, gemm_block

    return gemm_block(a, a_scale, b, b_scale, epilogue, out, block_tile(facts, block, a.shape[0]))


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    fmt = weight.format
    a, a_scale = feed.cached(quantize_input, fmt.group, fmt.scheme == TILED)
    epilogue, out = epilogue_for(feed, fmt.out_features, bias, side, sink)
    return deliver(gemm(a, a_scale, weight.codes, weight.scale.contiguous(), epilogue, out, fmt.group), sink)


ENGINE = Engine("tc", lambda fmt: fmt.scheme in BLOCK_SCHEMES, _obstacle, run)
