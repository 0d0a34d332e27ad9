"""The work that a quantizer does on a layer's input before rounding it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SCALE_FLOOR = 1e-30  # the scale of an all-zero row
CODE_LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def situ_ref(x: Tensor) -> Tensor:
    """[..., 2K] as [hidden | gate] -> 4 tanh(gate / 4) sigmoid(gate) 25 tanh(hidden / 25), computed in float32."""
    hidden, gate = x.float().chunk(2, -1)
    return (4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(hidden / 25))).to(x.dtype)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _geglu(x: Tensor) -> Tensor:
    hidden, gate = x.chunk(2, -1)
    return hidden * functional.gelu(gate)


class Activation(NamedTuple):
    code: int  # how kernels name it; 0 is none
    gated: bool  # takes two halves and returns one
    reference: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    "gelu_tanh": Activation(1, False, lambda x: functional.gelu(x, approximate="tanh")),
    "silu": Activation(2, False, functional.silu),
    "gelu": Activation(3, False, functional.gelu),
    "swiglu": Activation(4, True, _swiglu),
    "situ": Activation(5, True, situ_ref),
    "geglu": Activation(6, True, _geglu),
}
NORMS = {None: 0, "layer": 1, "rms": 2}


class Prologue(NamedTuple):
    """`cat([head, norm(act(x)) * (scale + offset) + shift])` for x [M, *]; every step is optional.

    `scale` and `shift` are [K], or [B, K] with each row serving M / B consecutive tokens. `head` is [M, *] and
    excludes the norm, the scale and the shift.
    """

    act: str | None = None
    norm: str | None = None
    eps: float = 1e-6
    scale: Tensor | None = None
    shift: Tensor | None = None
    offset: float = 0.0
    head: Tensor | None = None

    def features(self, width: int) -> int:
        """The width of the result for an `x` of this width."""
        if self.act is not None and ACTIVATIONS[self.act].gated:
            width //= 2
        return width if self.head is None else width + self.head.shape[1]


PLAIN = Prologue()


def headroom(rotation: int, dtype: torch.dtype) -> int:
    """What a rotated input that stays in float is divided by. A rotation can grow a value by this much."""
    return math.isqrt(rotation) if rotation and dtype is torch.float16 else 1


def per_token(values: Tensor, tokens: int, rows: slice) -> Tensor:
    """The rows of `values` [B, *] that serve `rows` of `tokens` tokens, ready to broadcast."""
    if values.dim() == 1 or values.shape[0] == 1:
        return values
    return values[torch.arange(rows.start, rows.stop, device=values.device) // (tokens // values.shape[0])]
