"""When a module's call is observed, captured, tested and replayed, and when it is left alone."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import comfy.ops
import torch
from torch import nn

from ....kernels.runtime.graphs import NOT_WARM, CaptureError
from ....kernels.runtime.log import log, warn_once
from .. import compat
from ..attention_state import Pass, Rehearsal, current_pass
from ..fused.origin import origin
from .means import Means
from .program import Call, Diverged, Observation, Program, buffer_sizes, observe, restart
from .spans import clones, copy
from .state import OFFLOADED, State

GPU_BOUND = "the GPU is the limit, not Python"
NO_ROOM = "there is too little free memory"
TOO_SHORT = "the run is too short to gain by it"
FINAL = frozenset((GPU_BOUND, NO_ROOM, TOO_SHORT))
"""If one of these holds for a network, it holds for its blocks."""
_CHANGING = "its weights or its settings keep changing"
_MOST_CASES = 12
_MOST_LAG = 0.02  # seconds. A GPU that is further behind at the end of a call has not been waiting for Python.
_LEAST_GAIN = 0.05


@dataclass
class Experience:
    """Of one kind of call, from one run to the next."""

    fault: str | None = None
    cost: float = 0.0  # seconds for a capture
    gain: float | None = None  # seconds that a replay saves. None until one has given the bits of an ordinary call.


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
    uses: int = 0

    def strike(self, reason: str) -> None:
        """A first call loads weights and plans kernels, so a reason counts only when it comes up again."""
        self.strikes[reason] += 1
        if self.strikes[reason] > 1 + (reason == NOT_WARM):
            self.refusal = reason


_experience: WeakKeyDictionary[nn.Module, dict[int, Experience]] = WeakKeyDictionary()


def _settings() -> Hashable:
    """Those of torch that a node may switch between steps, and that choose kernels."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    products = getattr(cuda.matmul, "allow_fp16_accumulation", None), torch.get_float32_matmul_precision()
    return *products, cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cudnn.enabled, cudnn.benchmark  # type: ignore[no-untyped-call]


