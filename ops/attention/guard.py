"""The guard: INT8 attention is compared with exact attention on a sample of rows, and given up where it is far off.

The known case is an attention sink, a key that takes most of the weight and has next to no value. The result is then
small beside the rounding of that one value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from itertools import product

import torch
from torch import Tensor

from ...kernels.runtime.device import is_capturing
from ...kernels.runtime.memory import CHUNK_ELEMENTS, unrecorded
from ..select import Selection
from .call import Operands, Rival
from .int8 import int8_attention, int8_kernel

_ROWS = 64
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall evenly, and in step with no picture's width
_CHECKED_CALLS = (0, 2, 9)  # the first sees only noise, and a distilled model takes four steps


class Level(Enum):
    INT8 = "INT8"
    HALF_PV = "16-bit P.V"
    EXACT = "the exact kernel"


def sampled_error(call: Operands, out: Tensor) -> float:
    """The relative L2 distance of `out` from attention in float32, on some rows of every head. It waits for the GPU."""
    (batch, heads, queries, width), (_, kv_heads, keys, _) = call.q.shape, call.k.shape
    spread = sorted({int(index * _GOLDEN % 1 * queries) for index in range(_ROWS)})
    rows, group = torch.tensor(spread, device=out.device), heads // kv_heads
    step = max(CHUNK_ELEMENTS // (keys * max(width, group * len(rows))), 1)
    mask = call.mask
    if mask is not None:  # not the kernels' `key_mask`, which differs where every key has the lowest float
        mask = mask[:, 0, 0]
        mask = (mask.float() if mask.is_floating_point() else mask.float().log()).expand(batch, keys)
    with unrecorded(), torch.autocast(out.device.type, enabled=False):
        q, got = (x[:, :, rows].float().reshape(batch, kv_heads, -1, width) for x in (call.q, out))
        exact = torch.empty_like(q)
        for item, first in product(range(batch), range(0, kv_heads, step)):
            at = item, slice(first, first + step)
            scores = q[at] * call.softmax_scale @ call.k[at].float().mT
            weights = scores.softmax(-1) if mask is None else (scores + mask[item]).softmax(-1).nan_to_num(0)
            exact[at] = weights @ call.v[at].float()
        return float(((got - exact).norm() / exact.norm().clamp_min(1e-30)).nan_to_num(math.inf, math.inf))


@dataclass
class Site:
    """One place in a model that calls attention, for one prompt of one run. None outlasts it, so a seed repeats."""

    limit: float  # 0 for no guard
    level: Level = Level.INT8
    calls: int = 0
    error: float | None = None  # the largest that was seen at the present level
    rejected: float = 0.0  # the error that moved it from INT8

    @property
    def is_due(self) -> bool:
        """Whether the next call is compared."""
        return self.limit > 0 and self.calls in _CHECKED_CALLS

    def attend(self, call: Operands, kernel: Selection, default: Rival) -> tuple[Tensor, str] | None:
        """The result and the kernel's name, or None if the exact kernel has to run. `kernel` is the INT8 one."""
        checks = self.is_due and not is_capturing(call.q.device)
        self.calls += 1
        while self.level is not Level.EXACT:
            chosen = kernel if self.level is Level.INT8 else int8_kernel(call, default, half_pv=True)
            if not isinstance(chosen, str):
                out = int8_attention(chosen, call, release=not checks)
                if not checks:
                    return out, chosen.name
                error = sampled_error(call, out)
                if error <= self.limit:
                    self.error = max(error, self.error or 0)
                    return out, chosen.name
                del out
                self.rejected = self.rejected or error
            self.level, self.error = Level.HALF_PV if self.level is Level.INT8 else Level.EXACT, None
        return None
