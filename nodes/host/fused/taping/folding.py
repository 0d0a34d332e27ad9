"""Lets W8A8 Attention do the norm and RoPE of q and k, where a tape gives them to nothing but attention.

The tape still allocates q and k. If the call is sure to reach that node's override and no other code, their launches
go along with it, and the override makes them unless its pre-pass can stand in.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import comfy.ldm.modules.attention as host

from .....ops.attention.unwritten import Unwritten
from ...attention_state import SLOT, UNWRITTEN
from .heads import fill
from .recorder import Recorder
from .signature import CONTAINER
from .tape import Step


def _begin(options: dict[Any, Any]) -> Unwritten | None:
    """The class is asked, since another pack's wrapper may copy or forward the attributes of what it wraps."""
    return Unwritten() if getattr(type(options.get(SLOT)), "w8a8_folds", False) else None


def _attend(later: Unwritten | None, function: Any, *args: Any, **kwargs: Any) -> Any:
    if later is None:
        return function(*args, **kwargs)
    result = function(*args, **kwargs, **{UNWRITTEN: later})
    if later.streams:
        raise RuntimeError("W8A8: this ComfyUI went around W8A8 Attention. Remove that node, or turn fuse_blocks off.")
    return result


def _asks_override(function: Any) -> bool:
    """Whether it is ComfyUI's wrapper, which hands the call to an override before anything reads q or k."""
    return getattr(function, "__globals__", None) is vars(host) and function.__code__.co_name == "wrapper"


def _fills_for(steps: Sequence[Step], end: int, constants: dict[str, Any], returned: set[str]) -> list[int]:
    """The launches that can wait for the call at `end`: nothing between writes, and only its q and k read them."""

    def is_container(step: Step) -> bool:
        return getattr(constants.get(step.function), "__name__", "") == CONTAINER

    call, start = steps[end], end
    while start and ((step := steps[start - 1]).removable or step.base is not None or is_container(step)):
        start -= 1
    fills, names = [], set[str]()
    for index, step in enumerate(steps[start:], start):
        function = constants.get(step.function)
        if index < end and isinstance(function, partial) and function.func is fill and function.keywords["folds"]:
            fills.append(index)
        elif index == end or names.isdisjoint(step.uses):
            continue
        elif step.base is None and not (index < end and is_container(step)):
            return []
        names.update(step.makes)
    others = {*returned, *re.findall(r"\w+", " ".join(call.arguments[2:]))}
    return fills if names.issuperset(call.arguments[:2]) and names.isdisjoint(others) else []


def with_folds(steps: Sequence[Step], recorder: Recorder, returned: set[str]) -> list[Step]:
    changed, before = list(steps), dict[int, Step]()
    for end, call in enumerate(steps):
        if not (call.outside and call.outside.options and _asks_override(recorder.constants.get(call.function))):
            continue
        if fills := _fills_for(steps, end, recorder.constants, returned):
            name = f"later{end}"
            before[fills[0]] = Step(recorder.constant(_begin), (call.outside.options,), frozenset(), name, (name,))
            for index in fills:
                step = steps[index]
                changed[index] = step._replace(arguments=(*step.arguments, f"later={name}"), uses=step.uses | {name})
            arguments = (name, call.function, *call.arguments)
            changed[end] = call._replace(
                function=recorder.constant(_attend), arguments=arguments, uses=call.uses | {name}
            )
    return [step for index, own in enumerate(changed) for step in (before.get(index), own) if step is not None]
