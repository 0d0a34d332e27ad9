"""The dense product in plain torch."""

from __future__ import annotations

from torch import Tensor

from ..quantize.prologue import per_token
from ..runtime.memory import row_chunks
from .epilogue import Epilogue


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
