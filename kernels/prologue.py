"""The work that a quantizer does on a layer's input before rounding it, and the plain-torch references."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .rotation import rotate

CHUNK_ELEMENTS = 1 << 24  # bounds the float32 temporaries of every torch path, whatever the token count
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


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(CHUNK_ELEMENTS // max(width, 1) // 32 * 32, 32)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def per_token(values: Tensor, tokens: int, rows: slice) -> Tensor:
    """The rows of `values` [B, *] that serve `rows` of `tokens` tokens, ready to broadcast."""
    if values.dim() == 1 or values.shape[0] == 1:
        return values
    return values[torch.arange(rows.start, rows.stop, device=values.device) // (tokens // values.shape[0])]


def prologue_ref(x: Tensor, prologue: Prologue, rows: slice) -> Tensor:
    """The prologue's result for some rows of x [M, *], in float32."""
    y = x[rows].float()
    if prologue.act is not None:
        y = ACTIVATIONS[prologue.act].reference(y)
    if prologue.norm == "layer":
        y = y - y.mean(1, keepdim=True)
    if prologue.norm is not None:
        y = y * torch.rsqrt(y.square().mean(1, keepdim=True) + prologue.eps)
    if prologue.scale is not None:
        y = y * (per_token(prologue.scale, x.shape[0], rows).float() + prologue.offset)
    if prologue.shift is not None:
        y = y + per_token(prologue.shift, x.shape[0], rows)
    return y if prologue.head is None else torch.cat([prologue.head[rows].float(), y], 1)


def round_rows(y: Tensor, dtype: torch.dtype = torch.int8, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Float32 [M, K] -> codes and float32 scales [M, 1]: absmax over the code range, unless `scale` is given."""
    limit = CODE_LIMITS[dtype]
    if scale is None:
        scale = (y.abs().amax(1, keepdim=True) / limit).clamp_min(SCALE_FLOOR)
    y = (y / scale).clamp_(-limit, limit)
    return (y if dtype.is_floating_point else y.round_()).to(dtype), scale


def act_quant_ref(
    x: Tensor,
    prologue: Prologue = PLAIN,
    rotation: int = 0,
    dtype: torch.dtype = torch.int8,
    static_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Prologue, rotation, then rounding per token: x [M, *] -> codes [M, K] and float32 scales [M].

    With a `dtype` of 16 or 32 bits nothing is scaled, and the scales are not written.
    """
    codes = x.new_empty((x.shape[0], prologue.features(x.shape[1])), dtype=dtype)
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    for rows in row_chunks(x.shape[0], max(x.shape[1], codes.shape[1])):
        y = rotate(prologue_ref(x, prologue, rows), rotation)
        if dtype in CODE_LIMITS:
            y, scale = round_rows(y, dtype, static_scale)
            scales[rows] = scale.reshape(-1)
        codes[rows] = y
    return codes, scales
