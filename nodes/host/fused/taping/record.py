"""Running a block's own forward once, and making of that a tape with the conditions under which it holds."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...layer import QLinear
from .. import journal
from ..stock import stock_class
from .fetching import with_weights_kept
from .in_place import with_sums_in_place
from .interception import intercepting
from .premises import Anatomy, Bindings, model_globals, state_of
from .recorder import Recorder, weight_form
from .session import Session
from .signature import (
    EVERY_KEY,
    Reads,
    Unreadable,
    WatchedOptions,
    Watcher,
    describe,
    describe_arguments,
    describe_options,
    is_alias,
)
from .simplify import simplified
from .tape import Log, function_of, source_of


@dataclass(eq=False)
class Recording:
    layout: Anatomy
    bindings: Bindings
    weights: dict[tuple[int, str, str], Any]
    aliases: dict[int, list[bool]]  # for each input that is written to, the tensors that share its memory
    outcome: journal.Outcome
    tape: Callable[[list[Any], list[Any], Log], Any] | None  # None if the block has to run its own forward
    run: int | None  # the only sampling run that it is good for

    def match(self, block: nn.Module, objects: list[Any]) -> list[Any] | None:
        """The block's modules, if this is what its forward would do."""
        modules = self.layout.match(block)
        if modules is None or not self.bindings.hold():
            return None
        for (index, table, name), form in self.weights.items():
            if weight_form(modules[index], table, name) != form:
                return None
        return modules if all(_aliases(objects, index) == same for index, same in self.aliases.items()) else None


def _aliases(objects: list[Any], index: int) -> list[bool]:
    return [is_alias(objects[index], x) for x in objects if isinstance(x, Tensor)]


def _decides(key: Any, block: nn.Module, options: dict[Any, Any], bindings: Bindings) -> bool:
    """Whether an option is more than copied, by a block that loops over all of them."""
    if key in ("block", "block_index") and stock_class(block).__module__ == "comfy.ldm.modules.attention":
        return bool(options.get("patches_replace"))  # or each of SDXL's 70 blocks would need a tape of its own
    return key is EVERY_KEY or key in bindings.texts


class _Contents:
    """What an option holds now, to any depth."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.facts: list[Any] = []
        self.objects: list[Any] = []
        describe(value, self.facts, self.objects)

    def has_changed(self) -> bool:
        now = _Contents(self.value)
        return now.facts != self.facts or [*map(id, now.objects)] != [*map(id, self.objects)]


def record(
    block: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    answers: Log,
    distrusted: dict[Any, str],
    verifying: bool,
) -> tuple[Any, Recording, Reads, tuple[Any, ...]]:
    """The block's result, the recording, the options that it read, and what they held."""
    facts, objects, options = describe_arguments(args, kwargs)
    layout = Anatomy(block)
    modules = layout.modules(block)
    watcher = Watcher(
        lambda *call: session.call_patch(*call),
        lambda reason: recorder.spoil(reason),
        lambda table: recorder.listing(table),
    )
    recorder = Recorder(modules.copy(), watcher, objects, options)
    tensors = [x for x in objects if isinstance(x, Tensor)]
    layers = [module for module in modules if isinstance(module, QLinear)]
    session = Session(recorder, layers, tensors, distrusted, verifying, answers)

    def disguised(value: Any) -> Any:
        if type(value) is not dict:
            return watcher.disguised(value)
        session.options.append(WatchedOptions(value, len(session.options), watcher))
        return session.options[-1]

    with closing(session):
        unreadable, globals_before = layout.unreadable(modules), model_globals()
        state, options_before = state_of(modules), [dict(table) for table in options]
        contents = {(i, key): _Contents(value) for i, table in enumerate(options) for key, value in table.items()}
        given = [disguised(value) for value in args], {key: disguised(value) for key, value in kwargs.items()}
        with intercepting():
            result = session.run(stock_class(block).forward, block, *given)
        watcher.write_back()
        uses: set[str] = set()
        result, bindings = watcher.real(result), Bindings(session.codes, modules, globals_before)
        listed = [i for i, table in enumerate(options) if any(table is other for other, _ in recorder.listed)]
        reads = tuple(
            (i, key) for i, key in watcher.reads if i not in listed or _decides(key, block, options_before[i], bindings)
        )
        returned, read = recorder.source(result, uses), describe_options(options_before, reads, objects)

        facts_after, objects_after, _ = describe_arguments(args, kwargs)
        read_after = describe_options(options, reads, objects_after)
        if (facts_after, read_after, [*map(id, objects_after)]) != (facts, read, [*map(id, objects)]):
            recorder.spoil("they change their arguments")
        places = recorder.places(objects)
        # A block that copies every option looks into none but those that its code names.
        copies_all = any(key is EVERY_KEY for _, key in reads)
        used = [contents[at] for at in reads if at in contents and (not copies_all or at[1] in bindings.texts)]
        if any(option.has_changed() for option in used):
            recorder.spoil("they change transformer_options")
        if Unreadable in facts or any(Unreadable in option.facts for option in used):
            recorder.spoil("they are given an object whose state cannot be followed")
        if state_of(modules) != state or layout.match(block) is None:
            recorder.spoil("they keep something between calls")
        if named := unreadable & bindings.texts:
            recorder.spoil(f"the state of their {min(named)} cannot be followed")

        visitors = tuple(sorted(session.visitors))
        tape, outcome = None, journal.Outcome(visitors=visitors, unfused=bindings.fault or recorder.fault)
        if outcome.unfused is None:
            steps = with_weights_kept(with_sums_in_place(simplified(recorder, uses), recorder, uses), recorder)
            source = source_of(steps, returned, uses, session.last_patch)
            tape = function_of(source, recorder.constants | places)
            outcome = journal.Outcome(tuple(sorted(session.gains.items())), visitors, tuple(distrusted.values()))
        written = [index for index, x in enumerate(objects) if any(x is tensors[i] for i in session.written)]
        aliases = {index: _aliases(objects, index) for index in written}
        # A refusal is made anew in each run, so that each fuses the same calls.
        run = journal.runs.count if tape is None or session.relies_on_visitors else None
        recording = Recording(layout, bindings, recorder.weights, aliases, outcome, tape, run)
        return result, recording, reads, read
