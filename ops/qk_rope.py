"""RMSNorm and RoPE on queries and keys."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.qk_rope.ref import Operand
from ..kernels.qk_rope.table import QK_ROPE, problem_of
from ..kernels.runtime.table import Launch
from .select import select


def are_alike(q: Operand, k: Operand) -> bool:
    """Whether one launch can take both. They may differ in their number of heads."""

    def form(x: Tensor, weight: Tensor | None, *_: object) -> tuple[object, ...]:
        norm = None if weight is None else (weight.dtype, weight.numel() == x.shape[3])
        return x.shape[:2], x.shape[3], x.dtype, x.device, norm

    return form(*q) == form(*k)


def _check(operand: Operand, rotations: Tensor | None) -> None:
    """Kernels work on bare addresses."""
    x, weight, _, out = operand
    batch, tokens, heads, head_dim = x.shape
    if weight is not None and (weight.shape not in ((head_dim,), (heads * head_dim,)) or weight.device != x.device):
        raise ValueError(
            f"A weight of {tuple(weight.shape)} on {weight.device} does not fit {tuple(x.shape)} on {x.device}."
        )
    if (out.shape, out.dtype, out.device, out.stride(3)) != (x.shape, x.dtype, x.device, 1):
        raise ValueError(f"The output does not fit queries of {tuple(x.shape)}.")
    if rotations is not None:
        fitting = [(items, tokens, own, head_dim / 2, 2, 2) for items in (1, batch) for own in (1, heads)]
        if rotations.shape not in fitting or rotations.device != x.device:
            raise ValueError(f"Rotations do not fit queries of {tuple(x.shape)}: they are {tuple(rotations.shape)}.")


def _adjacent(operand: Operand) -> Operand:
    x, weight, eps, out = operand
    if x.stride(3) == 1 and (weight is None or weight.is_contiguous()):
        return operand
    return x.contiguous(), None if weight is None else weight.contiguous(), eps, out


def planned(q: Operand, k: Operand | None, rotations: Tensor | None, halves: bool = False) -> Launch:
    """`qk_rope_ref` for operands of these shapes and types, which `are_alike`. Only `out` must keep its strides."""
    for operand in (q,) if k is None else (q, k):
        _check(operand, rotations)
    problem = problem_of(q, k, rotations, halves)
    launch = select(QK_ROPE, problem, q[0].device).launch
    packed, first = (2 * problem.head_dim, 4, 2, 1)[not problem.table_by_head :], 3 - problem.table_by_head

    def run(q: Operand, k: Operand | None, rotations: Tensor | None) -> object:
        if rotations is not None and rotations.stride()[first:] != packed:
            rotations = rotations.contiguous()
        return launch(_adjacent(q), k and _adjacent(k), rotations)

    return run


def qk_rope(
    q: Tensor,
    q_weight: Tensor | None,
    q_eps: float,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_eps: float = 0.0,
    rotations: Tensor | None = None,
) -> None:
    """`qk_rope_ref` in place, with rotations [B or 1, L, D / 2, 2, 2] that all heads share."""
    if q_weight is None or (k is not None and k_weight is None):
        raise ValueError("Normalizing queries and keys needs a weight for each.")
    table = None if rotations is None else rotations.unsqueeze(2)
    given = [(x, w, float(eps)) for x, w, eps in ((q, q_weight, q_eps), (k, k_weight, k_eps)) if x is not None]
    given = [each for each in given if each[0].numel()]
    operands = [(x, w, eps, x if x.stride(3) == 1 else x.new_empty(x.shape)) for x, w, eps in given]
    together = len(operands) == 2 and are_alike(*operands)
    for first, second in [operands] if together else [(operand, None) for operand in operands]:
        planned(first, second, table)(first, second, table)  # type: ignore[arg-type]
    for x, _, _, out in operands:
        if out is not x:
            x.copy_(out)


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
