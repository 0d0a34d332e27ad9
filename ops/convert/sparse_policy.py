"""Which layers `backend = sparse` prunes."""

from __future__ import annotations

import re
from dataclasses import replace

from ..calibration.estimates import pruning_noise, sensitivities, work
from ..schemes.int8 import W8A8_SCHEMES
from ..sparsity import shape_obstacle
from .layers import LayerPlan
from .options import Options

# These see one token a picture: pruning them saves no arithmetic, and their error reaches every token.
_MODULATION = re.compile(r"(^|[._])(mod|modulation|adaln)([._]|$)|norm\w*\.linear$", re.IGNORECASE)


def _obstacle(plan: LayerPlan, options: Options) -> str | None:
    assert plan.format is not None
    if plan.in_features < options.sparse_min_k:
        return f"fewer input features than sparse_min_k ({options.sparse_min_k})"
    if plan.format.scheme in W8A8_SCHEMES and _MODULATION.search(plan.name):
        return "a modulation layer"
    if options.calibration and not options.calibration.layer(plan.name, plan.out_features, plan.in_features).rows:
        return "the calibration never reached it"
    return shape_obstacle(plan.out_features, plan.in_features)


def _pruned(plan: LayerPlan) -> LayerPlan:
    assert plan.format is not None
    # Rotation evens out the magnitudes that pruning lives on.
    scheme = "int8_row" if plan.format.scheme == "int8_convrot" else plan.format.scheme
    return replace(plan, format=replace(plan.format, scheme=scheme, rotation=0, sparse=True))


def _least_sensitive(eligible: list[LayerPlan], options: Options) -> set[str]:
    """The names of the layers to prune: `sparse_fraction` of the work, as nearly as whole layers allow."""
    calibration = options.calibration
    if calibration is None:
        # Nothing is known, not even the token counts. A model's first and last blocks are usually the touchiest.
        cost = {plan.name: float(plan.out_features * plan.in_features) for plan in eligible}
        harm = {plan.name: abs(index - (len(eligible) - 1) / 2) for index, plan in enumerate(eligible)}
    else:
        stats = {plan.name: calibration.layer(plan.name, plan.out_features, plan.in_features) for plan in eligible}
        cost = {name: work(layer) for name, layer in stats.items()}
        harm = {name: value * pruning_noise(stats[name]) / cost[name] for name, value in sensitivities(stats).items()}
    left = options.sparse_fraction * sum(cost.values())
    chosen = set()
    for name in sorted(harm, key=harm.__getitem__):
        if left < cost[name] / 2:
            break
        chosen.add(name)
        left -= cost[name]
    return chosen


def choose_pruned(plans: list[LayerPlan], options: Options, warnings: list[str]) -> list[LayerPlan]:
    """Give the layers that are planned for `sparse` a 2:4 format, or else `auto` and the reason."""
    wanted = [plan for plan in plans if plan.format is not None and plan.backend == "sparse"]
    obstacles = {plan.name: _obstacle(plan, options) for plan in wanted}
    eligible = [plan for plan in wanted if obstacles[plan.name] is None]
    if wanted and not eligible:
        warnings.append("backend is sparse, but no layer can be pruned. The reasons are listed with the layers.")
    if eligible and options.sparse_fraction < 1:
        chosen = _least_sensitive(eligible, options)
        obstacles |= {plan.name: "beyond sparse_fraction" for plan in eligible if plan.name not in chosen}
        if options.calibration and not options.calibration.has_sensitivity:
            warnings.append("The calibration measured no sensitivity, so layers were ranked by their own error only.")

    def decide(plan: LayerPlan) -> LayerPlan:
        if plan.name not in obstacles:
            return plan
        if obstacles[plan.name] is None:
            return _pruned(plan)
        return plan.because(f"not pruned: {obstacles[plan.name]}", backend="auto")

    return [decide(plan) for plan in plans]
