"""The CUDA pre-pass with the norm and RoPE of q and k folded in: `prepare_cuda.cu` and `prepare_folded.cuh`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import nvrtc
from ..runtime.device import Card
from ..runtime.memory import realigned
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from . import prepare_cuda
from .folded import MOST_STREAMS, Folded, Stream
from .layout import Quantized, padded
from .prepare_cuda import THREADS, readable

_GROUP = 16  # tokens, as in common.cuh
PARAMS = Params(
    *(
        field
        for n in range(2 * MOST_STREAMS)
        for field in (
            ("const void*", f"x{n} weight{n} table{n}"),
            ("i64", f"item{n} table_item{n}"),
            ("int", f"token{n} head{n} table_token{n}"),
            ("float", f"eps{n}"),
            ("int", f"start{n}"),
        )
    ),
    *prepare_cuda.SHARED_FIELDS,
)


def configs(problem: Folded, card: Card) -> tuple[None]:
    return (None,)


def source(problem: Folded) -> str:
    return nvrtc.source(
        PARAMS,
        *("attention/common.cuh", "include/norm_rope.cuh", "attention/prepare_folded.cuh", "attention/prepare_cuda.cu"),
        **prepare_cuda.macros(problem.needs, folded=True),
        WEIGHT=FLOAT_NAMES[problem.weight],
        TABLE=FLOAT_NAMES[problem.rotations],
        NORM=True,
        ROTATE=True,
        HALVES=False,
    )


def build(config: None, problem: Folded, device: torch.device) -> Launch:
    batch, heads, kv_heads, tokens, _, width = problem.needs.attention[:6]
    blocks = batch * padded(tokens) // _GROUP * -(-(heads + kv_heads) // (THREADS // 32))
    size = problem.rotations.itemsize
    shared = _GROUP * (2 * width * size + 128)
    start = prepare_cuda.launcher(problem.needs, source(problem), PARAMS, blocks, shared, device)

    def prepare(streams: Sequence[Stream], v: Tensor, mask: Tensor | None, scale: float) -> tuple[Quantized, Tensor]:
        fields: list[float] = []
        held, first = [], 0  # any copies must outlast the launch
        for q, k, table in streams:
            item, token, _, *packed = table.stride()
            if packed != [4, 2, 1] or (table.data_ptr() | (item | token) * size) & 15:
                table = table.clone(memory_format=torch.contiguous_format)
                item, token = table.stride()[:2]
            item *= table.shape[0] > 1
            for given, gains, eps, _ in (q, k):
                x, weight = readable(given), realigned(gains.contiguous())  # type: ignore[union-attr]
                a, b, c, _ = x.stride()
                fields += x.data_ptr(), weight.data_ptr(), table.data_ptr(), a, item, b, c, token, eps, first
                held.append((x, weight, table))
            first += x.shape[1]
        return start(fields * (MOST_STREAMS // len(streams)), v, mask, scale)  # a lone stream is also the second

    return prepare
