"""INT8 attention: `launch(q, k, v, mask, scale) -> out`, as `attention_ref`.

q is [batch, heads, queries, head dim], and k and v are [batch, kv heads, keys, head dim], all of one type and with any
strides. `mask` is None or [batch or 1, keys]: boolean with True to keep a key, or additive. An item with no key left
gives zeros. `out` has q's shape, and is [batch, queries, heads, head dim] in memory.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ..runtime.obstacles import cuda_obstacle, hopper_obstacle, no_obstacle, triton_obstacle
from ..runtime.table import Kernel, Operation, Role, noise
from .layout import WIDEST, padded, width_of
from .ref import attention_ref

_MOST_ROWS = 1 << 27  # the CUDA kernels count 16-byte chunks in 32 bits, and a row has up to 32
_TIMED_TOKENS, _TIMED_HEADS = 4096, 24


class Attention(NamedTuple):
    batch: int
    heads: int
    kv_heads: int  # each serves `heads // kv_heads` neighbouring heads
    queries: int
    keys: int
    head_dim: int
    dtype: torch.dtype
    masked: bool = False
    half_pv: bool = False  # probabilities and values in float16, not in 8 bits

    @property
    def width(self) -> int:
        return width_of(self.head_dim)

    @property
    def fits(self) -> bool:
        """Whether the kernels take it."""
        if min(self[:6]) < 1 or self.heads % self.kv_heads or self.head_dim % 8 or self.head_dim > WIDEST:
            return False
        rows = self.batch * max(self.heads * padded(self.queries), self.kv_heads * padded(self.keys))
        return self.dtype in (torch.bfloat16, torch.float16, torch.float32) and rows <= _MOST_ROWS


def _example(problem: Attention, device: torch.device) -> tuple[Any, ...]:
    batch, heads, kv_heads, queries, keys, head_dim, dtype, masked, _ = problem
    q, k, v = (
        noise(batch, tokens, count, head_dim, seed=seed, dtype=dtype, device=device).transpose(1, 2)
        for seed, (count, tokens) in enumerate([(heads, queries), (kv_heads, keys), (kv_heads, keys)])
    )
    return q, k, v, noise(batch, keys, seed=3, device=device) > -1 if masked else None, head_dim**-0.5


def _search(problem: Attention) -> tuple[Hashable, Attention]:
    heads = min(problem.batch * problem.heads, _TIMED_HEADS)
    queries, keys = min(problem.queries, _TIMED_TOKENS), min(problem.keys, _TIMED_TOKENS)
    return (queries > 1024, keys > 1024, *problem[5:]), Attention(1, heads, heads, queries, keys, *problem[5:])


ATTENTION = Operation(
    "INT8 attention",
    __package__,
    (  # The Hopper kernel rounds probabilities in tiles of 128 keys, so its noise is not the reference's.
        Kernel("attention_hopper", hopper_obstacle, 0.012),
        Kernel("attention_mma", cuda_obstacle, 0.005),
        Kernel("attention_triton", triton_obstacle, 0.007),
        Kernel("attention_torch", no_obstacle, role=Role.REFERENCE, backend="reference"),
    ),
    lambda problem, q, k, v, mask, scale: attention_ref(q, k, v, mask, scale, problem.half_pv),
    _example,
    # Several blocks of queries, and enough keys to go round every ring of stages, both with a remainder.
    lambda problem: problem._replace(batch=1, heads=4, kv_heads=2, queries=200, keys=710),
    search=_search,
)
