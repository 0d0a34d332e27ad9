"""What an engine is: a recipe that puts kernels together into a whole layer, once for each kind of call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.quantize.table import QUANTIZE, Quantize
from ...kernels.runtime.reasons import Reason
from ...kernels.runtime.table import Launch, Operation
from ..feed import Feed, Sink
from ..select import NoKernelError, Selection, select
from ..weights import LowRank, QuantWeight, WeightFormat

Run = Callable[[Feed, QuantWeight, "Tensor | None", "LowRank | None", "Sink | None"], Tensor]
"""(feed, weight, bias, side, sink) -> [M, N] in the feed's dtype, or the sink's `out`.

There is at least one token. The bias and the side branch are in the feed's dtype, as kernels read them. The caller
has dealt with `input_gain` and `basis`, and has put the weight's stored correction into `side`.
"""

Direct = Callable[[Tensor, QuantWeight, "Tensor | None"], "Tensor | None"]
"""(x, weight, bias) -> [..., N] for a call with nothing fused, or None if the tensors need the `Run`."""


class Call(NamedTuple):
    """All that a plan depends on, besides the weight's format."""

    input: Quantize
    device: torch.device
    bias: bool = False
    rank: int = 0
    gate: torch.dtype | None = None
    residual: torch.dtype | None = None


class Planner:
    """Selects the kernels of one plan, and remembers them."""

    def __init__(self, fmt: WeightFormat, call: Call) -> None:
        self.format, self.call = fmt, call
        self.selections: list[Selection] = []
        self.direct: Callable[[tuple[int, ...]], Direct] | None = None  # makes one for the result's shape

    def require(self, obstacle: Reason | None) -> None:
        if obstacle is not None:
            raise NoKernelError(obstacle)

    def pick(self, operation: Operation, problem: Hashable, backend: str = "tc") -> Launch:
        self.selections.append(select(operation, problem, self.call.device, backend))
        return self.selections[-1].launch

    def quantizer(self, **options: Any) -> Launch:
        """For `Feed.form`. `options` are fields of `Quantize`."""
        return self.pick(QUANTIZE, self.call.input._replace(**options))


class Engine(NamedTuple):
    backend: str  # the value of the `backend` option that it serves, and that the report shows
    accepts: Callable[[WeightFormat], bool]  # whether it is meant for a format. Not being so is no fallback.
    plan: Callable[[Planner], Run]  # raises NoKernelError


def unfused(product: Run) -> Run:
    """For an engine that fuses neither the side branch nor the sink: those in torch, after `product`."""

    def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
        return finish(product(feed, weight, bias, None, None), feed, side, sink)

    return run


def finish(y: Tensor, feed: Feed, side: LowRank | None, sink: Sink | None) -> Tensor:
    if side is not None:
        y.addmm_(float_lora_down(feed, side), side.up.T)
    return y if sink is None else sink.finish(y)


def float_lora_down(feed: Feed, side: LowRank) -> Tensor:
    """In the feed's dtype even under autocast, because kernels read it by its address."""
    return torch.nn.functional.linear(feed.dense(), side.down).to(feed.dtype)
