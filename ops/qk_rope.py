"""RMSNorm and RoPE on queries and keys: a kernel that has passed its check, or plain torch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.runtime.device import is_capturing, triton_obstacle
from ..kernels.runtime.log import warn_once
from ..kernels.runtime.memory import row_chunks
from ..kernels.runtime.table import noise
from .selfcheck import failure

_Implementation = Callable[..., None]
_chosen: dict[tuple[object, ...], _Implementation] = {}


def qk_rope_ref(
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k: Tensor | None,
    k_weight: Tensor | None,
    k_eps: float,
    rotations: Tensor | None,
) -> None:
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


def _choose(q: Tensor, q_weight: Tensor, k: Tensor | None, rotations: Tensor | None) -> _Implementation:
    """Try the kernel with the head counts and types that it is about to get, which also compiles it."""
    if triton_obstacle(q.device) is not None:
        return qk_rope_ref
    from ..kernels.qk_rope.qk_rope_triton import qk_rope as kernel

    def outcome(implementation: _Implementation) -> Tensor:
        def like(x: Tensor, seed: int) -> Tensor:
            return noise(2, 3, *x.shape[2:], seed=seed).to(x)

        def weight(x: Tensor) -> Tensor:
            return noise(x.shape[3] * (1 if len(q_weight) == x.shape[3] else x.shape[2])).to(q_weight)

        a, b = like(q, 1), None if k is None else like(k, 2)
        table = None if rotations is None else like(rotations, 3)
        implementation(a, weight(a), 1e-6, b, None if b is None else weight(b), 1e-6, table)
        return a if b is None else torch.cat([a, b], 2)

    if not is_capturing(q.device):
        if reason := failure(lambda: (outcome(kernel), outcome(qk_rope_ref)), tolerance=0.01):
            warn_once(f"normalizing queries and keys in plain torch: {reason}")
            return qk_rope_ref
    return kernel


def _is_packed(x: Tensor, weight: Tensor, across_heads: bool) -> bool:
    _, _, heads, head_dim = x.shape
    fits = weight.shape == (heads * head_dim if across_heads else head_dim,) and weight.device == x.device
    return fits and weight.is_contiguous() and x.stride()[2:] == (head_dim, 1)


def _suits_kernel(q: Tensor, q_weight: Tensor, k: Tensor | None, k_weight: Tensor | None, across_heads: bool) -> bool:
    """The kernel works on bare addresses, so anything unusual goes to torch, which checks."""
    if k is not None and k_weight is not None:
        alike = k.shape[:2] == q.shape[:2] and k.shape[3] == q.shape[3] and k.device == q.device
        if not (alike and k.dtype == q.dtype and k_weight.dtype == q_weight.dtype):
            return False
        if not _is_packed(k, k_weight, across_heads):
            return False
    return q.numel() > 0 and _is_packed(q, q_weight, across_heads)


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
    if rotations is not None:
        items, *rest = rotations.shape
        if items not in (1, batch) or rest != [tokens, head_dim / 2, 2, 2] or rotations.device != q.device:
            raise ValueError(f"Rotations of shape {tuple(rotations.shape)} do not fit queries of {tuple(q.shape)}.")
        if rotations.stride()[2:] != (4, 2, 1):
            rotations = rotations.contiguous()
    across = q_weight.numel() != head_dim
    implementation: _Implementation = qk_rope_ref
    if _suits_kernel(q, q_weight, k, k_weight, across):
        key = q.device, q.dtype, heads, head_dim, across, None if k is None else k.shape[2], rotations is None
        if key not in _chosen:
            _chosen[key] = _choose(q, q_weight, k, rotations)
        implementation = _chosen[key]
    implementation(q, q_weight, float(q_eps), k, k_weight, float(k_eps), rotations)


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
