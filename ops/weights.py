"""The records that hold a quantized weight and a low-rank side branch."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.quantize.rotation import rotate
from ..kernels.runtime.device import is_capturing
from ..kernels.runtime.memory import unrecorded


@dataclass(frozen=True)
class WeightFormat:
    """How to read a weight's tensors. Holds none itself, so it can key caches and cross a custom op as text."""

    scheme: str
    out_features: int
    in_features: int
    rotation: int = 0  # group size of the regular Hadamard rotation along K; 0 for none
    group: int = 0  # size of a scale's tile or group; 0 for one scale a channel or a tensor
    sparse: bool = False
    variant: str = ""  # a scheme's own switch

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_json(text: str) -> WeightFormat:
        return WeightFormat(**json.loads(text))


@dataclass(eq=False)  # never changed once made, but freezing it would add 2 microseconds to every call of a layer
class QuantWeight:
    """A quantized [N, K] weight.

    With V the decoded `codes` and R the rotation, the layer computes `((x * input_gain) R) V^T + (x down^T) up^T`.
    """

    format: WeightFormat
    codes: Tensor  # contiguous, like every field; packed as the scheme says, one row per output channel
    scale: Tensor  # dense INT8 and FP8: float32, one element or [N, 1]
    zero: Tensor | None = None
    meta: Tensor | None = None  # positions of the kept values of a 2:4 weight
    input_scale: Tensor | None = None  # a static activation scale
    input_gain: Tensor | None = None  # [K]
    basis: Tensor | None = None  # [g, g], a block of R that is not the regular Hadamard matrix
    down: Tensor | None = None  # [r, K], with `up` a stored low-rank correction
    up: Tensor | None = None  # [N, r]

    def tensors(self) -> dict[str, Tensor]:
        """The tensor fields that are set, by name. `QuantWeight(format, **tensors)` is the inverse."""
        return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(self, name)) is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> QuantWeight:
        return QuantWeight(self.format, **{name: function(tensor) for name, tensor in self.tensors().items()})

    def to(self, device: torch.device | str) -> QuantWeight:
        return self.map(lambda tensor: tensor.to(device))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())


TENSOR_FIELDS = tuple(field.name for field in fields(QuantWeight) if field.name != "format")


class LowRank:
    """A side branch `(x down^T) up^T` on the layer's own input, unrotated: down is [r, K], up is [N, r].

    It is never changed, so the same object means the same factors, and what kernels need of them is made once.
    """

    __slots__ = ("__weakref__", "_prepared", "down", "shape", "up")

    def __init__(self, down: Tensor, up: Tensor) -> None:
        self.down = down
        self.up = up
        self.shape = *up.shape, *down.shape
        self._prepared: dict[object, Any] = {}

    def __getstate__(self) -> tuple[None, dict[str, Tensor]]:
        return None, {"down": self.down, "up": self.up}

    def __setstate__(self, state: tuple[None, dict[str, Tensor]]) -> None:
        LowRank.__init__(self, state[1]["down"], state[1]["up"])

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(torch.nn.functional.linear(x, self.down.to(x)), self.up.to(x))

    def stacked(self, other: LowRank) -> LowRank:
        """The sum of two branches as one, in this one's dtype."""
        return LowRank(torch.cat([self.down, other.down.to(self.down)]), torch.cat([self.up, other.up.to(self.up)], 1))

    def aligned(self, dtype: torch.dtype, device: torch.device) -> LowRank:
        """The branch as kernels read it: contiguous, the rank a multiple of 16. Factors that are so are not copied."""
        branch = self._prepared.get((dtype, device))
        if branch is None:
            self._prepared.clear()  # one copy is enough
            branch = self._prepare((dtype, device), partial(self._align, dtype, device), device)
        return branch

    def rotated_down(self, rotation: int) -> Tensor:
        """`down` for an input that has been rotated."""
        down = self._prepared.get(rotation) if rotation else self.down
        return self._prepare(rotation, partial(self._rotate, rotation), self.down.device) if down is None else down

    def _prepare(self, key: object, make: Callable[[], Any], device: torch.device) -> Any:
        # A graph computes nothing until it is replayed, and factors that are being trained change in place.
        if is_capturing(device) or self.down.requires_grad:
            return make()
        with unrecorded():
            made = self._prepared[key] = make()
        return made

    def _align(self, dtype: torch.dtype, device: torch.device) -> LowRank:
        down, up = (factor.detach().to(device, dtype).contiguous() for factor in (self.down, self.up))
        if missing := -down.shape[0] % 16:
            down, up = torch.nn.functional.pad(down, (0, 0, 0, missing)), torch.nn.functional.pad(up, (0, missing))
        return LowRank(down, up)

    def _rotate(self, rotation: int) -> Tensor:
        return rotate(self.down, rotation).to(self.down.dtype)
