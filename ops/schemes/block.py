"""Symmetric INT8 with a scale for each square tile of the weight, as in TurboDiffusion and `int8_blockwise` files."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ...kernels.blockscale.ref import block_quant_ref
from ..weights import QuantWeight, WeightFormat
from .base import Scheme

BLOCK = 128
# TurboDiffusion's own arithmetic: activations share a scale across 128 tokens, so a token's neighbours affect it.
TILED = "int8_block128_tiles"
BLOCK_SCHEMES = ("int8_block128", TILED)


def quantize(w: Tensor, fmt: WeightFormat) -> QuantWeight:
    """Codes [N, K] and float32 scales [ceil(N / group), ceil(K / group)]; tiles at the edges may be partial."""
    codes, scales = block_quant_ref(w, fmt.group, height=fmt.group, saturate=fmt.scheme == TILED)
    return QuantWeight(fmt, codes, scales.T[:: fmt.group].contiguous())


def decode(weight: QuantWeight, rows: slice) -> Tensor:
    """Also reads scales of [N, ceil(K / group)], whose tiles are one row high."""
    fmt, scale = weight.format, weight.scale
    height = 1 if scale.shape[0] == fmt.out_features else fmt.group
    scale = scale[torch.arange(fmt.out_features, device=scale.device)[rows] // height]
    return weight.codes[rows].float().mul_(scale.repeat_interleave(fmt.group, 1)[:, : fmt.in_features])


SCHEMES = tuple(Scheme(name, partial(WeightFormat, name, group=BLOCK), quantize, decode) for name in BLOCK_SCHEMES)
