"""QK-norm and RoPE in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.memory import row_chunks

Operand = tuple[Tensor, Tensor | None, float, Tensor]
"""x [B, L, heads, D], its norm's weight and epsilon, and where the result goes, which may be x."""


def qk_rope_ref(
    q: Operand, k: Operand | None, rotations: Tensor | None, halves: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`out = R (x * weight / sqrt(mean(x^2) + eps))` in float32.

    A weight of [D] normalizes each head, one of [heads * D] all of them together, and None nothing. `rotations` is
    [B or 1, L, heads or 1, D / 2, 2, 2]: the matrix R of each pair of a head's values. A pair is two neighbours, or
    with `halves` one value of each half of the head.
    """
    for x, weight, eps, out in (q,) if k is None else (q, k):
        for rows in row_chunks(x.shape[1], x[:, :1].numel()):
            y = x[:, rows].float()
            if weight is not None:
                runs = y.flatten(2).unflatten(2, (-1, weight.numel()))
                y = torch.nn.functional.rms_norm(runs, weight.shape, weight.float(), eps).reshape(y.shape)
            if rotations is not None:
                pairs, matrices = y.unflatten(3, (2, -1)).mT if halves else y.unflatten(3, (-1, 2)), rotations[:, rows]
                y = (matrices[..., 0] * pairs[..., :1]).addcmul_(matrices[..., 1], pairs[..., 1:])
                y = (y.mT if halves else y).flatten(3)
            out[:, rows] = y
    return q[3], k and k[3]
