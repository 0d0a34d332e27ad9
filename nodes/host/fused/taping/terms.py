"""Work that has been put off, in the forms that a quantizer or an epilogue can take over.

A term stands for consecutive rows of a tensor seen as [tokens, width], and never changes. Scales, shifts and gates are
vectors, or [groups, width] with each row serving an equal run of tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from .....kernels.quantize.prologue import ACTIVATIONS
from .....kernels.quantize.ref import act_quant_ref
from .....ops.feed import Feed, Sink
from ...layer import QLinear
from .recorder import step
from .signature import is_alias


class Unfit(Exception):
    """No term says what this operation does, so it runs as the model wrote it."""


def rows_for(values: Tensor | None, tokens: int, start: int, stop: int) -> Tensor | None:
    """Of values that serve `tokens` tokens, those that serve a range of them."""
    if values is None or values.dim() == 1 or values.shape[0] == 1 or stop - start == tokens:
        return values
    each = tokens // values.shape[0]
    if start // each != (stop - 1) // each and (start % each or stop % each):
        raise Unfit
    return values[start // each : (stop - 1) // each + 1]


def _combinable(first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape and first.shape[-1] not in (first.numel(), second.numel()):
        raise Unfit


def _product(first: Tensor, second: Tensor, offset: float) -> Tensor:
    """`first * (second + offset)`, for an offset of 0 or 1."""
    _combinable(first, second)
    return torch.addcmul(first, first, second) if offset else first * second


def _in_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _are_halves(left: Tensor, right: Tensor) -> bool:
    width, strides = left.shape[-1], left.stride()
    if (right.shape, right.stride(), right.dtype) != (left.shape, strides, left.dtype) or strides[0] < 2 * width:
        return False
    return bool(right.storage_offset() - left.storage_offset() == width) and is_alias(left, right)


def halves_joined(left: Tensor, right: Tensor) -> Tensor:
    if _are_halves(left, right):  # a tape does not know where its arguments lie
        return left.as_strided((left.shape[0], 2 * left.shape[1]), left.stride())
    return torch.cat([left, right], 1)


class Input:
    """`cat([head, norm(act(x)) * (scale + offset) + shift], -1)`: what a `Feed` computes."""

    __slots__ = ("_feed", "act", "eps", "head", "norm", "offset", "scale", "shift", "tokens", "x")

    def __init__(
        self,
        x: Tensor,
        act: str | None = None,
        norm: str | None = None,
        eps: float = 1e-6,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        head: Tensor | None = None,
        offset: float = 0.0,
    ) -> None:
        self.x, self.tokens = x, x.shape[0]
        self.act, self.norm, self.eps, self.head = act, norm, eps, head
        self.scale, self.offset, self.shift = scale, offset, shift
        self._feed: Feed | None = None

    @property
    def unmodulated(self) -> bool:
        return self.norm is None and self.scale is None and self.shift is None and self.head is None

    @property
    def is_rms_norm(self) -> bool:
        """With a weight, and nothing else."""
        alone = self.act is None and self.shift is None and not self.offset
        return alone and self.norm == "rms" and self.scale is not None and self.scale.dim() == 1

    def reads(self) -> tuple[Tensor | None, ...]:
        return self.x, self.scale, self.shift, self.head

    def cut(self, start: int, stop: int) -> Input:
        scale, shift = (rows_for(values, self.tokens, start, stop) for values in (self.scale, self.shift))
        head = None if self.head is None else self.head[start:stop]
        return Input(self.x[start:stop], self.act, self.norm, self.eps, scale, shift, head, self.offset)

    def times(self, factor: Tensor, offset: float) -> Input:
        if self.head is not None:
            raise Unfit
        if self.act in _GATED and not offset and self.unmodulated and (whole := self._with_other_half(factor)):
            return whole
        shift = None if self.shift is None else _product(self.shift, factor, offset)
        if self.scale is not None:
            scale = _in_type(self.scale, torch.promote_types(self.scale.dtype, factor.dtype))
            factor, offset = _product(scale + self.offset if self.offset else scale, factor, offset), 0.0
        return Input(self.x, self.act, self.norm, self.eps, factor, shift, None, offset)

    def _with_other_half(self, other: Tensor) -> Input | None:
        """A gated activation of one tensor, if x and `other` are its halves. Only that form can take a head."""
        act, comes_first = _GATED[self.act]
        left, right = (self.x, other) if comes_first else (other, self.x)
        return Input(step(halves_joined, left, right), act) if _are_halves(left, right) else None

    def plus(self, shift: Tensor) -> Input:
        if self.head is not None:
            raise Unfit
        if self.shift is not None:
            _combinable(self.shift, shift)
            shift = self.shift + shift
        return Input(self.x, self.act, self.norm, self.eps, self.scale, shift, None, self.offset)

    def feed(self) -> Feed:
        """The same one each time, so that layers which share this term share its quantization."""
        if self._feed is None:
            self._feed = self._new_feed(self.x)
        return self._feed

    def _new_feed(self, x: Tensor) -> Feed:
        scale, shift = self.scale, self.shift
        if self.act is None and self.unmodulated:
            return step(Feed, x)
        if scale is not None and shift is not None and scale.dtype is not shift.dtype:  # the CUDA kernel has one type
            scale, shift = scale.float(), shift.float()
        return step(Feed, x, self.act, self.norm, self.eps, scale, shift, self.head, self.offset)

    def value(self, dtype: torch.dtype, by_reference: bool = False) -> Tensor:
        """New memory. A single operation is left to torch."""
        x = self.x.float() if dtype is torch.float32 and self.x.dtype is not dtype else self.x
        if not self.is_composite:
            scale, shift = (None if v is None else _in_type(v, x.dtype) for v in (self.scale, self.shift))
            if self.norm == "layer":
                x = functional.layer_norm(x, x.shape[1:], scale, shift, self.eps)
            elif self.norm == "rms":
                x = functional.rms_norm(x, x.shape[1:], scale, self.eps)
            elif self.act is not None:
                x = ACTIVATIONS[self.act].reference(x)
        else:
            feed = self._new_feed(x)
            x = act_quant_ref(x, feed.prologue, 0, x.dtype)[0] if by_reference else step(Feed.dense, feed)
        return x if x.dtype is dtype and x is not self.x else x.to(dtype, copy=True)

    @property
    def is_composite(self) -> bool:
        """Whether the quantizer's kernel saves a launch even where no layer follows."""
        if self.head is not None or self.offset or self.act in ("swiglu", "geglu"):
            return True
        if self.norm is None:
            return self.scale is not None or self.shift is not None
        odd = (v is not None and (v.dim() > 1 or v.dtype is not self.x.dtype) for v in (self.scale, self.shift))
        return self.act is not None or any(odd) or (self.norm == "rms" and self.shift is not None)