class Unit:
    """A network or a block, for one run."""

    def __init__(self, module: nn.Module, means: Means) -> None:
        self.module, self.means = module, means
        self.calls = self.replays = 0
        self.reason: str | None = None  # why the last call that could not be replayed was not
        self.visitors: set[str] = set()
        self._state = self._new_state()
        self._names, self._fault = self._state.reach.names, self._state.fault
        self._cases: dict[Hashable, _Case] = {}

    def _new_state(self) -> State:
        return State(self.module, self.means.device, self.means.revision)

    def release(self) -> None:
        for case in self._cases.values():
            case.program = None

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any, otherwise: Callable[[str], Any]) -> Any:
        """`otherwise` makes a call that is not going to be replayed, and is told why."""
        self.calls += 1
        if self._fault:
            return self._refuse(self._fault, otherwise)
        call, attention = Call(function, args, kwargs, self._names, self.means.device), current_pass(None)
        if call.values.unreadable is not None:
            return self._refuse(f"it is given a {type(call.values.unreadable).__name__}", otherwise)
        kind = call.form, call.layout, _settings()
        key = kind, attention and attention.position
        case = self._cases.get(key)
        if case is None:
            if len(self._cases) >= _MOST_CASES:
                return self._refuse("its arguments keep changing", otherwise)
            experience = _experience.setdefault(self.module, {}).setdefault(hash(kind), Experience())
            case = self._cases[key] = _Case(experience, experience.fault)
        if case.program is not None and (result := self._replay(case, case.program, call)):
            return result[0]
        if case.refusal is None and not self._pays(case.experience):
            case.refusal = TOO_SHORT
        if case.refusal is not None:
            return self._refuse(case.refusal, otherwise)
        if not self._state.holds():
            self._state = self._new_state()
        if self._state.fault or not self._state.reach.names <= self._names:
            return self._refuse(self._state.fault or _CHANGING, otherwise)
        return self._observe(case, call, attention)

    def _refuse(self, reason: str, otherwise: Callable[[str], Any]) -> Any:
        self.reason = reason
        return otherwise(reason)

    def _pays(self, experience: Experience) -> bool:
        left = self.means.steps_left
        return left >= 2 if experience.gain is None else left * experience.gain > experience.cost

    def _observe(self, case: _Case, call: Call, attention: Pass | None) -> Any:
        graphs, state, position = self.means.graphs, self._state, attention and len(attention.blocks)
        if not self.means.has_room([]):
            case.refusal = self.reason = NO_ROOM
            return call.function(*call.args, **call.kwargs)
        case.ranges = compat.filled_ranges(state.modules)
        with compat.holding_ranges(case.ranges) as pages:
            case.pages = pages
        start = time.perf_counter()
        with compat.noting_transfers() as transfers:
            seen = observe(call, graphs.random_state)
        keeps_up = graphs.catches_up(min((time.perf_counter() - start) / 4, _MOST_LAG))
        if transfers or pages is None:
            case.strike(OFFLOADED)
        elif not keeps_up:
            case.refusal = GPU_BOUND
        elif seen.fault or not state.holds():
            case.strike(seen.fault or "it keeps something between calls")
        elif seen.stops and attention is not None:  # which tells its callers apart by the Python stack
            case.refusal = f"{origin(call.guests.patches[seen.stops[0][0]])} and W8A8 Attention both work inside it"
        elif not self.means.has_room(buffer_sizes(seen)):
            case.refusal = NO_ROOM if not seen.stops else "there is too little free memory for its patches' tensors"
        else:
            case.rehearsal = None if attention is None else Rehearsal(attention, position or 0)
            self._capture(case, call, seen)
        self.reason = case.refusal or self.reason
        return seen.result

    def _capture(self, case: _Case, call: Call, seen: Observation) -> None:
        start = time.perf_counter()
        with compat.holding_ranges(case.ranges) as pages:
            if pages != case.pages:
                return case.strike(OFFLOADED)
            try:
                with case.rehearsal or nullcontext():
                    case.program = Program(call, seen, self._state, self.means.graphs, self.means.buffers)
            except CaptureError as error:
                if str(error) == NOT_WARM:
                    return case.strike(NOT_WARM)
                case.refusal = case.experience.fault = str(error)
            except Exception as error:  # the call has its result already
                log.debug("W8A8: capturing %s failed", type(self.module).__name__, exc_info=True)
                case.refusal = f"capturing it raised {type(error).__name__}: {error}".splitlines()[0]
        case.uses, case.experience.cost = 0, time.perf_counter() - start
        self.visitors.update(origin(call.guests.patches[slot]) for slot, _ in seen.stops)

    def _replay(self, case: _Case, program: Program, call: Call) -> tuple[Any] | None:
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
            try:
                program.compute(call)
            except Diverged as diverged:
                self._drop(case, str(diverged))
                return (call.values.apply(*restart(call, diverged.answers)),)
            if case.experience.gain is None:
                return (self._test(case, program, call, checking),)
        case.uses, self.replays = case.uses + 1, self.replays + 1
        if case.rehearsal:
            case.rehearsal.count()
        return (program.deliver(call),)

    def _drop(self, case: _Case, reason: str) -> None:
        case.program = None
        if case.uses < 2:
            case.strike(reason)
        self.reason = case.refusal or self.reason

    def _test(self, case: _Case, program: Program, call: Call, checking: float) -> Any:
        """The first replay of its kind is made again in the ordinary way, to compare their bits and their times."""
        graphs = self.means.graphs
        untouched = clones(call.spans)
        graphs.wait()
        start = time.perf_counter()
        effect, made = restart(call, program.stops)
        graphs.wait()
        ordinary = time.perf_counter() - start
        if not program.agrees(call, effect, made):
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
        if case.experience.gain < _LEAST_GAIN * ordinary:
            case.program = None
            case.refusal = case.experience.fault = self.reason = GPU_BOUND
        return call.values.apply(effect, made)
