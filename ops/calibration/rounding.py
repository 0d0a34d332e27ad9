"""Error-compensated rounding, after GPTQ (Frantar et al., 2022)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.quantize.prologue import CODE_LIMITS
from ...kernels.quantize.ref import round_rows
from ...kernels.quantize.rotation import rotate
from ...kernels.weight_only.packing import pack
from ..schemes import decode
from ..weights import QuantWeight

# Columns are rounded a wave at a time. Only the columns of one wave cannot make up for each other, which loses little
# and takes 256 steps for any width in place of one a column.
_WAVES = 256


def round_compensated(weight: Tensor, h: Tensor, snap: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """Round float32 [N, K] so that later columns make up for the errors of earlier ones, as far as H [K, K] allows.

    `snap(values, columns)` gives the nearest values that the format can hold. With H = U U^T and U upper triangular,
    the cost of an error E is |E U|^2, and a wave J adds least to it by aiming at W_J + E_<J U_<J,J U_JJ^-1.
    """
    width = weight.shape[1]
    step = -(-width // _WAVES)
    u = torch.linalg.cholesky(h.flip(0, 1)).flip(0, 1)
    error = torch.zeros_like(weight)
    for start in range(0, width, step):
        wave = slice(start, min(start + step, width))
        carried = error[:, :start] @ u[:start, wave]
        target = weight[:, wave] + torch.linalg.solve_triangular(u[wave, wave], carried, upper=True, left=False)
        error[:, wave] = weight[:, wave] - snap(target, wave)
    return weight - error


def can_compensate(weight: QuantWeight) -> bool:
    """Whether it is dense, and stands for `step * code + offset`. FP6 and FP5 go through a table."""
    return not weight.format.sparse and (weight.codes.dtype in CODE_LIMITS or weight.format.scheme == "int4_weight")


def compensate(weight: Tensor, nearest: QuantWeight, h: Tensor) -> QuantWeight:
    """Better codes for the scales of `nearest`, so that format, size and speed stay. H is in the rotated basis."""
    int4 = nearest.format.scheme == "int4_weight"

    def rounded(values: Tensor, steps: Tensor) -> Tensor:
        if int4:
            return (values / steps).round_().clamp_(0, 15).to(torch.uint8)
        return round_rows(values, nearest.codes.dtype, steps)[0]

    def holding(codes: Tensor) -> QuantWeight:
        return replace(nearest, codes=pack(codes, 4) if int4 else codes)

    def filled(code: int) -> Tensor:
        return decode(holding(torch.full_like(weight, code).to(nearest.codes.dtype)))

    offsets = filled(0)
    steps = filled(1).sub_(offsets)
    values = rotate(weight, nearest.format.rotation) - offsets
    del offsets
    values = round_compensated(values, h, lambda part, wave: rounded(part, steps[:, wave]).float() * steps[:, wave])
    return holding(rounded(values, steps))