_GATED: dict[str | None, tuple[str, bool]] = {"silu": ("swiglu", True), "gelu": ("geglu", False)}


class Product:
    """`gate * layer(source)`: what an epilogue computes, short of the residual."""

    __slots__ = ("gate", "layer", "source", "tokens")

    def __init__(self, layer: QLinear, source: Input, gate: Tensor | None = None) -> None:
        self.layer, self.source, self.gate, self.tokens = layer, source, gate, source.tokens

    def reads(self) -> tuple[Tensor | None, ...]:
        return *self.source.reads(), self.gate

    def cut(self, start: int, stop: int) -> Product:
        gate = rows_for(self.gate, self.tokens, start, stop)
        return Product(self.layer, self.source.cut(start, stop), gate)

    def times(self, factor: Tensor, offset: float) -> Product:
        if self.gate is not None:
            factor = _product(self.gate, factor, offset)
        elif offset:
            factor = factor + offset
        return Product(self.layer, self.source, factor)


class Modulation:
    """`x + offset`, with each row of x repeated: a small tensor on its way to being a scale, a shift or a gate."""

    __slots__ = ("offset", "repeats", "x")

    def __init__(self, x: Tensor, offset: float = 0.0, repeats: int = 1) -> None:
        self.x, self.offset, self.repeats = x, offset, repeats

    def reads(self) -> tuple[Tensor | None, ...]:
        return (self.x,)

    def value(self) -> Tensor:
        x = self.x if self.repeats == 1 else self.x.repeat_interleave(self.repeats, -2)
        return x + self.offset if self.offset else x


Term = TypeVar("Term", Input, Product)


def cut(terms: Sequence[Term], start: int, stop: int) -> list[Term]:
    """The terms for a range of the rows that `terms` stand for, one after the other."""
    found, first = [], 0
    for term in terms:
        low, high = max(start - first, 0), min(stop - first, term.tokens)
        if low < high:
            found.append(term if high - low == term.tokens else term.cut(low, high))
        first += term.tokens
    return found


def split_like(x: Tensor, terms: Sequence[Product]) -> list[Tensor]:
    """Views of x's rows, one for each term."""
    lengths = [term.tokens for term in terms]
    if x.is_contiguous() or x.dim() == 2:
        return list(x.view(-1, x.shape[-1]).split(lengths))
    if x.dim() != 3:
        raise Unfit
    views, first, length = [], 0, x.shape[1]
    for count in lengths:
        item, start = divmod(first, length)
        if start + count > length:
            raise Unfit
        views.append(x[item, start : start + count])
        first += count
    return views


def multiply(terms: Sequence[Product], residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`residual + terms`, as rows, or in `out`. Raises Unfit only before anything is written."""
    first = terms[0]
    if len(terms) == 1:
        if first.gate is None and residual is None:
            return step(QLinear.run, first.layer, first.source.feed())
        sink = step(Sink, first.gate, residual, out)
        return step(QLinear.run, first.layer, first.source.feed(), sink, writes=out is not None)
    writes = out is not None
    if out is None:
        out = first.source.x.new_empty((sum(term.tokens for term in terms), first.layer.out_features))
    outs = split_like(out, terms)
    added = outs if residual is out else [None] * len(terms) if residual is None else split_like(residual, terms)
    parts = zip(terms, added, outs, strict=True)
    calls = [(term.source.feed(), step(Sink, term.gate, before, after)) for term, before, after in parts]
    return step(run_all, first.layer, calls, out, writes=writes)


def multiply_into(terms: Sequence[Product], out: Tensor, whole: Tensor) -> None:
    """Write to `out`, which is some rows of `whole`. A tape keeps this only if `whole` is used."""
    parts = zip(terms, [out] if len(terms) == 1 else split_like(out, terms), strict=True)
    calls = [(term.source.feed(), step(Sink, term.gate, None, rows)) for term, rows in parts]
    step(run_all, terms[0].layer, calls, whole)


def run_all(layer: QLinear, calls: list[tuple[Feed, Sink]], out: Tensor) -> Tensor:
    layer.run_all(calls)
    return out
