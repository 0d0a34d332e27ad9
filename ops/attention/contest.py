"""Timing attention kernels against each other. Calls of about one size share the result, which is kept on disk."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels.attention.table import ATTENTION, Attention
from ...kernels.runtime.device import is_capturing, is_nearly_full, is_out_of_memory
from ...kernels.runtime.log import log, warn_once
from ...kernels.runtime.memory import unrecorded
from .. import search
from .call import Operands, Rival

_SHORTEST = 512
_MOST_TOKENS, _MOST_ROWS = 1 << 15, 1 << 18  # of what is timed: a side of the scores, and heads times tokens
CALLS_A_LENGTH = 400  # the calls that share the cost of a new length, as 20 blocks do in 20 steps
_AGREEMENT = 0.05
_MOST_CHOICES = 8192
_trims = cycle(range(7, 256, 2))  # each plan is timed at a length of its own, which has none yet
_Choice = TypeVar("_Choice")


def chosen_once(
    choices: dict[tuple[Any, ...], _Choice],
    choose: Callable[[Attention, torch.device, Rival], _Choice],
    problem: Attention,
    device: torch.device,
    default: Rival,
) -> _Choice:
    """What `choose` gives, kept in `choices`. A choice made during graph capture was not timed, so it is not kept."""
    key = problem, device, default.name
    if key in choices:
        return choices[key]
    choice = choose(problem, device, default)
    if len(choices) >= _MOST_CHOICES:
        choices.clear()
    if not is_capturing(device):
        choices[key] = choice
    return choice


def is_short(problem: Attention) -> bool:
    """Launches and the pre-pass are then most of a call, so no other kernel is worth a timing."""
    return min(problem.queries, problem.keys) < _SHORTEST


def winner(rivals: Sequence[Rival], problem: Attention, device: torch.device, planning: bool = False) -> str | None:
    """The name of the fastest, or None where nothing may be timed. The others must agree with the first and beat it.

    With `planning`, one that builds a plan for each new sequence length, as cuDNN does, pays for that.
    """
    if not search.may_time():
        return None
    sizes = [size.bit_length() for size in (problem.batch * problem.heads, problem.queries, problem.keys)]
    sizes.append(_work(problem).bit_length())  # against which a plan's cost is weighed
    facts = "attention", sizes, problem.heads > problem.kv_heads, problem[5:], [rival.name for rival in rivals]
    return next(iter(search.remembered(facts, device, partial(_search, rivals, problem, device, planning))), None)


def _smaller(problem: Attention) -> Attention:
    queries, keys = min(problem.queries, _MOST_TOKENS), min(problem.keys, _MOST_TOKENS)
    group = problem.heads // problem.kv_heads
    kv_heads = min(problem.batch * problem.kv_heads, max(_MOST_ROWS // (group * max(queries, keys)), 1))
    return problem._replace(batch=1, heads=kv_heads * group, kv_heads=kv_heads, queries=queries, keys=keys)


def _work(problem: Attention) -> int:
    return problem.batch * problem.heads * problem.queries * problem.keys


def _search(rivals: Sequence[Rival], problem: Attention, device: torch.device, planning: bool) -> search.Found:
    timed = _smaller(problem)
    try:
        with unrecorded(), torch.no_grad():
            q, k, v, kept, _ = ATTENTION.example(timed, device)
            if is_nearly_full(device):
                return _untimed()
            call = Operands(q, k, v, None if kept is None else kept[:, None, None].to(q.dtype).log())
            expected = rivals[0].attend(call)
            able = [rivals[0], *(rival for rival in rivals[1:] if _agrees(rival, call, expected))]
            times = search.call_times([partial(rival.attend, call) for rival in able], device)
            costs = {
                rival.name: taken * _work(problem) / _work(timed)
                + (planning_ms(rival.attend, call, taken) / CALLS_A_LENGTH if planning else 0)
                for rival, taken in zip(able, times, strict=True)
            }
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return _untimed()
    log.debug("W8A8: milliseconds for %s: %s", problem, costs)
    return search.by_time(costs), True


def _untimed() -> search.Found:
    warn_once("the card is too full to time attention kernels, so the usual ones run until the next start.")
    return [], False


def _agrees(rival: Rival, call: Operands, expected: Tensor) -> bool:
    try:
        off = (rival.attend(call) - expected).norm(dtype=torch.float32) / expected.norm(dtype=torch.float32)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        log.debug("W8A8: %s is left out of a search: %s", rival.name, error)
        return False
    return bool(off <= _AGREEMENT)


def planning_ms(attend: Callable[[Operands], Tensor], call: Operands, usual_ms: float) -> float:
    """What the first call at a length takes beyond the usual time."""
    device, start = call.q.device, time.perf_counter()
    attend(Operands(call.q[:, :, : max(call.q.shape[2] - next(_trims), 1)], call.k, call.v, call.mask))
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
    return max((time.perf_counter() - start) * 1e3 - usual_ms, 0)
