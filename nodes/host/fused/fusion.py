"""What a family's file provides: a second implementation of one of ComfyUI's modules, and calls to test it with."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.runtime.table import noise
from .guard import stock_class

BATCH = 2  # of the test calls: one item would hide a mistake in broadcasting


class StepAside(Exception):
    """Raised by a fused forward, before it has changed anything, to leave this call to the stock one."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise StepAside(otherwise)


class Samples:
    """Random arguments for test calls. Two instances give the same values in the same order."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._drawn = 0

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self._drawn += 1
        return noise(*shape, seed=self._drawn).to(self.device, dtype or self.dtype)

    def tokens(self, count: int, width: int) -> Tensor:
        """[BATCH, count, width], off centre and off unit size so that no norm can pass for another or for none."""
        return self.normal(BATCH, count, width) * 0.7 + 0.3

    def rotations(self, count: int, head_dim: int, batch: int = BATCH) -> Tensor:
        """A RoPE table as Flux lays it out: float32 [batch, 1, count, head_dim / 2, 2, 2]."""
        angle = self.normal(batch, 1, count, head_dim // 2, dtype=torch.float32)
        return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))


@dataclass(frozen=True)
class Fusion:
    """`forward(module, *arguments)` takes the leading arguments of the stock forward, under the same names.

    `examples(module, samples)` yields positional arguments for test calls, `transformer_options` left out.
    """

    title: str  # for the report
    stock: str  # the class whose forward it replaces
    forward: Callable[..., Any]
    examples: Callable[[Any, Samples], Iterable[tuple[Any, ...]]]
    suits: Callable[[Any], bool] = lambda module: True  # for a class with variants that are left alone on purpose

    def is_for(self, module: nn.Module) -> bool:
        owner = next(base for base in stock_class(module).__mro__ if "forward" in vars(base))
        try:
            return f"{owner.__module__}.{owner.__qualname__}" == self.stock and self.suits(module)
        except AttributeError:  # the class has changed: let the test find out how
            return True
