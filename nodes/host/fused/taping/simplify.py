"""Takes out of a tape what costs the host time and launches nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .....ops.feed import Feed
from ...layer import QLinear
from .folding import with_folds
from .heads import fill, new_heads
from .recorder import Recorder
from .tape import Form, Step, needed
from .terms import halves_joined


class _Origin(NamedTuple):
    """Of a tensor that is the same view of `root` at every call."""

    root: str
    form: Form  # the root's
    offset: int  # from the root's start


def _with_direct_views(steps: Sequence[Step], recorder: Recorder) -> list[Step]:
    """A chain of views becomes one, or none, if it starts from a tensor whose strides are the same at every call.

    Those are the block's arguments, and what our kernels make. The strides of attention's result may change.
    """
    constants, origins, simpler = recorder.constants, dict[str, _Origin](), []
    for step in steps:
        function, origin = constants.get(step.function), None
        if step.base is not None:
            source = step.arguments[0]
            origin = _Origin(source, step.base, 0) if source.startswith("objects[") else origins.get(source)
            if function is halves_joined and (origin and origin.root) != origins.get(step.arguments[1], (None,))[0]:
                origin = None
        if origin is None or step.base is None:
            simpler.append(step)
            is_new = function in (QLinear.run, Feed.dense) and step.removable
            if is_new or getattr(function, "func", None) in (new_heads, fill):
                pairs = zip(step.makes, step.forms, strict=True)
                origins.update({name: _Origin(name, form, 0) for name, form in pairs if form})
            continue
        root, uses = origin.root, frozenset({origin.root} & origins.keys())
        for name, form in zip(step.makes, step.forms, strict=True):
            assert form is not None
            offset = origin.offset + form.offset - step.base.offset
            origins[name] = origin._replace(offset=offset)
            if not offset and form[:2] == origin.form[:2]:
                simpler.append(Step("", (root,), uses, name, (name,), True))
                continue
            arguments = (root, recorder.constant(form.shape), recorder.constant(form.strides))
            start = (f"{root}.storage_offset() + {recorder.constant(offset)}",) if offset else ()
            simpler.append(Step(recorder.constant(Tensor.as_strided), arguments + start, uses, name, (name,), True))
    return simpler


def _with_plain_calls(steps: Sequence[Step], recorder: Recorder) -> list[Step]:
    """A layer with nothing fused and an input of its own has a shorter way to its kernels."""
    constants, users = recorder.constants, Counter(name for step in steps for name in step.uses)
    feeds = {step.target: step for step in steps if constants.get(step.function) is Feed and len(step.arguments) == 1}
    simpler = []
    for step in steps:
        if constants.get(step.function) is QLinear.run and len(step.arguments) == 2:
            layer, name = step.arguments
            if name in feeds and users[name] == 1:
                arguments = (layer, *feeds[name].arguments)
                step = step._replace(
                    function=recorder.constant(QLinear.forward), arguments=arguments, uses=feeds[name].uses
                )
        simpler.append(step)
    return simpler


def simplified(recorder: Recorder, returned: set[str]) -> list[Step]:
    steps = with_folds([step for step, _ in needed(recorder.steps, returned)], recorder, returned)
    return _with_plain_calls(_with_direct_views(steps, recorder), recorder)
