"""The launch of an attention kernel. It is in two parts, so that a caller can free q, k and v between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .table import Attention


class Needs(NamedTuple):
    """What a CUDA attention kernel asks of its pre-pass."""

    attention: Attention
    flags: int = 0  # words that are cleared for it, which saves a launch
    unsigned_v: bool = False  # whether the codes of v are 128 larger


@dataclass(frozen=True)
class TwoPasses:
    prepare: Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Any]
    attend: Callable[[Any], Tensor]  # of what `prepare` has returned
    needs: Needs | None = None  # with these, the folded pre-pass can stand in for `prepare`

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        return self.attend(self.prepare(q, k, v, mask, scale))
