"""The launch of an attention kernel. It is in two parts, so that a caller can free q, k and v between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class TwoPasses:
    prepare: Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Any]
    attend: Callable[[Any], Tensor]  # of what `prepare` has returned

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        return self.attend(self.prepare(q, k, v, mask, scale))
