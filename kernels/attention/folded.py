"""The pre-pass from q and k before their norm and RoPE: `launch(streams, v, mask, scale)`, as `TwoPasses.prepare`.

It gives the bits that `qk_rope_cuda` and then the plain pre-pass would, and writes neither q nor k.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..qk_rope.ref import Operand, qk_rope_ref
from ..qk_rope.table import QK_ROPE, QkRope
from ..runtime.nvrtc import FLOAT_NAMES, HALF_NAMES
from ..runtime.obstacles import cuda_obstacle
from ..runtime.table import Kernel, Operation
from .layout import LOG2E, TILE, Quantized
from .passes import Needs
from .ref import prepare_ref
from .table import ATTENTION

MOST_STREAMS = 2
Stream = tuple[Operand, Operand, Tensor]
"""q, k and their rotations for a run of tokens, as `qk_rope_ref` takes them. The streams' tokens follow each other."""


class Folded(NamedTuple):
    needs: Needs  # with as many queries as keys
    weight: torch.dtype
    rotations: torch.dtype


def can_fold(rope: QkRope) -> bool:
    """Whether it is q and k together, with a norm by head and interleaved rotations that all heads share."""
    usual = rope.k_heads > 0 and not (rope.across_heads or rope.halves or rope.table_by_head)
    typed = rope.dtype in HALF_NAMES and rope.weight in FLOAT_NAMES and rope.rotations in FLOAT_NAMES
    return usual and typed and rope.head_dim in (64, 128)


def _reference(
    problem: Folded, streams: Sequence[Stream], v: Tensor, mask: Tensor | None, scale: float
) -> tuple[Quantized, None]:
    parts: list[Any] = [qk_rope_ref(*stream) for stream in streams]
    q, k = (torch.cat(each, 1).transpose(1, 2) for each in zip(*parts, strict=True))
    to = prepare_ref(q, k, v, mask, scale, problem.needs.attention.half_pv)
    return to._replace(v=to.v ^ -128) if problem.needs.unsigned_v else to, None


def _example(problem: Folded, device: torch.device) -> tuple[Any, ...]:
    batch, heads, kv_heads, tokens, _, width, dtype, *_ = attention = problem.needs.attention
    streams = [
        QK_ROPE.example(QkRope(batch, count, heads, kv_heads, width, False, dtype, *problem[1:]), device)
        for count in (tokens // 3, tokens - tokens // 3)
    ]
    for weight in (streams[1][0][1], streams[1][1][1]):
        weight.neg_()  # or both streams would have the same
    return streams, *ATTENTION.example(attention, device)[2:4], width / LOG2E  # which makes q as large as k


def _shrink(problem: Folded) -> Folded:
    attention = problem.needs.attention._replace(batch=2, heads=6, kv_heads=3, queries=75, keys=75)
    return problem._replace(needs=problem.needs._replace(attention=attention, flags=0))


def _values(result: tuple[Quantized, Any]) -> Tensor:
    """What the codes stand for. Those of v count by size, which has no jump where unsigned ones pass 127."""
    x = result[0]
    k = x.k.unflatten(2, (-1, TILE // 8, 4, 2)) * x.k_scale[:, :, :, None, :, None, None]
    v = x.v.float().abs() * x.v_scale[:, :, None, :, None] + x.v_mean[:, :, None, :, None]
    return torch.cat([(x.q * x.q_scale[..., None]).flatten(), k.flatten(), v.flatten()])


FOLDED = Operation(
    "INT8 attention's pre-pass with the norm and RoPE",
    __package__,
    (Kernel("prepare_folded", cuda_obstacle, 0.01),),
    _reference,
    _example,
    _shrink,
    _values,
)
