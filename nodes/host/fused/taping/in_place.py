"""Lets a layer's sum take the place of its residual. The model makes a new tensor, which can be its block's peak."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .....ops.feed import Sink
from ...layer import QLinear
from .recorder import Recorder
from .tape import Form, Step


def _is_dense(form: Form) -> bool:
    sizes = form.shape
    return all(size == 1 or form.strides[axis] == math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes))


class _Tape:
    def __init__(self, steps: Sequence[Step], recorder: Recorder, returned: set[str]) -> None:
        self.steps, self.constants, self.returned = list(steps), recorder.constants, returned
        self.makers = {name: index for index, step in enumerate(steps) for name in step.makes}
        self.forms = {
            name: form
            for step in recorder.steps
            if step.forms
            for name, form in zip(step.makes, step.forms, strict=True)
        }
        self.bases = {step.makes[0]: step.arguments[0] for step in recorder.steps if step.base and len(step.makes) == 1}

    def is_layer(self, step: Step) -> bool:
        """One whose result shares no memory with anything that is still to be read."""
        return self.constants.get(step.function) in (QLinear.run, QLinear.forward) and step.removable

    def whole(self, name: str) -> str | None:
        """The layer's result of which `name` is a view with all its values in their order."""
        root = name
        while root in self.bases:
            root = self.bases[root]
        view, form = self.forms.get(name), self.forms.get(root)
        if view is None or form is None or root not in self.makers or not self.is_layer(self.steps[self.makers[root]]):
            return None
        same = (view.offset, math.prod(view.shape)) == (form.offset, math.prod(form.shape))
        return root if same and _is_dense(view) and _is_dense(form) else None

    def is_last_use(self, root: str, at: int) -> bool:
        """Whether only the residual of the layer `at` still needs that memory. Any step but a layer may keep a view."""
        holders = {root}
        for step in self.steps[self.makers[root] + 1 : at]:
            if not holders.isdisjoint(step.uses):
                if step.outside is not None:
                    return False
                if not self.is_layer(step):
                    holders.update(step.makes)
        _, feed, sink = self.steps[at].arguments
        gate = self.steps[self.makers[sink]].arguments[0]
        return holders.isdisjoint(self.returned.union((feed, gate), *(step.uses for step in self.steps[at + 1 :])))

    def reuse(self, at: int) -> None:
        layer = self.steps[at]
        if self.constants.get(layer.function) is not QLinear.run or not layer.removable or len(layer.arguments) != 3:
            return
        index = self.makers[layer.arguments[2]]
        sink = self.steps[index]
        assert self.constants[sink.function] is Sink
        gate, residual, _ = sink.arguments
        root, result = self.whole(residual), self.forms[layer.makes[0]]
        if root is not None and self.forms[root] == result and self.is_last_use(root, at):
            self.steps[index] = sink._replace(arguments=(gate, root, root), uses=sink.uses - {residual} | {root})


def with_sums_in_place(steps: Sequence[Step], recorder: Recorder, returned: set[str]) -> list[Step]:
    """Only where an earlier layer of the block made the residual, and no other code has seen it or will."""
    tape = _Tape(steps, recorder, returned)
    for index in range(len(steps)):
        tape.reuse(index)
    return tape.steps
