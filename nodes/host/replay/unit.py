"""When a module's call is observed, captured, tested and replayed, and when it is left alone."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_management
import comfy.ops
import torch
from torch import nn

from ....kernels.runtime.graphs import NOT_WARM, CaptureError
from ....kernels.runtime.log import warn_once
from .. import compat
from ..attention_state import Pass, Rehearsal, current_pass
from ..fused.origin import origin
from .means import Means
from .program import Checksums, ModuleCall, MustRestart, Outline, Program, observe, restart
from .spans import clones, copy
from .state import OFFLOADED, State

GPU_BOUND = "the GPU is the limit, not Python"
NO_ROOM = "there is too little free memory"
TOO_SHORT = "the run is too short to gain by it"
FINAL = frozenset((GPU_BOUND, NO_ROOM, TOO_SHORT))
"""If one of these holds for a network, it holds for its blocks."""
_CHANGING = "its weights or its settings keep changing"
_KEEPS = "it keeps something between calls"
_MOST_CASES, _MOST_KINDS = 12, 64  # in a run, and ever
_MOST_LAG = 0.02  # seconds. A GPU that is further behind at the end of a call has not been waiting for Python.
_LEAST_GAIN = 0.05
_CAPTURE_CALLS = 2


@dataclass
class Experience:
    """Of one kind of call, from one run to the next."""

    fault: str | None = None
    cost: float = math.inf  # the fewest seconds that a capture has taken
    gain: float | None = None  # seconds that a replay saves. None until one has given the bits of an ordinary call.
    outline: Outline | None = None  # of the last call that was captured
    residency: Any = None  # where the weights were then


@dataclass
class _Known:
    """Of a module."""

    keys: set[str]  # all that its code may look up in `transformer_options`
    kinds: dict[int, Experience] = field(default_factory=dict)


@dataclass
class _Case:
    """One kind of call in this run."""

    experience: Experience
    refusal: str | None = None
    strikes: Counter[str] = field(default_factory=Counter)
    program: Program | None = None
    ranges: list[Any] = field(default_factory=list)
    pages: list[bytes] | None = None
    rehearsal: Rehearsal | None = None
    captures: int = 0
    uses: int = 0  # of the present program

    def strike(self, reason: str) -> None:
        """A first call loads weights and plans kernels, so a reason counts only when it comes up again."""
        self.strikes[reason] += 1
        if self.strikes[reason] > 1 + (reason == NOT_WARM):
            self.refusal = reason
            self.experience.fault = reason if reason == _KEEPS else None


_known: WeakKeyDictionary[nn.Module, _Known] = WeakKeyDictionary()


def _settings() -> Hashable:
    """Those of torch that a node may switch between steps, and that choose kernels."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    # The older way to ask raises an error once any node has used the newer way to set it.
    precision = getattr(cuda.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    return precision, getattr(cuda.matmul, "allow_fp16_accumulation", None), attention, cudnn.enabled, cudnn.benchmark


class Unit:
    """A network or a block, for one run."""

    def __init__(self, module: nn.Module, means: Means) -> None:
        self.module, self.means = module, means
        self.replays = 0
        self.reason: str | None = None  # why the last call that could not be replayed was not
        self.visitors: set[str] = set()
        self._state: State | None = None
        self._cases: dict[Hashable, _Case] = {}
        self._known = _known.get(module) or _known.setdefault(module, _Known(self._present_state().reach.keys))

    def _present_state(self) -> State:
        if self._state is None or not self._state.holds():
            self._state = State(self.module, self.means.device, self.means.revision)
        return self._state

    def release(self) -> None:
        for case in self._cases.values():
            if case.program is not None:
                case.program.abandon()  # a patch may be unloading the model
            case.program = None

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any, otherwise: Callable[[str], Any]) -> Any:
        """`otherwise` makes a call that is not going to be replayed, and is told why."""
        call, attention = ModuleCall(function, args, kwargs, self._known.keys, self.means.device), current_pass(None)
        if (thing := call.values.unreadable) is not None:
            name = origin(thing) if callable(thing) else f"a {type(thing).__name__}"
            return self._refuse(f"it is given {name}, which replay cannot follow", otherwise)
        if (case := self._case(call, attention)) is None:
            return self._refuse("its arguments keep changing", otherwise)
        if case.program is not None and (result := self._replay(case, case.program, call)):
            return result[0]
        state = None if case.refusal else self._prepare(case)
        if state is None:
            return self._refuse(case.refusal or _CHANGING, otherwise)
        # The last run has shown what the call does, so this one need not be observed. Attention's guard must see it.
        experience = case.experience
        known = experience.gain is not None and experience.residency == (case.ranges, case.pages)
        if known and experience.outline and attention is None and not case.captures:
            self._capture(case, call, experience.outline, state)
            if case.program is None:  # it may have met work for a first call, which says nothing of the later ones
                case.refusal = experience.fault = None
                case.strikes.clear()
            elif result := self._replay(case, case.program, call):
                return result[0]
        if not self._pays(experience, self.means.steps_left):
            case.refusal = TOO_SHORT
            return self._refuse(case.refusal, otherwise)
        return self._observe(case, call, state, attention)

    def _case(self, call: ModuleCall, attention: Pass | None) -> _Case | None:
        kind, kinds = (call.form, call.layout, _settings()), self._known.kinds
        key = kind, attention and attention.position
        if (case := self._cases.get(key)) is None and len(self._cases) < _MOST_CASES:
            if len(kinds) >= _MOST_KINDS:
                kinds.clear()
            experience = kinds.setdefault(hash(kind), Experience())
            case = self._cases[key] = _Case(experience, experience.fault)
        return case

    def _refuse(self, reason: str, otherwise: Callable[[str], Any]) -> Any:
        self.reason = reason
        return otherwise(reason)

    def _pays(self, experience: Experience, calls: int) -> bool:
        """The first run of a kind is the one that finds out."""
        return calls >= 2 if experience.gain is None else calls * experience.gain > experience.cost

    def _prepare(self, case: _Case) -> State | None:
        """The module's state, unless it rules a capture out."""
        if not self._pays(case.experience, self.means.steps_left + (case.experience.gain is not None)):
            case.refusal = TOO_SHORT
        elif not self.means.has_room([]):
            case.refusal = NO_ROOM
        elif (state := self._present_state()).fault:
            case.refusal = state.fault
        elif not state.reach.keys <= self._known.keys:  # the call was read with too few of them
            self._known.keys = self._known.keys | state.reach.keys
        else:
            case.ranges = compat.filled_ranges(state.modules)
            with compat.holding_ranges(case.ranges) as case.pages:
                return state
        return None

    def _observe(self, case: _Case, call: ModuleCall, state: State, attention: Pass | None) -> Any:
        graphs, position, start = self.means.graphs, len(attention.blocks) if attention else 0, time.perf_counter()
        transfers: list[Any] = []
        with compat.noting_transfers(transfers.append):
            result, outline, fault = observe(call, graphs.random_state)
        keeps_up = graphs.catches_up(min((time.perf_counter() - start) / 4, _MOST_LAG))
        if transfers or case.pages is None:
            case.strike(OFFLOADED)
        elif not keeps_up:
            case.refusal = GPU_BOUND
        elif fault or not state.holds():
            case.strike(fault or (_KEEPS if state.is_current else _CHANGING))
        elif outline.stops and attention is not None:  # which tells its callers apart by the Python stack
            case.refusal = f"{origin(call.guests.patches[outline.stops[0][0]])} and W8A8 Attention both work inside it"
        else:
            case.rehearsal = None if attention is None else Rehearsal(attention, position)
            self._capture(case, call, outline, state)
        self.reason = case.refusal or self.reason
        return result

    def _capture(self, case: _Case, call: ModuleCall, outline: Outline, state: State) -> None:
        start, experience = time.perf_counter(), case.experience
        case.captures, case.uses = case.captures + 1, 0
        if not self.means.has_room(outline.buffer_sizes):
            case.refusal = f"{NO_ROOM} for what its patches get" if outline.stops else NO_ROOM
            return
        with compat.holding_ranges(case.ranges) as pages:
            if pages != case.pages:
                return case.strike(OFFLOADED)
            try:
                with case.rehearsal or nullcontext():
                    case.program = Program(call, outline, state, self.means.graphs, self.means.buffers)
            except CaptureError as error:
                if str(error) == NOT_WARM:
                    return case.strike(NOT_WARM)
                case.refusal = experience.fault = str(error)
                return
            except comfy.model_management.InterruptProcessingException:
                raise
            except Exception as error:  # an ordinary call will raise it too, if it is the model's
                case.refusal = f"capturing it raised {type(error).__name__}: {error}".splitlines()[0]
                return
        experience.cost = min(experience.cost, time.perf_counter() - start)
        experience.outline, experience.residency = outline, (case.ranges, case.pages)
        self.visitors.update(origin(call.guests.patches[slot]) for slot, _ in outline.stops)

    def _replay(self, case: _Case, program: Program, call: ModuleCall) -> tuple[Any] | None:
        """The result, or None if the program is out of date and has been dropped."""
        start = time.perf_counter()
        comfy.ops.run_every_op()
        if not program.state.holds() or (case.rehearsal and not case.rehearsal.holds()):
            self._drop(case, _CHANGING)
            return None
        if case.rehearsal and case.rehearsal.is_due():
            return (call.function(*call.args, **call.kwargs),)
        with compat.holding_ranges(case.ranges) as pages:
            if pages != case.pages:
                self._drop(case, _CHANGING)
                return None
            checking = time.perf_counter() - start
            checksums = Checksums() if case.experience.gain is None else None
            try:
                program.compute(call, checksums)
            except MustRestart as diverged:
                self._drop(case, str(diverged))
                return (call.values.apply(*restart(call, diverged.answers)),)
            if checksums:
                return (self._test(case, program, call, checksums, checking),)
        case.uses, self.replays = case.uses + 1, self.replays + 1
        if case.rehearsal:
            case.rehearsal.count()
        return (program.deliver(call),)

    def _drop(self, case: _Case, reason: str) -> None:
        case.program = None
        if case.uses < 2:
            case.strike(reason)
        self.reason = case.refusal or self.reason

    def _test(self, case: _Case, program: Program, call: ModuleCall, replayed: Checksums, checking: float) -> Any:
        """The first replay of its kind is made again in the ordinary way, to compare their bits and their times."""
        graphs = self.means.graphs
        untouched, expected = clones(call.spans), Checksums()
        graphs.wait()
        start = time.perf_counter()
        effect, made = restart(call, program.stops, expected)
        graphs.wait()
        ordinary = time.perf_counter() - start - expected.seconds
        if not (program.agrees(call, effect, made) and replayed.equal(expected)):
            case.program, case.refusal = None, "its replay gave other bits than an ordinary call"
            case.experience.fault = self.reason = case.refusal
            warn_once(f"{type(self.module).__name__} is not replayed: {case.refusal}.")
            if program.stops:  # the patches were given what the graphs had computed
                copy(call.spans, untouched)
                effect, made = restart(call, [])
            return call.values.apply(effect, made)
        start = time.perf_counter()
        program.launch_all()
        graphs.wait()
        case.experience.gain = ordinary - (time.perf_counter() - start) - checking
        case.experience.cost = min(case.experience.cost, _CAPTURE_CALLS * ordinary)  # a first one sets much up
        if case.experience.gain < _LEAST_GAIN * ordinary:
            case.program = None
            case.refusal = case.experience.fault = self.reason = GPU_BOUND
        return call.values.apply(effect, made)
