"""Queries, keys and values on their way to attention: norm, RoPE and the joining of streams, in one pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .....kernels.attention.folded import can_fold
from .....kernels.qk_rope.ref import Operand, qk_rope_ref
from .....kernels.qk_rope.table import problem_of
from .....kernels.runtime.memory import allocator
from .....kernels.runtime.table import Launch
from .....ops.attention.unwritten import Unwritten
from .....ops.qk_rope import are_alike, planned
from .recorder import step, unwatched
from .terms import Product, multiply, multiply_into


class Rotation(NamedTuple):
    table: Tensor  # as the model has it
    swapped: bool  # whether its heads come before its tokens
    halves: bool
    start: int  # the first token's place in it

    def rows(self, tokens: int) -> Tensor:
        table = self.table.transpose(1, 2) if self.swapped else self.table
        return table if table.shape[1] == tokens else table[:, self.start : self.start + tokens]


class Heads(NamedTuple):
    """`rotation(rms_norm(source))` for a run of tokens. A tensor's terms follow each other in each batch item."""

    source: Tensor | Sequence[Product]
    shape: tuple[int, ...]  # batch, tokens, heads, and their width
    weight: Tensor | None = None
    eps: float = 0.0
    rotation: Rotation | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype if isinstance(self.source, Tensor) else self.source[0].source.x.dtype

    @property
    def is_bare(self) -> bool:
        return self.weight is None and self.rotation is None

    def reads(self) -> tuple[Tensor | None, ...]:
        read = [self.source] if isinstance(self.source, Tensor) else [x for term in self.source for x in term.reads()]
        return *read, self.weight, self.rotation and self.rotation.table


def shape_of(terms: Sequence[Heads]) -> tuple[int, ...]:
    batch, _, heads, width = terms[0].shape
    return batch, sum(term.shape[1] for term in terms), heads, width


class Wanted(NamedTuple):
    terms: Sequence[Heads]
    dtype: torch.dtype
    device: torch.device
    heads_first: bool  # in memory


class _Pass(NamedTuple):
    operand: Operand
    rotation: Rotation | None
    whole: Tensor  # of which it fills a part

    def goes_with(self, other: _Pass) -> bool:
        ours, theirs = (turn and (id(turn.table), *turn[1:]) for turn in (self.rotation, other.rotation))
        return ours == theirs and self.whole is not other.whole and are_alike(self.operand, other.operand)


def _prepared(wanted: Wanted, passes: list[_Pass]) -> Tensor:
    """The tensor [B, L, heads, D], with its layers run. What is left to do for it is added to `passes`."""
    terms, dtype, device, heads_first = wanted
    shape = batch, tokens, heads, width = shape_of(terms)

    def goes_straight(term: Heads) -> bool:
        """Whether its layer can write where its tokens belong."""
        in_rows = not heads_first and (batch == 1 or len(terms) == 1)
        return in_rows and not isinstance(term.source, Tensor) and term.dtype is dtype

    if len(terms) == 1 and goes_straight(terms[0]):
        whole = multiply(terms[0].source).view(shape)  # type: ignore[arg-type]
    elif heads_first:
        whole = step(partial(new_heads, allocator((batch, heads, tokens, width), dtype, device))).transpose(1, 2)
    else:
        whole = step(partial(new_heads, allocator(shape, dtype, device)))
    start = 0
    for term in terms:
        x = out = whole if len(terms) == 1 else whole[:, start : start + term.shape[1]]
        start += term.shape[1]
        if not goes_straight(term):
            x = term.source if isinstance(term.source, Tensor) else multiply(term.source).view(term.shape)
        elif len(terms) > 1:
            multiply_into(term.source, out.view(-1, heads * width), whole)  # type: ignore[arg-type]
        if x.dtype is not dtype:
            step(_copy, x, out, whole)
            x = out
        if x is not out or not term.is_bare:
            passes.append(_Pass((x, term.weight, term.eps, out), term.rotation, whole))
    return whole


def new_heads(allocate: Callable[[], Tensor]) -> Tensor:
    return allocate()


# These return the whole that they have written to, so that a tape keeps them only if that is used.


def _copy(x: Tensor, out: Tensor, whole: Tensor) -> Tensor:
    out.copy_(x)
    return whole


def fill(
    run: Launch, q: Operand, k: Any, table: Any, *wholes: Tensor, folds: bool, later: Unwritten | None = None
) -> tuple[Tensor, ...]:
    """`folds` tells `folding` that it may give this step a `later`."""
    if later is None:
        run(q, k, table)
    else:
        later.add(run, (q, k, table))
    return wholes


def compute_together(wanted: Sequence[Wanted], by_reference: bool = False) -> list[Tensor]:
    """New tensors [B, L, heads, D]. Queries and keys with the same rotations share a launch."""
    wholes: dict[int, Tensor] = {}
    for bare in (False, True):  # values last, when the sources of queries and keys have been freed
        passes: list[_Pass] = []
        for index, each in enumerate(wanted):
            if all(term.is_bare for term in each.terms) is bare:
                wholes[index] = _prepared(each, passes)
        _launch(passes, by_reference)
    return [wholes[index] for index in range(len(wanted))]


def _launch(passes: list[_Pass], by_reference: bool) -> None:
    while passes:
        first = passes.pop(0)
        partner = next((index for index, other in enumerate(passes) if first.goes_with(other)), None)
        both = [first] if partner is None else [first, passes.pop(partner)]
        q, k, turn = first.operand, None if partner is None else both[1].operand, first.rotation
        table, halves = (None, False) if turn is None else (turn.rows(q[0].shape[1]), turn.halves)
        with unwatched():
            run: Any = partial(qk_rope_ref, halves=halves) if by_reference else planned(q, k, table, halves)
            folds = can_fold(problem_of(q, k, table, halves))
        step(partial(fill, run, folds=folds), q, k, table, *(each.whole for each in both))
