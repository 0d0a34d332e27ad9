"""One call of a module as CUDA graphs, with a stop between two of them wherever a patch is called.

It takes an ordinary call to `observe` what the patches get and give. The capture then runs the module's Python again
with those forms, and calls no patch. Graphs read and write only buffers of their own, and copies cross in and out.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.runtime.device import is_capturing, is_out_of_memory
from ....kernels.runtime.graphs import NOT_WARM, CaptureError, Graphs
from ....kernels.runtime.log import warn_once
from .. import compat
from ..fused.origin import origin
from .spans import Arrangement, bits, clones, copy, empty, spans_of
from .state import State
from .values import Form, Guests, Values

Visit = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]


class Exchange(NamedTuple):
    """The form of a call and of its effect, with the layout of the tensors of each."""

    asked: Form
    given: Arrangement
    effect: Form
    made: Arrangement


class Answer(NamedTuple):
    """What a patch has done: the bytes of its arguments after the call, and those of the tensors that it made."""

    slot: int
    exchange: Exchange
    given: list[Tensor]
    made: list[Tensor]


class Checksums:
    """Of what the patches of one call are given. Their answers would hide a difference in that from the result."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []
        self.seconds = 0.0

    def add(self, layout: Arrangement, spans: list[Tensor]) -> None:
        start = time.perf_counter()
        self.sums += (x.sum(dtype=x.dtype) for x in map(bits, layout.tensors(spans)))
        self.seconds += time.perf_counter() - start

    def equal(self, other: Checksums) -> bool:
        return len(self.sums) == len(other.sums) and all(map(torch.equal, self.sums, other.sums))


class MustRestart(Exception):
    """The graphs cannot go on. The call has to start again, and must not ask for these answers twice."""

    def __init__(self, reason: str, answers: list[Answer]) -> None:
        super().__init__(reason)
        self.answers = answers


class ModuleCall:
    """A call of a module that is about to be made."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, named: Container[str], device: torch.device
    ) -> None:
        self.function, self.args, self.kwargs, self.device = function, args, kwargs, device
        self.guests = Guests(named)
        self.values = Values(self.guests, device)
        self.form = self.values.read_call(args, kwargs)
        self.tensors = self.values.tensors.copy()
        self.layout, self.spans = spans_of(self.tensors)

    def side(self, tensors: list[Tensor], detoured: bool = False) -> Values:
        return Values(self.guests, self.device, detoured).add_tensors(tensors)

    def run(self, tensors: list[Tensor], visit: Visit) -> tuple[Form, list[Tensor], Any]:
        """Run its Python on `tensors`. Gives its effect, the new tensors, and any object that cannot be read."""
        inner = self.side(tensors, detoured=True)
        args, kwargs = inner.build(self.form)
        self.guests.visit = visit
        try:
            return *inner.effect(self.function(*args, **kwargs)), inner.unreadable
        finally:
            self.guests.close()

    def ask(self, slot: int, asked: Form, tensors: list[Tensor]) -> tuple[Form, list[Tensor], Any]:
        """The same for a patch."""
        outer = self.side(tensors)
        args, kwargs = outer.build(asked)
        return *outer.effect(self.guests.patches[slot](*args, **kwargs)), outer.unreadable


class Outline(NamedTuple):
    """A call of a module, and the calls of patches inside it, each with the patch's number."""

    whole: Exchange
    stops: list[tuple[int, Exchange]]

    @property
    def buffer_sizes(self) -> list[int]:
        exchanges = self.whole, *(exchange for _, exchange in self.stops)
        return [size for exchange in exchanges for size in (*exchange.given.sizes, *exchange.made.sizes)]


