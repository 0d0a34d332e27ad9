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
from .table import QkRope

PARAMS = Params(
    ("TYPE::Bits*", "q k"),
    ("const WEIGHT::Bits*", "q_weight k_weight"),
    ("const TABLE::Bits*", "table"),
    ("i64", "q_item_stride q_token_stride k_item_stride k_token_stride table_item_stride table_token_stride"),
    ("float", "q_eps k_eps"),
    ("int", "tokens"),
)
_ABSENT = (0, 0, 0)


def _lanes(problem: QkRope) -> int:
    return 1 << (problem.head_dim // 8 - 1).bit_length()


def configs(problem: QkRope, card: Card) -> list[int]:
    """A block's threads: enough that each holds at most six heads."""
    typed = {problem.dtype, problem.weight, problem.rotations or problem.dtype} <= FLOAT_NAMES.keys()
    if not typed or problem.head_dim % 8 or problem.head_dim > 256:
        return []
    needed = max(problem.q_heads, problem.k_heads) * _lanes(problem) / 6
    return [threads for threads in (128, 256, 512) if threads >= needed][:1]


def source(threads: int, problem: QkRope) -> str:
    return nvrtc.source(
        PARAMS,
        "qk_rope/qk_rope_cuda.cu",
        TYPE=FLOAT_NAMES[problem.dtype],
        WEIGHT=FLOAT_NAMES[problem.weight],
        TABLE=FLOAT_NAMES[problem.rotations or problem.dtype],
        D=problem.head_dim,
        LANES=_lanes(problem),
        Q_HEADS=problem.q_heads,
        K_HEADS=problem.k_heads,
        ACROSS_HEADS=problem.across_heads,
        ROTATE=problem.rotations is not None,
        THREADS=threads,
    )


def build(threads: int, problem: QkRope, device: torch.device) -> Launch:
    function = driver.Function(source(threads, problem), "w8a8_qk_rope", device, threads, overlap=True)
    start = function.bind(problem.batch * problem.tokens * (2 if problem.k_heads else 1), PARAMS)
    size, table_size = problem.dtype.itemsize, (problem.rotations or problem.dtype).itemsize

    def launch(
        q: Tensor,
        q_weight: Tensor,
        q_eps: float,
        k: Tensor | None,
        k_weight: Tensor | None,
        k_eps: float,
        rotations: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        q_at, (q_item, q_token, _, _) = q.data_ptr(), q.stride()
        k_at, k_item, k_token = _ABSENT if k is None else (k.data_ptr(), *k.stride()[:2])
        table_at, table_item, table_token = (
            _ABSENT if rotations is None else (rotations.data_ptr(), *rotations.stride()[:2])
        )
        if rotations is not None and rotations.size(0) == 1:
            table_item = 0
        weights = q_weight.data_ptr(), 0 if k_weight is None else k_weight.data_ptr()
        pitches = (q_item | q_token | k_item | k_token) * size | (table_item | table_token) * table_size
        if (q_at | k_at | table_at | weights[0] | weights[1] | pitches) & 15:
            a, b = launch(
                realigned(q), realigned(q_weight), q_eps, realigned(k), realigned(k_weight), k_eps, realigned(rotations)
            )
            return q.copy_(a), None if k is None or b is None else k.copy_(b)
        strides = q_item, q_token, k_item, k_token, table_item, table_token
        start(q_at, k_at, *weights, table_at, *strides, q_eps, k_eps, problem.tokens)
        return q, k

    return launch
