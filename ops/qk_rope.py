"""RMSNorm and RoPE on queries and keys."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.qk_rope.table import QK_ROPE, QkRope
from .select import select


def _adjacent(x: Tensor) -> Tensor:
    return x if x.stride()[2:] == (x.shape[3], 1) else x.clone(memory_format=torch.contiguous_format)


def qk_rope(
    q: Tensor,
    q_weight: Tensor | None,
    q_eps: float,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_eps: float = 0.0,
    rotations: Tensor | None = None,
) -> None:
    """See `qk_rope_ref`. `k` and `rotations` may be left out, and q and k may be views of one projection."""
    if q_weight is None or (k is not None and k_weight is None):
        raise ValueError("Normalizing queries and keys needs a weight for each.")
    batch, tokens, heads, head_dim = q.shape
    device, dtype, across = q.device, q.dtype, q_weight.numel() != head_dim
    k_heads = 0
    if k is not None and k_weight is not None:
        k_heads = k.shape[2]
        alike = k.shape == (batch, tokens, k_heads, head_dim) and k.dtype is dtype and k.device == device
        if not (alike and k_weight.dtype is q_weight.dtype and across == (k_weight.numel() != head_dim)):
            qk_rope(q, q_weight, q_eps, rotations=rotations)
            return qk_rope(k, k_weight, k_eps, rotations=rotations)
    # Kernels work on bare addresses.
    for weight, count in ((q_weight, heads), (k_weight, k_heads)):
        if (
            count
            and weight is not None
            and (weight.shape != (count * head_dim if across else head_dim,) or weight.device != device)
        ):
            raise ValueError(
                f"A weight of {tuple(weight.shape)} on {weight.device} does not fit {tuple(q.shape)} on {device}."
            )
    if rotations is not None:
        items, *rest = rotations.shape
        if items not in (1, batch) or rest != [tokens, head_dim / 2, 2, 2] or rotations.device != q.device:
            raise ValueError(f"Rotations of shape {tuple(rotations.shape)} do not fit queries of {tuple(q.shape)}.")
        if rotations.stride()[2:] != (4, 2, 1):
            rotations = rotations.contiguous()
    if not q.numel():
        return None
    table = None if rotations is None else rotations.dtype
    launch = select(
        QK_ROPE, QkRope(batch, tokens, heads, k_heads, head_dim, across, dtype, q_weight.dtype, table), device
    ).launch
    keys = (None, None) if k is None or k_weight is None else (_adjacent(k), k_weight.contiguous())
    results = launch(_adjacent(q), q_weight.contiguous(), float(q_eps), *keys, float(k_eps), rotations)
    for x, result in zip((q, k), results, strict=True):
        if x is not None and result is not x:
            x.copy_(result)
    return None


@torch.library.custom_op("w8a8::qk_rope", mutates_args=("q", "k"))
def qk_rope_op(
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k: Tensor | None,
    k_weight: Tensor | None,
    k_eps: float,
    rotations: Tensor | None,
) -> None:
    qk_rope(q, q_weight, q_eps, k, k_weight, k_eps, rotations)


@qk_rope_op.register_fake
def _(*arguments: object) -> None:
    return None
