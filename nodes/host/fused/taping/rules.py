"""The torch operations that a term can stand for.

A rule takes the session and then the operation's own arguments. It returns what the operation would, or raises Unfit
before it has changed anything. `OPENERS` put work off. The others only add to work that is pending.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .....ops.feed import as_rows
from . import head_rules
from .heads import Heads
from .pending import (
    FLOATS,
    MOST_TERMS,
    PLAIN_TYPES,
    Cell,
    Deferrer,
    Pending,
    RowRange,
    Split,
    assign,
    computed,
    kind_of,
    steady,
    swap,
    terms_of,
)
from .recorder import step, unwatched
from .signature import is_alias
from .terms import Input, Modulation, Product, Unfit, cut, multiply, rows_for

Rule = Callable[..., Any]


def _new(session: Deferrer, terms: Sequence[Any], like: Tensor, shape: Any = None, dtype: Any = None) -> Pending:
    return Cell(session, terms, dtype or like.dtype, like.device).view(shape or like.shape)


def _is_ordered(x: Tensor) -> bool:
    """Whether torch would lay out an elementwise result of x as we do. A later `view` may rely on that."""
    if x.is_contiguous():
        return True
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and stride]
    return x.stride(-1) == 1 and strides == sorted(strides, reverse=True)


def _has_rows(x: Tensor) -> bool:
    """Whether `as_rows` needs no copy."""
    if x.is_contiguous():
        return True
    steps = [(stride, size) for stride, size in zip(x.stride()[:-1], x.shape[:-1], strict=True) if size > 1]
    even = all(outer[0] == inner[0] * inner[1] for outer, inner in zip(steps, steps[1:], strict=False))  # noqa: RUF007
    return even and _is_ordered(x)


def _start(session: Deferrer, x: Any, widths: frozenset[int]) -> Tensor:
    """x, computed, if work on it may be put off."""
    if not isinstance(x, Tensor):
        raise Unfit
    shape = x.shape
    if len(shape) < 2 or shape[-1] not in widths or 0 in shape:
        raise Unfit
    if type(computed(x)) is not Tensor or x.dtype not in FLOATS:
        raise Unfit
    return x


@lru_cache(1024)
def _serves_runs(shape: torch.Size, target: torch.Size) -> bool:
    """Whether broadcasting gives each row of `shape` to a run of consecutive tokens."""
    if not 0 < len(shape) <= len(target) or shape[-1] != target[-1]:
        return False
    lead = (1,) * (len(target) - len(shape)) + tuple(shape[:-1])
    count = max((axis + 1 for axis, size in enumerate(lead) if size != 1), default=0)
    return lead[:count] == tuple(target[:count])


def _operand(value: Any, shape: torch.Size, like: Tensor, offset_allowed: bool = False) -> tuple[Tensor, float]:
    """The rows and the offset of a scale, a shift or a gate for a tensor of `shape`."""
    if not isinstance(value, Tensor) or value.dtype is not like.dtype or value.device != like.device:
        raise Unfit
    if not _serves_runs(value.shape, shape):
        raise Unfit
    if kind_of(value) is Modulation and (offset_allowed or not value.cell.terms[0].offset):  # type: ignore[attr-defined]
        term = value.cell.terms[0]  # type: ignore[attr-defined]
        return as_rows(term.x), term.offset
    if type(computed(value)) not in PLAIN_TYPES or not _is_ordered(value):
        raise Unfit
    return step(steady, value) if value.dim() == 1 else as_rows(value), 0.0


def _spread(terms: Sequence[Any], values: Tensor) -> list[tuple[Any, Any]]:
    """Each term with its rows of `values`."""
    if len(terms) == 1:
        return [(terms[0], values)]
    tokens, pairs, first = sum(term.tokens for term in terms), [], 0
    for term in terms:
        pairs.append((term, rows_for(values, tokens, first, first + term.tokens)))
        first += term.tokens
    return pairs


def _current(x: Any) -> Sequence[Any]:
    """Asked after the other operands have been computed, since one of them may be a view of x."""
    if kind_of(x) not in (Input, Product):
        raise Unfit
    return terms_of(x)


# Norms and activations.


def _is_bare(x: Any, with_act: bool = False) -> bool:
    return kind_of(x) is Input and all(t.unmodulated and (with_act or t.act is None) for t in x.cell.terms)


@lru_cache
def _default_eps(dtype: torch.dtype, device: torch.device) -> float:
    """Of an RMSNorm. Releases of torch differ in whether they take that of the input's type or float32's."""
    with unwatched():
        result = functional.rms_norm(torch.full((1, 8), 2.0**-10, dtype=dtype, device=device), (8,))
        return torch.finfo(torch.float32 if result[0, 0] > 0.5 else dtype).eps


def _has_layers_rows(session: Deferrer, x: Any) -> bool:
    """Whether a layer might take a tensor of four axes, which may also be attention's heads."""
    return x.shape[-1] in session.widths and not head_rules.is_stream(x)


