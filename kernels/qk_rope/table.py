"""QK-norm and RoPE: `launch(q, q_weight, q_eps, k, k_weight, k_eps, rotations) -> (q, k)`, as `qk_rope_ref`.

The heads of a token are adjacent, and so are its rotations. The weights are contiguous.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..runtime.obstacles import cuda_obstacle, no_obstacle, triton_obstacle
from ..runtime.table import Kernel, Operation, Role, noise
from .ref import qk_rope_ref


class QkRope(NamedTuple):
    batch: int
    tokens: int
    q_heads: int
    k_heads: int  # 0 for no k
    head_dim: int
    across_heads: bool
    dtype: torch.dtype
    weight: torch.dtype
    rotations: torch.dtype | None


def _example(problem: QkRope, device: torch.device) -> tuple[Any, ...]:
    batch, tokens, q_heads, k_heads, head_dim, across, dtype, weight, rotations = problem

    def operand(heads: int, seed: int) -> tuple[Any, ...]:
        x = noise(batch, tokens, heads, head_dim, seed=seed, dtype=dtype, device=device)
        gains = noise(heads * head_dim if across else head_dim, seed=seed + 1, dtype=weight, device=device)
        return (x, gains, 1e-6) if heads else (None, None, 0.0)

    table = rotations and noise(batch, tokens, head_dim // 2, 2, 2, seed=4, dtype=rotations, device=device)
    return *operand(q_heads, 0), *operand(k_heads, 2), table


QK_ROPE = Operation(
    "normalizing queries and keys",
    __package__,
    (
        Kernel("qk_rope_cuda", cuda_obstacle, 0.005),
        Kernel("qk_rope_triton", triton_obstacle, 0.007),
        Kernel("qk_rope_torch", no_obstacle, role=Role.REFERENCE),
    ),
    lambda problem, *operands: qk_rope_ref(*operands),
    _example,
    lambda problem: problem._replace(batch=2, tokens=3),
    lambda result: torch.cat([x for x in result if x is not None], 2),
)
