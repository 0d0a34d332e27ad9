"""Meeting `quality_target` by moving the most sensitive layers to safer formats."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..calibration.estimates import format_noise, sensitivities, work
from ..schemes import plan_format
from ..weights import WeightFormat
from .layers import LayerPlan
from .losses import decibels
from .options import Options


class _Rung(NamedTuple):
    format: WeightFormat | None
    error: float  # the layer's share of the relative error power at the model's output
    cost: float  # its share of the float model's time, plus its share of the float model's size


def _time_and_size(fmt: WeightFormat | None) -> tuple[float, float]:
    """Rough, beside 16-bit float. They only decide which moves come first."""
    if fmt is None:
        return 1.0, 1.0
    if fmt.scheme.endswith("_weight"):
        return 1.0, 0.5 if fmt.scheme == "int8_weight" and not fmt.sparse else 0.3
    return (0.5, 0.35) if fmt.sparse else (0.6, 0.5)


def _formats(plan: LayerPlan, options: Options) -> list[WeightFormat | None]:
    """What the layer has, then what it may be moved to."""
    assert plan.format is not None
    if plan.overridden:
        return [plan.format]
    shape = plan.out_features, plan.in_features
    unpruned = replace(plan_format(options.scheme, *shape), group=plan.format.group)
    return list(dict.fromkeys((plan.format, unpruned, plan_format("int8_weight", *shape), None)))


def _climb(ladders: dict[str, list[_Rung]], allowed: float) -> dict[str, _Rung]:
    """Make the move that removes most error for its cost, until the sum is `allowed` or no move is left."""
    now = {name: ladder[0] for name, ladder in ladders.items()}
    while sum(rung.error for rung in now.values()) > allowed:
        moves = [
            ((now[name].error - rung.error) / max(rung.cost - now[name].cost, 1e-12), name, rung)
            for name, ladder in ladders.items()
            for rung in ladder
            if rung.error < now[name].error
        ]
        if not moves:
            break
        _, name, now[name] = max(moves, key=lambda move: move[0])
    return now


def meet_target(plans: list[LayerPlan], options: Options, warnings: list[str]) -> list[LayerPlan]:
    """The plans, changed so that the estimated SNR of one call of the model is at least `quality_target` dB."""
    calibration, target = options.calibration, options.quality_target
    if calibration is None:
        return plans
    # Looking every layer up also refuses another model's calibration, before any work is done.
    stats = {p.name: calibration.layer(p.name, p.out_features, p.in_features) for p in plans if p.format is not None}
    stats = {name: layer for name, layer in stats.items() if layer.rows}
    if not target or not stats:
        return plans
    if not calibration.has_sensitivity:
        raise ValueError(
            "quality_target needs each layer's sensitivity, which this calibration lacks. Calibrate with probes above "
            "0, on a model that gives the same output twice for one input (no dropout, no step cache)."
        )
    sensitivity = sensitivities(stats)
    all_work = sum(work(layer) for layer in stats.values())
    all_size = sum(layer.out_features * layer.in_features for layer in stats.values())

    def rung(name: str, fmt: WeightFormat | None) -> _Rung:
        layer, (time, size) = stats[name], _time_and_size(fmt)
        cost = time * work(layer) / all_work + size * layer.out_features * layer.in_features / all_size
        return _Rung(fmt, 0.0 if fmt is None else sensitivity[name] * format_noise(layer, fmt), cost)

    ladders = {p.name: [rung(p.name, fmt) for fmt in _formats(p, options)] for p in plans if p.name in stats}
    chosen = _climb(ladders, 10 ** (-target / 10))
    reached = decibels(sum(rung.error for rung in chosen.values()) ** 0.5)
    if reached < target:
        warnings.append(f"quality_target of {target:g} dB is not met: overrides hold the estimate at {reached:.1f} dB.")

    def moved(plan: LayerPlan) -> LayerPlan:
        if plan.name not in chosen or chosen[plan.name].format == plan.format:
            return plan
        return replace(plan, format=chosen[plan.name].format, backend="auto", reason="moved for quality_target")

    return [moved(plan) for plan in plans]
