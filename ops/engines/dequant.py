"""Quantized weights, float matmul. Runs every format on every device."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.runtime.memory import row_chunks
from ..feed import Feed, Sink
from ..schemes import decode
from ..weights import LowRank, QuantWeight
from .base import Engine, finish


def matmul_into(y: Tensor, rows: slice, x: Tensor, w: Tensor, bias: Tensor | None) -> None:
    """Fill the columns of y that belong to `w`, those `rows` of the float weight."""
    if bias is None:
        torch.mm(x, w.T, out=y[:, rows])
    else:
        torch.addmm(bias[rows].to(x.dtype), x, w.T, out=y[:, rows])


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    fmt = weight.format
    x = feed.rotated(fmt.rotation)
    y = x.new_empty((feed.tokens, fmt.out_features))
    for rows in row_chunks(fmt.out_features, fmt.in_features):
        matmul_into(y, rows, x, decode(weight, rows).to(x.dtype), bias)
    return finish(y, feed, side, sink)


ENGINE = Engine("dequant", lambda fmt: True, lambda fmt, device: None, run)
