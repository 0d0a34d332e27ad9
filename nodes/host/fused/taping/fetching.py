"""Lets a layer that runs once for each range of tokens fetch an offloaded weight only once."""

from __future__ import annotations

from collections.abc import Sequence

from ...layer import QLinear
from .recorder import Recorder
from .tape import Step
from .terms import run_all


def _may_fetch(step: Step) -> bool:
    """ComfyUI streams the next weight into the buffer that holds the last."""
    return step.outside is not None or any("modules[" in argument for argument in step.arguments)


def with_weights_kept(steps: Sequence[Step], recorder: Recorder) -> list[Step]:
    changed, layer, last = list(steps), "", 0
    for index, step in enumerate(steps):
        if recorder.constants.get(step.function) in (QLinear.run, QLinear.forward, run_all):
            if step.arguments[0] == layer:
                changed[last : index + 1] = (each._replace(keeps=layer) for each in steps[last : index + 1])
            layer, last = step.arguments[0], index
        elif _may_fetch(step):
            layer = ""
    return changed
