"""Tensors whose values have not been computed yet. Each turns into a plain tensor, in place, once they are."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .heads import Heads, Wanted, compute_together
from .recorder import Recorder, unwatched
from .signature import is_container
from .terms import Input, Modulation, Product, Unfit, cut, multiply

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32})
PLAIN_TYPES = (Tensor, nn.Parameter)
MOST_TERMS = 8  # of one tensor. Each costs two launches and a read of the weights.
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]


class Deferrer(Protocol):
    """What pending tensors and the rules need of the session."""

    recorder: Recorder
    cells: list[weakref.ref[Cell]]
    widths: frozenset[int]
    hidden_widths: frozenset[int]
    gains: Counter[str]
    distrusted: dict[Any, str]

    def compute(self, cell: Cell) -> None: ...

    def before_write(self, target: Tensor) -> None: ...


class RowRange(NamedTuple):
    """The rows `start` to `stop` in each of `items` runs of `length` rows."""

    items: int
    length: int
    start: int
    stop: int


class Cell:
    """The memory that the model's own operation would have allocated. It lives as long as a view of it does."""

    __slots__ = ("__weakref__", "device", "dtype", "heads_first", "session", "spent", "terms", "views", "width")

    def __init__(
        self,
        session: Deferrer,
        terms: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device,
        heads_first: bool = False,
    ) -> None:
        self.session, self.dtype, self.device = session, dtype, device
        self.heads_first = heads_first  # whether it holds `Heads` as [B, heads, L, D]
        self.width = 0  # of its rows, which its first view has
        self.terms = terms  # all of one class
        self.views: list[weakref.ref[Pending]] = []
        self.spent = False  # whether a kernel has taken it, after which a model seldom reads it again
        session.cells.append(weakref.ref(self))

    def view(self, shape: torch.Size, span: RowRange | None = None, swapped: bool = False) -> Pending:
        self.width = self.width or shape[-1]
        with unwatched():
            blank = torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(shape)
            pending: Pending = Tensor._make_subclass(Pending, blank)  # whoever reads it behind torch's back gets NaN
        pending.__dict__ = {"cell": self, "span": span, "form": shape, "swapped": swapped}
        self.views.append(weakref.ref(pending))
        return pending

    def living(self) -> list[Pending]:
        return [view for reference in self.views if (view := reference()) is not None]

    def settle(self, value: Tensor) -> None:
        """Make each view a plain tensor over `value`."""
        for view in self.living():
            shape, span, swapped, data = view.form, view.span, view.swapped, value
            if span is not None:
                data = value.view(span.items, span.length, -1)[:, span.start : span.stop]
            view.__class__, view.__dict__ = Tensor, {k: v for k, v in vars(view).items() if k not in _OURS}  # type: ignore[assignment]
            data = _viewed(data, shape, swapped)
            with unwatched():
                _set_data(view, data)
            self.session.recorder.alias(view, data)
        self.terms, self.views = (), []

    def wanted(self) -> Wanted:
        return Wanted(self.terms, self.dtype, self.device, self.heads_first)


_OURS = ("cell", "span", "form", "swapped")


def swap(shape: Sequence[int], swapped: bool = True) -> torch.Size:
    """With tokens and heads exchanged."""
    return torch.Size((shape[0], shape[2], shape[1], *shape[3:]) if swapped else shape)


def _viewed(value: Tensor, shape: torch.Size, swapped: bool) -> Tensor:
    inner = swap(shape, swapped)
    value = value if value.shape == inner else value.view(inner)
    return value.transpose(1, 2) if swapped else value


class Split:
    """The kind of a pending tensor whose rows are seen as heads, so that the rules for rows do not apply."""


class Pending(Tensor):
    """All of a cell, or a span of its rows. Its shape, dtype and device can be read without computing it."""

    cell: Cell
    span: RowRange | None
    form: torch.Size
    swapped: bool  # whether it is the transpose, in axes 1 and 2, of a view

    shape = property(lambda self: self.form)  # type: ignore[assignment]
    dtype = property(lambda self: self.cell.dtype)  # type: ignore[assignment]
    device = property(lambda self: self.cell.device)  # type: ignore[assignment]
    ndim = property(lambda self: len(self.form))  # type: ignore[assignment]
    is_cuda = property(lambda self: self.cell.device.type == "cuda")  # type: ignore[assignment]
    requires_grad = False

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.form if dim is None else self.form[dim]

    def dim(self) -> int:
        return len(self.form)

    def numel(self) -> int:
        return self.form.numel()

    def __len__(self) -> int:
        return self.form[0]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only out of the session's sight, as from another thread."""
        for tensor in tensors_in((args, kwargs)):
            computed(tensor)
        return function(*args, **(kwargs or {}))


def tensors_in(value: Any) -> Iterator[Tensor]:
    for item in dict.values(value) if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, tuple | list | dict):
            yield from tensors_in(item)
        elif is_container(item):
            yield from tensors_in((item.tensor,))


def computed(x: Any) -> Any:
    """x, which is no longer pending."""
    if type(x) is Pending:
        x.cell.session.compute(x.cell)
    return x


def kind_of(x: Any) -> type | None:
    """The class of a pending tensor's terms."""
    if type(x) is not Pending or not x.cell.terms:
        return None
    kind = type(x.cell.terms[0])
    return Split if kind is not Heads and (x.swapped or x.form[-1] != x.cell.width) else kind


def steady(weight: Tensor) -> Tensor:
    """A weight that ComfyUI has streamed in lies in memory that it takes back after the call, unseen by torch."""
    return weight if type(weight) is nn.Parameter else weight.clone()


def terms_of(x: Pending) -> Sequence[Any]:
    terms, span = x.cell.terms, x.span
    if span is None:
        return terms
    firsts = range(0, span.items * span.length, span.length)
    return [term for first in firsts for term in cut(terms, first + span.start, first + span.stop)]


def assign(x: Pending, terms: Sequence[Any]) -> Pending:
    """Write to a pending tensor, and so to every other view of those rows."""
    cell, span = x.cell, x.span
    if span is not None:
        old, new, terms, count = cell.terms, terms, [], span.stop - span.start
        for item in range(span.items):
            first = item * span.length
            terms += cut(old, first, first + span.start) + cut(new, item * count, (item + 1) * count)
            terms += cut(old, first + span.stop, first + span.length)
    if len(terms) > MOST_TERMS:
        raise Unfit
    cell.terms, cell.spent = terms, False
    return x


def peeked(x: Pending) -> Tensor:
    """Its value by the kernels' references. It stays pending."""
    return _viewed(value_of(x.cell, terms_of(x), by_reference=True), x.shape, x.swapped)


def value_of(cell: Cell, terms: Sequence[Any], by_reference: bool = False) -> Tensor:
    first, dtype = terms[0], cell.dtype
    if type(first) is Heads:
        return compute_together([cell.wanted()], by_reference)[0]
    if type(first) is Product:
        return multiply(terms)
    if type(first) is Modulation:
        return first.value()
    inputs: Sequence[Input] = terms
    if len(inputs) == 1:
        return inputs[0].value(dtype, by_reference)
    return torch.cat([term.value(dtype, by_reference) for term in inputs])
