"""Block-scaled INT8 on tensor cores."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.device import card, triton_obstacle
from ...kernels.prologue import PLAIN
from ..feed import Feed, Sink
from ..schemes.block import BLOCK_SCHEMES, TILED
from ..weights import LowRank, QuantWeight, WeightFormat
from .base import Engine
from .fusing import deliver, epilogue_for


def _obstacle(fmt: WeightFormat, device: torch.device) -> str | None:
    if fmt.group not in (64, 128):
        return f"the kernels take blocks of 64 or 128, not {fmt.group}"
    return triton_obstacle(device)


def _quantize(feed: Feed, block: int, tiled: bool) -> tuple[Tensor, Tensor]:
    from ...kernels.block_quant import block_quant

    prologue = feed.prologue
    if prologue.norm is None and prologue.scale is None and prologue.shift is None:
        return block_quant(feed.x, block, tiled, prologue)
    return block_quant(feed.dense(), block, tiled, PLAIN)  # a norm needs whole rows, and this kernel sees tiles


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    from ...kernels.gemm_block import block_tile, gemm_block

    fmt = weight.format
    a, a_scale = feed.cached(_quantize, fmt.group, fmt.scheme == TILED)
    epilogue, out = epilogue_for(feed, fmt.out_features, bias, side, sink)
    tile = block_tile(card(a.device), fmt.group, feed.tokens)
    return deliver(gemm_block(a, a_scale, weight.codes, weight.scale.contiguous(), epilogue, out, tile), sink)


ENGINE = Engine("tc", lambda fmt: fmt.scheme in BLOCK_SCHEMES, _obstacle, run)
