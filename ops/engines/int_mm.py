"""W8A8 through `torch._int_mm`: no Triton and no compiler, and it runs on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.runtime.device import card
from ...kernels.runtime.memory import row_chunks
from ..feed import Feed, Sink
from ..schemes.int8 import W8A8_SCHEMES, dense_codes, row_scales
from ..weights import LowRank, QuantWeight, WeightFormat
from .base import Engine, finish

_CPU_HAS_INT8 = torch.cpu._is_vnni_supported()


def _obstacle(fmt: WeightFormat, device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"torch has no INT8 matmul on {device.type}"
    if not card(device).int8_library:
        return f"{card(device).name} has no dependable INT8 matmul in torch"
    if fmt.in_features % 8 or fmt.out_features % 8:
        return "torch._int_mm needs both widths to be multiples of 8"
    return None


def _product(a: Tensor, b: Tensor) -> Tensor:
    tokens = a.shape[0]
    if not a.is_cuda and not _CPU_HAS_INT8:
        # Without VNNI torch._int_mm is a plain loop, many times slower. Float32 sums 1024 such products exactly.
        with torch.autocast("cpu", enabled=False):
            parts = [(x.float() @ w.float().T).int() for x, w in zip(a.split(1024, 1), b.split(1024, 1), strict=True)]
        return sum(parts[1:], parts[0])
    if a.is_cuda and tokens % 32:  # cuBLASLt refuses 16 rows or fewer, and ragged counts on some cards
        a = torch.nn.functional.pad(a, (0, 0, 0, -tokens % 32))
    return torch._int_mm(a, b.T)[:tokens]


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    fmt = weight.format
    a, a_scale = feed.int8(fmt.rotation)
    y = feed.x.new_empty((feed.tokens, fmt.out_features))
    for columns in row_chunks(fmt.out_features, fmt.in_features):
        b, b_scale = dense_codes(weight, columns), row_scales(weight, columns).T
        for rows in row_chunks(feed.tokens, b.shape[0]):
            part = (_product(a[rows], b) * a_scale[rows, None]).mul_(b_scale)
            y[rows, columns] = part if bias is None else part.add_(bias[columns])
    return finish(y, feed, side, sink)


ENGINE = Engine("int_mm", lambda fmt: fmt.scheme in W8A8_SCHEMES, _obstacle, run)
