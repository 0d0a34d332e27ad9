"""The work that a GEMM does on its result before writing it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Epilogue(NamedTuple):
    """`residual + gate * (y + bias + t up^T)` for y [M, N]; every term is optional.

    All have the output's dtype. `bias`, `t` [M, r] and `up` [N, r] are contiguous, with r a multiple of 16. `gate` is
    [B, N], each row serving M / B consecutive tokens. `residual` is [M, N] and may be the output itself.
    """

    bias: Tensor | None = None
    t: Tensor | None = None
    up: Tensor | None = None
    gate: Tensor | None = None
    residual: Tensor | None = None


def finish_in_torch(y: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
    """The terms after the bias, for kernels that have none. `y` [M, N] is overwritten."""
    _, t, up, gate, residual = epilogue
    if t is not None and up is not None:
        y.addmm_(t, up.T)
    if gate is not None:
        y.unflatten(0, (gate.shape[0], -1)).mul_(gate[:, None])
    if residual is not None:
        return torch.add(y, residual, out=out)
    return y if y is out else out.copy_(y)
