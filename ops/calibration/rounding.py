"""Error-compensated rounding, after GPTQ (Frantar et al., 2022)."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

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
