"""What the codes of a weight-only format stand for, in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..sparse.compressed import expand
from .packing import Layout, unpack

MIDDLE = 8  # the zero point of symmetric INT4


def minifloat_values(bits: int, device: torch.device) -> Tensor:
    """What each code of E3M2 or E2M2 stands for. There are subnormals, and no infinity or NaN."""
    code = torch.arange(1 << bits - 1, device=device)
    exponent, bias = code >> 2, (1 << bits - 4) - 1
    positive = ((code & 3) / 4 + (exponent > 0)) * 2.0 ** (exponent.clamp_min(1) - bias)
    return torch.cat([positive, -positive]).float()


def in_groups(values: Tensor, layout: Layout) -> Tensor:
    """[R, stored] -> [R, groups, the stored values of one], the last group filled up with zeros."""
    size = (layout.group or layout.k) * layout.stored // layout.k
    return torch.nn.functional.pad(values, (0, -layout.stored % size)).unflatten(1, (layout.groups, size))


def dequantize_ref(
    layout: Layout, codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None, rows: slice = slice(None)
) -> Tensor:
    """Some rows of the weight, in float32."""
    codes = codes[rows] if layout.bits == 8 else unpack(codes[rows], layout.bits, layout.stored)
    values = minifloat_values(layout.bits, codes.device)[codes.int()] if layout.bits in (5, 6) else codes.float()
    groups = in_groups(values, layout)
    if layout.bits == 4:
        groups -= MIDDLE if zero is None else zero[rows, :, None]
    values = groups.mul_(scale.reshape(-1, layout.groups).expand(layout.n, -1)[rows, :, None]).flatten(1)[
        :, : layout.stored
    ]
    return values if meta is None else expand(values, meta[rows])
