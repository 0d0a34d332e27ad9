"""QK-norm and RoPE in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.memory import row_chunks


def qk_rope_ref(
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k: Tensor | None,
    k_weight: Tensor | None,
    k_eps: float,
    rotations: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """`x = R (x * weight / sqrt(mean(x^2) + eps))` in place and in float32, for q and k [B, L, heads, D].

    A weight of [D] normalizes each head, one of [heads * D] all of them together. `rotations` is
    [B or 1, L, D / 2, 2, 2]: the matrix R of each adjacent pair of a head's values.
    """
    for x, weight, eps in ((q, q_weight, q_eps), (k, k_weight, k_eps)):
        if x is None or weight is None:
            continue
        for rows in row_chunks(x.shape[1], x[:, :1].numel()):
            part = x[:, rows]
            y = torch.nn.functional.rms_norm(
                part.float().flatten(2).unflatten(2, (-1, weight.numel())), weight.shape, weight.float(), eps
            ).reshape(part.shape)
            if rotations is not None:
                pairs, matrices = y.unflatten(3, (-1, 1, 2)), rotations[:, rows, None]
                y = (matrices[..., 0] * pairs[..., 0]).addcmul_(matrices[..., 1], pairs[..., 1]).flatten(3)
            part.copy_(y)
    return q, k
