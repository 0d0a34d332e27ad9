"""The work that a GEMM does on its result before writing it, and the plain-torch reference of the whole product."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..quantize.prologue import per_token
from ..runtime.memory import row_chunks


class Epilogue(NamedTuple):
    """`residual + gate * (y + bias + t up^T)` for y [M, N]; every term is optional.

    `t` [M, r] and `up` [N, r] are contiguous and in the output's dtype, with r a multiple of 16. `gate` is [B, N],
    each row serving M / B consecutive tokens. `residual` is [M, N] and may be the output itself.
    """

    bias: Tensor | None = None
    t: Tensor | None = None
    up: Tensor | None = None
    gate: Tensor | None = None
    residual: Tensor | None = None


def gemm_dense_ref(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
    """out [M, N] = epilogue((a b^T) * a_scale [M] * b_scale [N or 1]) for int8 a [M, K] and b [N, K].

    Float64 holds the integer sums exactly.
    """
    bias, t, up, gate, residual = epilogue
    weights = b.double().T
    for rows in row_chunks(a.shape[0], max(b.shape)):
        y = (a[rows].double() @ weights).float() * a_scale[rows, None] * b_scale.reshape(1, -1)
        if bias is not None:
            y += bias
        if t is not None and up is not None:
            y += t[rows].float() @ up.float().T
        if gate is not None:
            y *= per_token(gate, a.shape[0], rows)
        out[rows] = y if residual is None else y + residual[rows]
    return out


def project_codes_ref(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor:
    """(a * a_scale) down^T for int8 a [M, K] and float down [r, K] -> [M, r] in down's dtype."""
    return (a.float() @ down.float().T * a_scale[:, None]).to(down.dtype)


HALF_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}  # as PTX and ptx.cuh spell them
