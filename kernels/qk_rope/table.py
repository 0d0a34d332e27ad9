"""QK-norm and RoPE: `launch(q, k, rotations) -> the results`, as `qk_rope_ref`. k and the rotations may be None.

The values of a head are adjacent, and so are a token's rotations. The weights are contiguous.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..runtime.obstacles import cuda_obstacle, no_obstacle, triton_obstacle
from ..runtime.table import Kernel, Operation, Role, noise
from .ref import Operand, qk_rope_ref


class QkRope(NamedTuple):
    batch: int
    tokens: int
    q_heads: int
    k_heads: int  # 0 for no k
    head_dim: int
    across_heads: bool
    dtype: torch.dtype
    weight: torch.dtype | None  # None for no norm
    rotations: torch.dtype | None
    halves: bool = False
    table_by_head: bool = False


def problem_of(q: Operand, k: Operand | None, rotations: torch.Tensor | None, halves: bool = False) -> QkRope:
    x, weight, _, _ = q
    batch, tokens, heads, head_dim = x.shape
    norm = (False, x.dtype, None) if weight is None else (weight.numel() != head_dim, x.dtype, weight.dtype)
    table = (None, False, False) if rotations is None else (rotations.dtype, halves, rotations.shape[2] > 1)
    return QkRope(batch, tokens, heads, 0 if k is None else k[0].shape[2], head_dim, *norm, *table)


def _example(problem: QkRope, device: torch.device) -> tuple[Any, ...]:
    batch, tokens, q_heads, k_heads, head_dim, across, dtype, weight, rotations, _, by_head = problem

    def operand(heads: int, seed: int) -> Operand:
        x = noise(batch, tokens, heads, head_dim, seed=seed, dtype=dtype, device=device)
        gains = noise(heads * head_dim if across else head_dim, seed=seed + 1, dtype=weight or dtype, device=device)
        return x, gains if weight else None, 1e-6, torch.zeros_like(x)

    shape = batch, tokens, q_heads if by_head else 1, head_dim // 2, 2, 2
    table = rotations and noise(*shape, seed=4, dtype=rotations, device=device)
    return operand(q_heads, 0), operand(k_heads, 2) if k_heads else None, table


QK_ROPE = Operation(
    "normalizing queries and keys",
    __package__,
    (
        Kernel("qk_rope_cuda", cuda_obstacle, 0.005),
        Kernel("qk_rope_triton", triton_obstacle, 0.007),
        Kernel("qk_rope_torch", no_obstacle, role=Role.REFERENCE),
    ),
    lambda problem, q, k, rotations: qk_rope_ref(q, k, rotations, problem.halves),
    _example,
    lambda problem: problem._replace(batch=2, tokens=3),
    lambda result: torch.cat([x for x in result if x is not None], 2),
)