def normed(
    session: Deferrer, x: Any, norm: str, shape: Any, weight: Any, bias: Any, eps: Any, is_steady: bool = False
) -> Pending:
    if not isinstance(x, Tensor) or not isinstance(shape, tuple | list) or tuple(shape) != x.shape[-1:]:
        raise Unfit
    for vector in (weight, bias):
        if vector is not None and not (
            type(vector) in PLAIN_TYPES
            and (vector.shape, vector.dtype, vector.device) == (x.shape[-1:], x.dtype, x.device)
        ):
            raise Unfit
    eps = _default_eps(x.dtype, x.device) if eps is None else float(eps)
    if norm == "rms" and x.dim() == 4 and not _has_layers_rows(session, x):
        return head_rules.normed(session, x, weight, eps, is_steady)
    if _is_bare(x, with_act=True):
        terms = terms_of(x)  # type: ignore[arg-type]
    elif _is_ordered(_start(session, x, session.widths)) or norm == "layer":  # whose result is always contiguous
        terms = [Input(as_rows(x))]
    else:
        raise Unfit
    weight, bias = (
        None if vector is None else vector if is_steady else step(steady, vector) for vector in (weight, bias)
    )
    return _new(session, [Input(t.x, t.act, norm, eps, weight, bias) for t in terms], x)


def _layer_norm(
    session: Deferrer, x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn: Any = None
) -> Pending:
    return normed(session, x, "layer", shape, weight, bias, eps)


def _rms_norm(session: Deferrer, x: Any, shape: Any, weight: Any = None, eps: Any = None) -> Pending:
    return normed(session, x, "rms", shape, weight, None, eps)


def _adaln(norm: str, session: Deferrer, x: Any, scale: Any, shift: Any, eps: float = 1e-6) -> Pending:
    """comfy-kitchen's `norm(x) * (1 + scale) + shift`."""
    if not _is_ordered(_start(session, x, session.widths)):
        raise Unfit
    scale, shift = _operand(scale, x.shape, x)[0], _operand(shift, x.shape, x)[0]
    return _new(session, [Input(as_rows(x), None, norm, eps, scale, shift, offset=1.0)], x)


def _activated(session: Deferrer, x: Any, act: str) -> Pending:
    if not _has_rows(_start(session, x, session.hidden_widths)):
        raise Unfit
    return _new(session, [Input(as_rows(x), act)], x)


def _gelu(session: Deferrer, x: Any, approximate: str = "none") -> Pending:
    if approximate not in ("none", "tanh"):
        raise Unfit
    return _activated(session, x, "gelu" if approximate == "none" else "gelu_tanh")


def _silu(session: Deferrer, x: Any, inplace: bool = False) -> Pending:
    if inplace:
        raise Unfit
    return _activated(session, x, "silu")


# Modulation, gates and residuals.


def _main_first(a: Any, b: Any) -> tuple[Any, Any]:
    """Of two operands, the pending one that the other will be applied to."""
    first, second = kind_of(a), kind_of(b)
    if second in (Input, Product):
        if first not in (Input, Product) or (a.numel(), first is Input) < (b.numel(), second is Input):
            return b, a
    elif first not in (Input, Product):
        raise Unfit
    return a, b


def _times(x: Any, factor: Any, offset: float = 0.0) -> list[Any]:
    rows, own = _operand(factor, x.shape, x, offset_allowed=not offset)
    return [term.times(part, offset + own) for term, part in _spread(_current(x), rows)]


def _plus(terms: Sequence[Input], shift: Tensor) -> list[Input]:
    return [term.plus(part) for term, part in _spread(terms, shift)]


def _mul(session: Deferrer, a: Any, b: Any) -> Pending:
    x, factor = _main_first(a, b)
    return _new(session, _times(x, factor), x)


def _mul_(session: Deferrer, x: Any, factor: Any) -> Pending:
    if kind_of(x) not in (Input, Product):
        raise Unfit
    return assign(x, _times(x, factor))


