"""The records of a conversion: a layer as its source offers it, and what is planned for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..weights import QuantWeight, WeightFormat


class LayerInfo(NamedTuple):
    name: str
    out_features: int
    in_features: int
    obstacle: str = ""  # why the caller cannot replace this layer, whatever the options


class StoredCodes(NamedTuple):
    """A weight that comes quantized, in a format that this pack runs."""

    format: WeightFormat
    load: Callable[[], QuantWeight]
    if_kept: str  # what the report says of the layer in each case
    if_decoded: str = ""
    backend: str = ""  # set if the layer runs on this pack already


class Placement(NamedTuple):
    home: torch.device  # where the quantized weight is held
    runs: tuple[torch.device, torch.dtype] | None = None  # where it computes, and in what; None if bound for a file


class LayerSource(NamedTuple):
    """A linear layer of a module or a file. Nothing large is read until `read` or `stored.load` is called."""

    info: LayerInfo
    nbytes: int  # of the weight as it comes
    read: Callable[[torch.device], Tensor]  # the float [N, K] weight, anywhere; codes are decoded on the given device
    placement: Placement
    stored: StoredCodes | None = None


@dataclass(frozen=True)
class LayerPlan:
    name: str
    out_features: int
    in_features: int
    format: WeightFormat | None  # None: the layer is not quantized
    backend: str = "auto"  # what to ask the Runner for
    reason: str = ""  # why it is not, or why it did not get what was asked
    overridden: bool = False  # the user named its scheme, so a quality target may not change it
    as_stored: bool = False  # it stays as it came, codes or float, in place of what the options say

    def because(self, reason: str, **changes: Any) -> LayerPlan:
        """The plan with `changes`, and one more reason."""
        return replace(self, reason="; ".join(filter(None, (self.reason, reason))), **changes)