def observe(call: ModuleCall, draws: Callable[[], int]) -> tuple[Any, Outline, str | None]:
    """An ordinary call: its result, its outline, and why it cannot be captured, if that has shown.

    `draws` counts the random numbers that the device has given.
    """
    stops, faults, drawn = [], [], [draws()]

    def visit(slot: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner = call.side([], detoured=True)
        asked = inner.read((args, kwargs))
        given, spans = spans_of(inner.tensors)
        before = draws()
        effect, made, unreadable = call.ask(slot, asked, inner.tensors)
        drawn.append(draws() - before)
        if unreadable is not None or inner.unreadable is not None:
            faults.append(f"{origin(call.guests.patches[slot])} gets or gives more than tensors and numbers")
        stops.append((slot, Exchange(asked, given, effect, spans_of(made, spans)[0])))
        return inner.apply(effect, made)

    effect, made, unreadable = call.run(call.tensors, visit)
    if unreadable is not None:
        faults.append(f"it gives a {type(unreadable).__name__}")
    if draws() != sum(drawn):  # the test of the first replay would draw them twice
        faults.append("it draws random numbers")
    exchange = Exchange(call.form, call.layout, effect, spans_of(made, call.spans)[0])
    return call.values.apply(effect, made), Outline(exchange, stops), next(iter(faults), None)


def _answered(
    call: ModuleCall, answer: Answer, slot: int, args: Any, kwargs: Any, stop: Callable[[list[Tensor]], None]
) -> Any:
    """Do to a patch's arguments what `answer` says. `stop` sees their bytes first."""
    inner = call.side([], detoured=True)
    asked = inner.read((args, kwargs))
    given, spans = spans_of(inner.tensors)
    if (slot, asked, given) != (answer.slot, answer.exchange.asked, answer.exchange.given):
        raise CaptureError(NOT_WARM)
    stop(spans)
    copy(spans, answer.given)
    return inner.apply(answer.exchange.effect, answer.exchange.made.tensors(spans + clones(answer.made)))


def restart(call: ModuleCall, answers: list[Answer], checksums: Checksums | None = None) -> tuple[Form, list[Tensor]]:
    """An ordinary call, whose first patches have answered already."""
    waiting = answers[::-1]

    def visit(slot: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if waiting:
            answer = waiting.pop()
            stop = partial(checksums.add, answer.exchange.given) if checksums else lambda _: None
            try:
                return _answered(call, answer, slot, args, kwargs, stop)
            except CaptureError:  # the model has changed since it answered
                waiting.clear()
                warn_once(f"{origin(call.guests.patches[answer.slot])} was called twice for one step.")
        inner = call.side([], detoured=True)
        return inner.apply(*call.ask(slot, inner.read((args, kwargs)), inner.tensors)[:2])

    return call.run(call.tensors, visit)[:2]


class Buffers:
    """One program runs at a time, and nothing in its buffers outlasts the call, so programs share them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_size: defaultdict[int, list[Tensor]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in self._by_size.items())

    def missing_bytes(self, sizes: list[int]) -> int:
        return sum(size * max(count - len(self._by_size[size]), 0) for size, count in Counter(sizes).items())

    def take(self, sizes: list[int]) -> Iterator[Tensor]:
        taken: Counter[int] = Counter()
        for size in sizes:
            if taken[size] == len(self._by_size[size]):
                self._by_size[size] += empty([size], self._device)
            yield self._by_size[size][taken[size]]
            taken[size] += 1


class Program:
    """Raises `CaptureError`, or whatever else the capture has raised."""

    def __init__(self, call: ModuleCall, outline: Outline, state: State, graphs: Graphs, buffers: Buffers) -> None:
        self.state = state
        taken = buffers.take(outline.buffer_sizes)

        def buffered(slot: int, exchange: Exchange) -> Answer:
            return Answer(slot, exchange, *([next(taken) for _ in side.sizes] for side in exchange[1::2]))

        self.whole = buffered(-1, outline.whole)
        self.stops = [buffered(*stop) for stop in outline.stops]
        self._launches = graphs.capture(lambda cut: self._capture(call, cut))
        self._unlaunched: list[Callable[[], None]] = []  # of the call that is under way

    def _capture(self, call: ModuleCall, cut: Callable[[], None]) -> None:
        waiting = iter(self.stops)

        def visit(slot: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if (answer := next(waiting, None)) is None:
                raise CaptureError(NOT_WARM)

            def stop(spans: list[Tensor]) -> None:
                copy(answer.given, spans)
                cut()

            return _answered(call, answer, slot, args, kwargs, stop)

        whole = self.whole
        try:
            with compat.noting_transfers(is_capturing):  # which gives the capture up
                effect, made, _ = call.run(call.layout.tensors(whole.given), visit)
        finally:
            if not (kept_nothing := self.state.holds()):
                self.state.restore()
        layout, spans = spans_of(made, whole.given)
        if not kept_nothing or next(waiting, None) or (effect, layout) != whole.exchange[2:]:
            raise CaptureError(NOT_WARM)
        copy(whole.made, spans)

    def launch_all(self) -> None:
        """With the last answers of the patches."""
        for launch in self._launches:
            launch()

    def compute(self, call: ModuleCall, checksums: Checksums | None) -> None:
        """Leaves the result in the buffers, and the caller's values as they were."""
        copy(self.whole.given, call.spans)
        answers: list[Answer] = []
        self._unlaunched = self._launches.copy()
        try:
            for stop in self.stops:
                self._launch_next(answers)
                if checksums:
                    checksums.add(stop.exchange.given, stop.given)
                answers.append(self._ask(call, stop))
                if answers[-1] is not stop:
                    name = origin(call.guests.patches[stop.slot])
                    raise MustRestart(f"the answers of {name} keep changing in form", answers)
                if not (self._unlaunched and self.state.is_current):
                    raise MustRestart("its weights keep moving", answers)
            self._launch_next(answers)
        finally:
            self.abandon()

    def _launch_next(self, answers: list[Answer]) -> None:
        try:
            self._unlaunched.pop(0)()
        except RuntimeError as error:
            self._unlaunched.clear()
            if not is_out_of_memory(error):
                raise
            raise MustRestart("there is too little free memory", answers) from None

    def abandon(self) -> None:
        """End the call that is under way. Its other graphs free what the first ones have allocated.

        They cannot run once a weight has moved, since its old address may be mapped no more.
        """
        launches, self._unlaunched = self._unlaunched, []
        with suppress(RuntimeError):
            for launch in launches if self.state.is_current else ():
                launch()

    @staticmethod
    def _ask(call: ModuleCall, stop: Answer) -> Answer:
        given = clones(stop.given)  # the patch may keep them
        effect, tensors, _ = call.ask(stop.slot, stop.exchange.asked, stop.exchange.given.tensors(given))
        layout, made = spans_of(tensors, given)
        if (effect, layout) != stop.exchange[2:]:
            return Answer(stop.slot, stop.exchange._replace(effect=effect, made=layout), given, made)
        copy(stop.given + stop.made, given + made)
        return stop

    def deliver(self, call: ModuleCall) -> Any:
        """The result that `compute` has left."""
        whole = self.whole
        copy(call.spans, whole.given)
        return call.values.apply(whole.exchange.effect, whole.exchange.made.tensors(call.spans + clones(whole.made)))

    def agrees(self, call: ModuleCall, effect: Form, made: list[Tensor]) -> bool:
        """Whether `compute` has left the same bits as an ordinary call gave."""
        whole = self.whole
        ours = call.layout.tensors(whole.given) + whole.exchange.made.tensors(whole.given + whole.made)
        return effect == whole.exchange.effect and all(
            map(torch.equal, map(bits, ours), map(bits, call.tensors + made))
        )