def _sink(session: Deferrer, y: Any, gate: Any, residual: Any, out: Any = None) -> Tensor:
    """`residual + gate * y` in the epilogue of the layer that y is waiting for."""
    for tensor in (residual,) if out is None or out is residual else (residual, out):
        # Patch embedding leaves some models' tokens transposed. A new sum in rows lets every later block fuse.
        if type(computed(tensor)) is not Tensor or (out is not None and not _is_ordered(tensor)):
            raise Unfit
        if tensor.shape != y.shape or tensor.dtype is not y.dtype or tensor.device != y.device:
            raise Unfit
    if out is not None:
        others = (computed(gate) if kind_of(gate) is not Modulation else None, None if out is residual else residual)
        if any(isinstance(other, Tensor) and is_alias(other, out) for other in others):
            raise Unfit
        session.before_write(out)
    terms, shape = _current(y) if gate is None else _times(y, gate), y.shape
    if out is not None and len(terms) == 1 and not _has_rows(out):  # one launch for each batch item beats two copies
        length = terms[0].tokens // shape[0]
        if len(shape) == 3 and shape[0] <= MOST_TERMS:
            terms = [terms[0].cut(first, first + length) for first in range(0, terms[0].tokens, length)]
    result = multiply(terms, residual, out)
    y.cell.spent = True
    session.gains["residuals"] += 1
    return result.view(shape) if out is None else out


def _is_one(value: Any) -> bool:
    return type(value) in (int, float) and value == 1


def _add(session: Deferrer, a: Any, b: Any, *, out: Any = None) -> Tensor:
    if out is None and (_is_one(a) or _is_one(b)):
        return _offset(session, b if _is_one(a) else a)
    if kind_of(b) is Product or kind_of(a) is Product:
        y, other = (b, a) if kind_of(b) is Product else (a, b)
        if isinstance(other, Tensor) and other.shape == y.shape:
            return _sink(session, y, None, other, out)
    x, other = _main_first(a, b)
    if out is not None or kind_of(x) is not Input:
        raise Unfit
    shift = _operand(other, x.shape, x)[0]
    return _new(session, _plus(_current(x), shift), x)


def _add_(session: Deferrer, x: Any, other: Any) -> Tensor:
    if kind_of(other) is Product:
        return _sink(session, other, None, x, x)
    if kind_of(x) is Product and x.span is None:
        cell = x.cell
        cell.settle(_sink(session, x, None, other))
        return x  # type: ignore[no-any-return]
    if kind_of(x) is not Input:
        raise Unfit
    shift = _operand(other, x.shape, x)[0]
    return assign(x, _plus(_current(x), shift))


def _addcmul(session: Deferrer, base: Any, a: Any, b: Any) -> Tensor:
    x, factor = _main_first(a, b)
    if kind_of(x) is Product:
        return _sink(session, x, factor, base)
    if base is x:
        return _new(session, _times(x, factor, 1.0), x)
    shift = _operand(base, x.shape, x)[0]
    return _new(session, _plus(_times(x, factor), shift), x)


def _addcmul_(session: Deferrer, base: Any, a: Any, b: Any) -> Tensor:
    x, factor = _main_first(a, b)
    if kind_of(x) is Product:
        return _sink(session, x, factor, base, base)
    if base is not x:
        raise Unfit
    return assign(x, _times(x, factor, 1.0))


def _offset(session: Deferrer, x: Any) -> Pending:
    if kind_of(x) is Modulation and not x.cell.terms[0].offset:
        term = x.cell.terms[0]
        return _new(session, [Modulation(term.x, 1.0, term.repeats)], x)
    if not _is_ordered(_start(session, x, session.widths)):
        raise Unfit
    return _new(session, [Modulation(x, 1.0)], x)


def _repeat_interleave(session: Deferrer, x: Any, repeats: Any, dim: Any = None) -> Pending:
    """Modulation by frame, spread over each frame's tokens."""
    if type(repeats) is not int or repeats < 2 or _start(session, x, session.widths).dim() != 3:
        raise Unfit
    if dim not in (1, -2) or not _is_ordered(x):
        raise Unfit
    shape = torch.Size((x.shape[0], x.shape[1] * repeats, x.shape[2]))
    return _new(session, [Modulation(x, 0.0, repeats)], x, shape)


# Types and shapes.


def _cast(session: Deferrer, x: Any, dtype: Any) -> Tensor:
    if type(x) is Pending and dtype is x.dtype:
        return x
    if kind_of(x) in (Heads, Split):
        return head_rules.cast(session, x, dtype)
    if kind_of(x) is not Input or dtype not in FLOATS:
        raise Unfit
    return _new(session, terms_of(x), x, dtype=dtype)


