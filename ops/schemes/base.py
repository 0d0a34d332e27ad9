"""What a number format has to provide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..weights import QuantWeight, WeightFormat


class UnfitShapeError(ValueError):
    """A scheme cannot hold a layer of this shape. The message becomes the reason in the report."""


@dataclass(frozen=True)
class Scheme:
    name: str
    # (N, K) -> the format for that shape; raises UnfitShapeError.
    plan: Callable[[int, int], WeightFormat]
    # Float [N, K], unrotated, and already pruned if the format is sparse -> the record, on the same device.
    quantize: Callable[[Tensor, WeightFormat], QuantWeight]
    # Some rows of what the codes stand for, in float32, still rotated and without the low-rank correction.
    decode: Callable[[QuantWeight, slice], Tensor]
    # The backends that may be asked for by name, besides `auto`.
    backends: tuple[str, ...] = ("tc", "dequant")
