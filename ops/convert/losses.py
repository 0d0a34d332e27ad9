"""What pruning or calibration did to each layer, and the report's lines about it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple

Method = Literal["magnitude", "kept", "second order", "compensated", "unreached"]


class Loss(NamedTuple):
    name: str
    method: Method
    # Relative: of the weight for "magnitude", of the output on held-out inputs for "second order". Else not measured.
    error: float | None = None


def decibels(relative_error: float) -> float:
    """Signal over noise, for a ratio of amplitudes."""
    return -20 * math.log10(relative_error) if relative_error else math.inf


def _layers(losses: Sequence[Loss]) -> str:
    return f"{len(losses)} layer" + "s" * (len(losses) != 1)


def _errors(what: str, losses: Sequence[Loss]) -> str:
    errors = {loss.name: loss.error for loss in losses if loss.error is not None}
    if not errors:
        return ""
    worst = max(errors, key=errors.__getitem__)
    tail = f", worst {errors[worst]:.0%} in {worst}" if len(errors) > 1 else ""
    return f" Measured {what}: {median(errors.values()):.0%}{tail}. Dense INT8 is near 1%."


def describe(losses: Sequence[Loss]) -> tuple[list[str], list[str]]:
    """The warnings and the notes that sum up `losses`."""

    def by(method: Method) -> list[Loss]:
        return [loss for loss in losses if loss.method == method]

    warnings, notes = [], []
    if some := by("magnitude"):
        warnings.append(
            f"Pruned {_layers(some)} by magnitude, with no calibration. The picture will suffer."
            f"{_errors('weight error', some)} Connect W8A8 Calibrate, lower sparse_fraction, or use backend auto."
        )
    if some := by("second order"):
        warnings.append(
            f"Pruned {_layers(some)} with the calibration. The picture will change: check it with W8A8 Compare."
            + _errors("output error a layer", some)
        )
    if some := by("unreached"):
        warnings.append(f"The calibration never reached {_layers(some)}, such as {some[0].name}: rounded to nearest.")
    if some := by("kept"):
        notes.append(f"Already 2:4, so nothing was pruned: {_layers(some)}.")
    if some := by("compensated"):
        notes.append(f"Rounded with error compensation: {_layers(some)}.")
    return warnings, notes
