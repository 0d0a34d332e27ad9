"""One attention call, and the kernels that can answer it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.attention.table import Attention
from .unwritten import Unwritten


@dataclass(slots=True)
class Operands:
    """The operands of `scaled_dot_product_attention`, as [batch, heads, tokens, head dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None  # it broadcasts to [batch, heads, queries, keys]
    scale: float | None = None
    unwritten: Unwritten | None = None  # if there is one, q and k have no values until `written()`

    @property
    def problem(self) -> Attention:
        (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = self.q.shape, self.k.shape
        return Attention(batch, heads, kv_heads, queries, keys, head_dim, self.q.dtype, self.mask is not None)

    @property
    def softmax_scale(self) -> float:
        return float(self.q.shape[3] ** -0.5) if self.scale is None else self.scale

    @property
    def grouped(self) -> bool:
        return self.q.shape[1] != self.k.shape[1]

    @property
    def masks_keys_only(self) -> bool:
        """Whether every head and query has the same mask. Shape and strides tell, so the GPU is not waited for."""
        mask = self.mask
        return mask is None or all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2))

    def key_mask(self) -> Tensor | None:
        """A mask of keys only, as [batch or 1, keys]."""
        if self.mask is None:
            return None
        mask = self.mask[:, 0, 0].expand(-1, self.k.shape[2])
        if not mask.is_floating_point():
            return mask
        # The kernels drop a key whose value is very low, which is right only beside a key whose value is not.
        return mask - mask.amax(1, keepdim=True).float().nan_to_num(neginf=0)

    def written(self) -> Operands:
        if self.unwritten is not None:
            self.unwritten.write()
        return self

    def release(self) -> None:
        del self.q, self.k, self.v


class Rival(NamedTuple):
    name: str  # for people, and for the cache of timings
    attend: Callable[[Operands], Tensor]
