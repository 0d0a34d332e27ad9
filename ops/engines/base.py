"""What a way of running a layer has to provide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..feed import Feed, Sink
from ..weights import LowRank, QuantWeight, WeightFormat

Run = Callable[[Feed, QuantWeight, "Tensor | None", "LowRank | None", "Sink | None"], Tensor]


@dataclass(frozen=True, eq=False)
class Engine:
    # The value of the `backend` option that it serves, and that the report shows.
    backend: str
    # Whether it is meant for this format at all. Not being so is no fallback, and is not reported.
    accepts: Callable[[WeightFormat], bool]
    # Why it cannot run this format on this device, or None. Must launch nothing.
    obstacle: Callable[[WeightFormat, torch.device], str | None]
    # (feed, weight, bias, side, sink) -> [M, N] in the feed's dtype, or the sink's `out`. There is at least one
    # token; the Runner has dealt with `input_gain` and `basis`, and has put the stored correction into `side`.
    run: Run


def finish(y: Tensor, feed: Feed, side: LowRank | None, sink: Sink | None) -> Tensor:
    """Add the side branch to y [M, N] and hand it to the sink, for engines that fuse neither."""
    if side is not None:
        y.addmm_(torch.nn.functional.linear(feed.dense(), side.down.to(y)), side.up.to(y).T)
    return y if sink is None else sink.finish(y)
