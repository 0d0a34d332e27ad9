"""Takes out of a tape what costs the host time and launches nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from .....ops.feed import Feed
from ...layer import QLinear
from .recorder import Recorder
from .tape import Step, needed


def _same(x: Tensor) -> Tensor:
    return x


def _without_round_trips(steps: Sequence[Step], recorder: Recorder) -> list[Step]:
    """Layers give rows and take rows, so a view of them as [batch, tokens, width] is often undone at once."""
    made = {step.target: step for step in steps}
    simpler = []
    for step in steps:
        reshapes = recorder.constants.get(step.function) in (Tensor.view, Tensor.reshape)
        view = made.get(step.arguments[0]) if reshapes else None
        if view is not None and recorder.constants.get(view.function) is Tensor.view and view.shape:
            rows = made.get(view.arguments[0])
            if rows is not None and rows.shape is not None and rows.shape == step.shape:
                uses = frozenset({rows.target})
                step = step._replace(function=recorder.constant(_same), arguments=(rows.target,), uses=uses)
        simpler.append(step)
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
    steps = [step for step, _ in needed(recorder.steps, returned)]
    return _with_plain_calls(_without_round_trips(steps, recorder), recorder)