def _float(session: Deferrer, x: Any) -> Tensor:
    if type(x) is Pending and (x.dtype is torch.float32 or kind_of(x) is Input):
        return _cast(session, x, torch.float32)
    if x.dtype is not torch.float32 and head_rules.is_stream(x):
        return head_rules.cast(session, x, torch.float32)
    if x.dtype is torch.float32 or not _has_rows(_start(session, x, session.widths)):
        raise Unfit
    return _new(session, [Input(as_rows(x))], x, dtype=torch.float32)


def _to(session: Deferrer, x: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Tensor:
    for target in targets:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, torch.device):
            device = target
        else:
            raise Unfit
    if device is not None and device != x.device:
        raise Unfit
    if type(x) is not Pending:  # it is cast to the type of a pending tensor, whose values play no part
        return x.to(dtype)  # type: ignore[no-any-return]
    return _cast(session, x, dtype or x.dtype)


def _contiguous(session: Deferrer, x: Any) -> Tensor:
    if x.span is not None or kind_of(x) is Modulation:
        raise Unfit
    return head_rules.contiguous(session, x)


def _dropout(session: Deferrer, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p:
        raise Unfit
    return x  # type: ignore[no-any-return]


def _is_viewable(x: Any, arguments: Any) -> bool:
    plain = all(
        type(value) is int for item in arguments for value in (item if isinstance(item, tuple | list) else [item])
    )
    return plain and kind_of(x) in (Input, Product, Split, Heads) and x.span is None


def _reshape(function: Any, session: Deferrer, x: Any, *sizes: Any) -> Pending:
    """To other axes of tokens, and into or out of heads."""
    if not _is_viewable(x, sizes):
        raise Unfit
    with unwatched():
        shape = function(torch.empty(x.shape, device="meta"), *sizes).shape
    cell: Cell = x.cell
    if shape == x.shape:
        return cell.view(shape, swapped=x.swapped)
    in_heads = head_rules.are_heads(shape) and shape[2] * shape[3] == cell.width
    if (
        x.swapped
        or cell.heads_first
        or len(shape) < 2
        or not (kind_of(x) is Heads or in_heads or shape[-1] == cell.width)
    ):
        raise Unfit
    return cell.view(shape)


def _transpose(function: Any, session: Deferrer, x: Any, *axes: Any) -> Pending:
    """Tokens and heads."""
    if not _is_viewable(x, axes) or x.dim() != 4:
        raise Unfit
    with unwatched():
        if function(torch.empty(2, 3, 4, 5, device="meta"), *axes).shape != (2, 4, 3, 5):
            raise Unfit
    return x.cell.view(swap(x.shape), swapped=not x.swapped)  # type: ignore[no-any-return]


def _getitem(session: Deferrer, x: Any, index: Any) -> Any:
    """A range along one axis of tokens. An empty one is a plain tensor."""
    index = index if type(index) is tuple else (index,)
    kind, shape = kind_of(x), x.shape
    if kind not in (Input, Product) or x.span is not None or len(index) > len(shape):
        raise Unfit
    if any(type(part) is not slice or part.step is not None for part in index):
        raise Unfit
    if any(end is not None and type(end) is not int for part in index for end in (part.start, part.stop)):
        raise Unfit
    ranges = (part.indices(size)[:2] for part, size in zip(index, shape, strict=False))
    narrowed = [(axis, *ends) for axis, ends in enumerate(ranges) if ends != (0, shape[axis])]
    if not narrowed:
        return x.cell.view(shape)
    axis, start, stop = narrowed[0]
    if len(narrowed) > 1 or axis == len(shape) - 1:
        raise Unfit
    if start >= stop:
        return step(torch.empty, (*shape[:axis], 0, *shape[axis + 1 :]), dtype=x.dtype, device=x.device)
    inner = math.prod(shape[axis + 1 : -1])
    span = RowRange(math.prod(shape[:axis]), shape[axis] * inner, start * inner, stop * inner)
    if 2 * span.items > MOST_TERMS:
        raise Unfit
    return x.cell.view(torch.Size((*shape[:axis], stop - start, *shape[axis + 1 :])), span)


def _joinable(parts: Sequence[Any]) -> None:
    first, kind = parts[0], kind_of(parts[0])
    if kind not in (Input, Product) or any(kind_of(part) is not kind for part in parts):
        raise Unfit
    for part in parts:
        if part.dtype is not first.dtype or part.device != first.device:
            raise Unfit
        if kind is Product and part.cell.terms[0].layer is not first.cell.terms[0].layer:
            raise Unfit


def _setitem(session: Deferrer, x: Any, index: Any, value: Any) -> None:
    target = _getitem(session, x, index)
    if target.shape != getattr(value, "shape", None):
        raise Unfit
    if not target.numel():
        return
    _joinable((x, value))
    if target.cell is not value.cell or target.span != value.span:  # `x[a:b] *= y` ends by assigning to itself
        assign(target, terms_of(value))


def _cat(session: Deferrer, parts: Any, dim: Any = 0) -> Pending:
    shape = parts[-1].shape
    if type(dim) is not int or not -len(shape) <= dim < len(shape):
        raise Unfit
    axis = dim % len(shape)
    before, after = shape[:axis], shape[axis + 1 :]
    if any(len(p.shape) != len(shape) or (p.shape[:axis], p.shape[axis + 1 :]) != (before, after) for p in parts):
        raise Unfit
    joined = torch.Size((*before, sum(part.shape[axis] for part in parts), *after))
    if axis < len(shape) - 1 and any(map(head_rules.is_stream, parts)):
        return head_rules.cat(session, parts, axis)
    if axis == len(shape) - 1:
        return _new(session, _headed(session, parts), parts[-1], joined)
    _joinable(parts)
    items, terms = math.prod(before), []
    runs = [(terms_of(part), part.numel() // shape[-1] // items) for part in parts]
    for item in range(items):
        for own, count in runs:
            terms += cut(own, item * count, (item + 1) * count)
        if len(terms) > MOST_TERMS:
            raise Unfit
    return _new(session, terms, parts[0], joined)


def _headed(session: Deferrer, parts: Sequence[Any]) -> list[Input]:
    """Attention's result beside the activated input of an MLP."""
    head, x = parts[0], parts[-1]
    if len(parts) != 2 or kind_of(x) is not Input or type(computed(head)) is not Tensor:
        raise Unfit
    if _is_bare(x, with_act=True):
        terms = terms_of(x)
    elif head.shape[-1] + x.shape[-1] in session.widths:
        terms = [Input(as_rows(computed(x)))]
    else:
        raise Unfit
    if len(terms) > 1 or not head.dtype is x.dtype is terms[0].x.dtype or head.device != x.device:
        raise Unfit
    if not head.numel() or not _has_rows(head):
        raise Unfit
    return [Input(terms[0].x, terms[0].act, head=as_rows(head))]


def _for_each(rule: Rule, *functions: Any) -> dict[Any, Rule]:
    return dict.fromkeys(functions, rule)


_RESHAPERS = (torch.reshape, Tensor.reshape, Tensor.view, Tensor.flatten, Tensor.unflatten, Tensor.unsqueeze)
_TRANSPOSERS = (torch.transpose, Tensor.transpose, Tensor.permute, Tensor.movedim)
OPENERS: dict[Any, Rule] = {
    **_for_each(_layer_norm, functional.layer_norm, torch.layer_norm),
    **_for_each(_rms_norm, functional.rms_norm, torch.rms_norm),
    **_for_each(_add, torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__),
    **_for_each(_repeat_interleave, torch.repeat_interleave, Tensor.repeat_interleave),
    **_for_each(_cat, torch.cat, torch.concat),
    Tensor.repeat: head_rules.repeat,
    functional.gelu: _gelu,
    functional.silu: _silu,
    Tensor.float: _float,
}
OPENERS_BY_NAME: dict[str, Rule] = {  # ops that a host may lack
    "comfy_kitchen.adaln": partial(_adaln, "layer"),
    "comfy_kitchen.rms_adaln": partial(_adaln, "rms"),
    **head_rules.ROPES,
}
FOLLOWERS: dict[Any, Rule] = {
    **_for_each(_mul, torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__),
    **_for_each(_mul_, Tensor.mul_, Tensor.__imul__),
    **_for_each(_add_, Tensor.add_, Tensor.__iadd__),
    **_for_each(_addcmul, torch.addcmul, Tensor.addcmul),
    **_for_each(_to, Tensor.to, Tensor.type_as),
    **{function: partial(_reshape, function) for function in _RESHAPERS},
    **{function: partial(_transpose, function) for function in _TRANSPOSERS},
    Tensor.addcmul_: _addcmul_,
    Tensor.contiguous: _contiguous,
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: _setitem,
    functional.dropout: _dropout,
}
