"""A recorded block as a Python function of straight-line code, with each tensor freed after its last use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from ...residency import keeping
from .signature import describe_result


class Outside(NamedTuple):
    """Of a call out of the block, whose result is checked each time."""

    expected: str  # the name of what `describe_result` has to give
    given: tuple[str, ...]  # the tensors among its arguments
    foreign: bool  # whether it may have effects of its own, so that it must not be made twice
    reversible: bool  # whether nothing has been written to before it that the block did not make
    options: str = ""  # its `transformer_options`, if they are those that the block was given


class Form(NamedTuple):
    """Of a tensor, when it was recorded."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Step(NamedTuple):
    """One line. Its parts are source text."""

    function: str
    arguments: tuple[str, ...]
    uses: frozenset[str]
    target: str = ""  # what the result is assigned to
    makes: tuple[str, ...] = ()
    removable: bool = False  # if nothing uses its result
    forms: tuple[Form | None, ...] = ()  # of what it makes
    base: Form | None = None  # of its first argument, if it only makes views of that
    outside: Outside | None = None
    keeps: str = ""  # a layer whose weight is fetched once for this step and those next to it


Log = list[tuple[list[Tensor], Any]]
"""The tensors that each foreign call so far was given, and its result."""


class Diverged(Exception):
    """A call out of the block has returned something of another form than when it was recorded."""

    def __init__(self, restartable: bool) -> None:
        self.restartable = restartable


def checked(
    result: Any, expected: Any, given: list[Tensor], objects: list[Any], log: Log | None, keep: bool, restartable: bool
) -> list[Tensor]:
    """The result's tensors."""
    facts, tensors = describe_result(result, given, objects)
    if log is not None and (keep or facts != expected):
        log.append((given, result))
    if facts != expected:
        raise Diverged(restartable)
    return tensors


def needed(steps: Sequence[Step], live: set[str]) -> list[tuple[Step, set[str]]]:
    """The steps that have an effect, each with the names that are not needed after it."""
    kept = []
    for step in reversed(steps):
        if not step.removable or not live.isdisjoint(step.makes):
            kept.append((step, {*step.uses, *step.makes} - live))
            live = live - set(step.makes) | step.uses
    return kept[::-1]


def source_of(steps: Sequence[Step], result: str, uses: set[str], last_patch: Step | None) -> str:
    """Up to `last_patch`, foreign calls are logged, so that the block can start again without repeating them."""
    lines, logging, complete, kept = [], last_patch is not None, True, ""
    for step, dead in needed(steps, uses):
        if step.keeps and step.keeps != kept:
            lines.append(f"with keeping({step.keeps}):")
        kept, indent = step.keeps, "    " * bool(step.keeps)
        call = f"{step.function}({', '.join(step.arguments)})"
        if (outside := step.outside) is not None:
            logging = logging and step is not last_patch
            log, given = "log" if outside.foreign else None, ", ".join(outside.given)
            restartable = complete and outside.reversible
            call = f"checked({call}, {outside.expected}, [{given}], objects, {log}, {logging}, {restartable})"
            complete = complete and (logging or not outside.foreign)
        lines.append(indent + (f"{step.target} = {call}" if step.target else call))
        if step is last_patch:
            lines.append("log.clear()")
        if dead:
            lines.append(f"{indent}del {', '.join(sorted(dead))}")
    return "\n    ".join(["def tape(objects, modules, log):", *lines, f"return {result}"])


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<W8A8 tape>", "exec")


def function_of(source: str, constants: dict[str, Any]) -> Callable[[list[Any], list[Any], Log], Any]:
    """The source is made of our own names and punctuation alone. Every value, text too, is one of `constants`."""
    namespace: dict[str, Any] = constants | {"checked": checked, "keeping": keeping}
    exec(_compiled(source), namespace)  # noqa: S102
    return namespace["tape"]  # type: ignore[no-any-return]
