"""QK-norm and RoPE for NVIDIA cards: `qk_rope_cuda.cu`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime import driver, nvrtc
from ..runtime.device import Card
from ..runtime.memory import realigned
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .ref import Operand
from .table import QkRope

PARAMS = Params(
    *(
        field
        for x in "qk"
        for field in (
            ("const TYPE::Bits*", x),
            ("const WEIGHT::Bits*", f"{x}_weight"),
            ("TYPE::Bits*", f"{x}_out"),
            ("i64", f"{x}_item {x}_token {x}_head {x}_out_item {x}_out_token {x}_out_head"),
        )
    ),
    ("const TABLE::Bits*", "table"),
    ("i64", "table_item table_token"),
    ("float", "q_eps k_eps"),
    ("int", "tokens"),
)
_ABSENT = (0,) * 9


def _lanes(problem: QkRope) -> int:
    return 1 << (problem.head_dim // 8 - 1).bit_length()


def configs(problem: QkRope, card: Card) -> list[int]:
    """A block's threads: enough that each holds at most six heads, or three with their own rotations."""
    typed = {problem.dtype, problem.weight, problem.rotations} - {None} <= FLOAT_NAMES.keys()
    if not typed or problem.head_dim % 8 or problem.head_dim > 256:
        return []
    needed = max(problem.q_heads, problem.k_heads) * _lanes(problem) / 6
    if problem.table_by_head and needed <= 256:
        needed *= 2
    return [threads for threads in (128, 256, 512) if threads >= needed][:1]


def source(threads: int, problem: QkRope) -> str:
    return nvrtc.source(
        PARAMS,
        *("include/norm_rope.cuh", "qk_rope/qk_rope_cuda.cu"),
        TYPE=FLOAT_NAMES[problem.dtype],
        WEIGHT=FLOAT_NAMES[problem.weight or problem.dtype],
        TABLE=FLOAT_NAMES[problem.rotations or problem.dtype],
        D=problem.head_dim,
        LANES=_lanes(problem),
        Q_HEADS=problem.q_heads,
        K_HEADS=problem.k_heads,
        NORM=problem.weight is not None,
        ACROSS_HEADS=problem.across_heads,
        ROTATE=problem.rotations is not None,
        HALVES=problem.halves,
        TABLE_BY_HEAD=problem.table_by_head,
        THREADS=threads,
    )


def build(threads: int, problem: QkRope, device: torch.device) -> Launch:
    function = driver.Function(source(threads, problem), "w8a8_qk_rope", device, threads, overlap=True)
    start = function.bind(problem.batch * problem.tokens * (2 if problem.k_heads else 1), PARAMS)
    size, table_size = problem.dtype.itemsize, (problem.rotations or problem.dtype).itemsize

    def fields(x: Tensor, weight: Tensor | None, eps: float, out: Tensor) -> tuple[int, ...] | None:
        """Addresses and strides, or None unless all are multiples of 16 bytes."""
        x_at, weight_at, out_at = x.data_ptr(), 0 if weight is None else weight.data_ptr(), out.data_ptr()
        (a, b, c, _), (d, e, f, _) = x.stride(), out.stride()
        odd = (x_at | weight_at | out_at | (a | b | c | d | e | f) * size) & 15
        return None if odd else (x_at, weight_at, out_at, a, b, c, d, e, f)

    def launch(q: Operand, k: Operand | None, rotations: Tensor | None) -> tuple[Tensor, Tensor | None]:
        queries, keys = fields(*q), _ABSENT if k is None else fields(*k)
        table_at = table_item = table_token = 0
        if rotations is not None:
            table_at, (table_item, table_token, *_) = rotations.data_ptr(), rotations.stride()
            table_item *= rotations.size(0) > 1
        if queries is None or keys is None or (table_at | (table_item | table_token) * table_size) & 15:
            a, b = launch(_aligned(q), k and _aligned(k), realigned(rotations))
            return q[3].copy_(a), None if k is None or b is None else k[3].copy_(b)
        start(*queries, *keys, table_at, table_item, table_token, q[2], k[2] if k else 0.0, problem.tokens)
        return q[3], k and k[3]

    return launch


def _aligned(operand: Operand) -> Operand:
    x, weight, eps, _ = operand
    x = x.new_empty(x.shape).copy_(x)
    return x, realigned(weight), eps, x
