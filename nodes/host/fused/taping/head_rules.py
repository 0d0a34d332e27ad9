"""The rules for tensors that are split into attention's heads. See `rules` for what a rule is.

Such a tensor is [B, L, heads, D], or swapped: [B, heads, L, D]. A wrong guess at which of the two a plain tensor is
costs speed only, because the kernel treats both axes alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .heads import Heads, Rotation, shape_of
from .pending import (
    FLOATS,
    MOST_TERMS,
    PLAIN_TYPES,
    Cell,
    Deferrer,
    Pending,
    Split,
    computed,
    kind_of,
    steady,
    swap,
)
from .recorder import step
from .terms import Input, Product, Unfit

_MOST_HEADS = 96


class _Found(NamedTuple):
    terms: Sequence[Heads]
    swapped: bool
    heads_first: bool  # in the memory of the model's own tensor

    def pending(self, session: Deferrer, like: Tensor, dtype: torch.dtype | None = None) -> Pending:
        shape = shape_of(self.terms)
        cell = Cell(session, self.terms, dtype or like.dtype, like.device, self.heads_first and 1 not in shape[1:3])
        return cell.view(swap(shape, self.swapped), swapped=self.swapped)


def are_heads(shape: Sequence[int]) -> bool:
    return len(shape) == 4 and 0 not in shape and shape[2] <= _MOST_HEADS and shape[3] % 8 == 0 and shape[3] <= 256


def _of_pending(x: Pending) -> _Found | None:
    cell, shape = x.cell, tuple(swap(x.shape, x.swapped))
    first = cell.terms[0]
    if type(first) is Heads:
        return _Found(cell.terms, x.swapped, cell.heads_first) if shape == shape_of(cell.terms) else None
    if x.span is not None or not are_heads(shape):
        return None
    if type(first) is Product and shape[2] * shape[3] == cell.width:  # a layer writes whole tokens
        cell.spent = True
        return _Found([Heads(cell.terms, shape)], x.swapped, False)
    if type(first) is Input and len(cell.terms) == 1 and first.is_rms_norm and first.x.dtype is cell.dtype:
        return _Found([Heads(first.x.view(shape), shape, first.scale, first.eps)], x.swapped, False)
    return None


def _found(x: Any, swapped: bool | None = None, bare: bool = False) -> _Found:
    """x as terms. `swapped` is what the operation says of its axes, if anything."""
    if not isinstance(x, Tensor) or x.dim() != 4 or x.dtype not in FLOATS:
        raise Unfit
    found = _of_pending(x) if kind_of(x) else None  # type: ignore[arg-type]
    if found and swapped in (None, found.swapped) and not (bare and not all(term.is_bare for term in found.terms)):
        return found
    if not (are_heads(x.shape) or are_heads(swap(x.shape))) or type(computed(x)) is not Tensor:
        raise Unfit
    (batch, first, second, _), strides = x.shape, x.stride()
    if swapped is None:
        swapped = second > 1 and (first == 1 or strides[1] < strides[2] or second > _MOST_HEADS)
    shape = tuple(swap(x.shape, swapped))
    if not are_heads(shape) or strides[3] != 1 or 0 in strides or (batch > 1 and strides[0] < max(strides)):
        raise Unfit
    heads_first = strides[1] > strides[2] if swapped else strides[2] > strides[1]
    return _Found([Heads(x.transpose(1, 2) if swapped else x, shape)], swapped, heads_first)


def _normed(found: _Found, x: Tensor, weight: Any, eps: Any, is_steady: bool = False) -> _Found:
    if type(computed(weight)) not in PLAIN_TYPES or weight.dtype not in FLOATS:
        raise Unfit
    if weight.shape != x.shape[-1:] or weight.device != x.device:
        raise Unfit
    weight = weight if is_steady else step(steady, weight)
    return found._replace(terms=[term._replace(weight=weight, eps=float(eps)) for term in found.terms])


def normed(session: Deferrer, x: Any, weight: Any, eps: float, is_steady: bool) -> Pending:
    if weight is None:
        raise Unfit
    found = _normed(_found(x, bare=True), x, weight, eps, is_steady)
    return found._replace(heads_first=found.swapped).pending(session, x)


def _turned(x: Any, table: Any, halves: bool, weight: Any = None, eps: Any = None) -> _Found:
    if type(computed(table)) is not Tensor or table.dim() != 6 or table.dtype not in FLOATS:
        raise Unfit
    found = _found(x, None if 1 not in table.shape[1:3] else table.shape[2] > 1, bare=weight is not None)
    batch, tokens, heads, width = shape_of(found.terms)
    fitting = [(items, tokens, own, width // 2, 2, 2) for items in (1, batch) for own in (1, heads)]
    if swap(table.shape, found.swapped) not in fitting or table.device != x.device:
        raise Unfit
    if any(term.rotation is not None for term in found.terms):
        raise Unfit
    if weight is not None:
        found = _normed(found, x, weight, eps)
    terms, start = [], 0
    for term in found.terms:
        terms.append(term._replace(rotation=Rotation(table, found.swapped, halves, start)))
        start += term.shape[1]
    return found._replace(terms=terms)


def _rope1(halves: bool, session: Deferrer, x: Any, table: Any, weight: Any = None, eps: Any = 1e-6) -> Pending:
    found = _turned(x, table, halves, weight, eps)
    session.gains["RoPEs"] += 1
    return found.pending(session, x)


def _rope(
    halves: bool,
    session: Deferrer,
    q: Any,
    k: Any,
    table: Any,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: Any = 1e-6,
    rot_dim: int = 0,
) -> tuple[Pending, Pending]:
    if rot_dim not in (0, q.shape[-1]):
        raise Unfit
    queries = _turned(q, table, halves, q_weight, eps)
    keys = _turned(k, table, halves, q_weight if k_weight is None else k_weight, eps)
    session.gains["RoPEs"] += 2
    return queries.pending(session, q), keys.pending(session, k)


def cast(session: Deferrer, x: Any, dtype: torch.dtype) -> Pending:
    """To float32 for a norm, and back."""
    if kind_of(x) is not Heads and dtype is not torch.float32:
        raise Unfit
    found = _found(x)
    if any(dtype not in (torch.float32, term.dtype) for term in found.terms):
        raise Unfit
    return found.pending(session, x, dtype)


def contiguous(session: Deferrer, x: Pending) -> Pending:
    if x.swapped == x.cell.heads_first:
        return x
    if 1 in x.shape[1:3]:  # torch makes no copy then
        raise Unfit
    return _found(x, x.swapped)._replace(heads_first=x.swapped).pending(session, x)


def repeat(session: Deferrer, x: Any, *counts: Any) -> Pending:
    """Grouped-query attention with groups of one: a copy of [B, L, heads, 1, D]."""
    if counts != (1,) * 5 or x.dim() != 5 or x.shape[3] != 1 or (kind_of(x) and x.swapped):
        raise Unfit
    shape = torch.Size((*x.shape[:3], x.shape[4]))
    inner = x.cell.view(shape) if kind_of(x) is Heads else computed(x).squeeze(3)
    return _found(inner, False)._replace(heads_first=False).pending(session, x).cell.view(x.shape)


def is_stream(x: Any) -> bool:
    """Whether it looks like one stream's heads, as a projection gave them or as a rule has left them."""
    if type(x) is Pending:
        return kind_of(x) in (Heads, Split)
    return type(x) is Tensor and x.dim() == 4 and x.shape[1] > 1 and x.stride(1) == x.shape[3] < x.stride(2)


def cat(session: Deferrer, parts: Sequence[Any], axis: int) -> Pending:
    first = parts[0]
    if axis not in (1, 2) or any(part.dtype is not first.dtype or part.device != first.device for part in parts):
        raise Unfit
    terms = [term for part in parts for term in _found(part, axis == 2).terms]
    if len(terms) > MOST_TERMS:
        raise Unfit
    return _Found(terms, axis == 2, axis == 2).pending(session, first)


ROPES: dict[str, Callable[..., Any]] = {
    f"comfy_kitchen.{kind}_rope{pairing}{suffix}": partial(rule, bool(pairing))
    for kind in ("apply", "rms")
    for pairing in ("", "_split_half")
    for suffix, rule in (("", _rope), ("1", _rope1))
}
