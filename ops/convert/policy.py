"""Which layer gets which format, from names and shapes alone, for any architecture."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import combinations

from ..calibration.statistics import short_name
from ..schemes import SCHEMES, plan_format
from ..schemes.base import UnfitShapeError
from ..schemes.weight_only import GROUP_SIZES, GROUPED
from .globs import matches
from .layers import LayerInfo, LayerPlan
from .options import FLOAT, Options
from .sparse_policy import choose_pruned
from .target import meet_target

# Small layers whose error reaches every token or flips a discrete choice. Matched against whole dotted names.
_SENSITIVE = {
    "embedder": re.compile(
        r"embed|(^|[._])emb([._]|$)|timestep|guidance|patchify|(^|\.)(img|txt|time|vector)_in(\.|$)"
    ),
    "output head": re.compile(r"(^|[._])head(\.|$)|(^|\.)(final_layer|classifier|pooler)(\.|$)"),
    "router": re.compile(r"router|gate_logits|(^|\.)gating(\.|$)"),
    "conditioning adapter": re.compile(r"(^|\.)(llm_adapter|refiner_blocks)\."),
}
# A number that is not the last part: `blocks.3.q` is in a block, `time_mlp.0` is not.
_IN_BLOCK = re.compile(r"(^|\.)\d+\.")

# Digits that may be one number or a class of characters, as a whole part of a glob.
_AMBIGUOUS = re.compile(r"(?<![^.])(\[!?)(?=\d\d)(1?2?3?4?5?6?7?8?9?)\](?![^.*])")


def _as_meant(option: str, glob: str, layers: Sequence[LayerInfo], warnings: list[str]) -> str:
    """`blocks.[13]` is block 13, but `mlp.[13]` is 1 and 3 in a model with no `mlp.13`. Warns if nothing matches."""
    given = glob
    while found := _AMBIGUOUS.search(glob):
        exists = any(matches(glob[: found.start()] + found[2], layer.name) for layer in layers)
        numbers = f"{found[2]}," if exists else ",".join(found[2])
        glob = f"{glob[: found.start()]}{found[1]}{numbers}]{glob[found.end() :]}"
    meant = glob.replace(",]", "]")
    if not any(matches(glob, layer.name) for layer in layers):
        hint = _hint(given, [layer.name for layer in layers])
        warnings.append(f"{option}: {given!r} matches no linear layer.{hint}")
    elif meant != given.replace(",]", "]"):
        warnings.append(f"{option}: the model has no such number as in {given!r}, so it was read as {meant!r}.")
    return glob


def _sensitive(layer: LayerInfo, has_blocks: bool) -> str:
    name = layer.name.lower()
    for kind, pattern in _SENSITIVE.items():
        if pattern.search(name):
            return kind
    if name.rpartition(".")[2] == "gate" and layer.out_features * 4 <= layer.in_features:
        return "router"  # a gated MLP's `gate` is at least as wide as its input
    return "outside the repeated blocks" if has_blocks and not _IN_BLOCK.search(name) else ""


def _plan_layer(layer: LayerInfo, options: Options, has_blocks: bool) -> LayerPlan:
    name, n, k, obstacle = layer

    def stays(reason: str) -> LayerPlan:
        return LayerPlan(name, n, k, None, reason=reason)

    if obstacle:
        return stays(obstacle)
    if any(matches(glob, name) for glob in options.exclude):
        return stays("excluded")
    override = next((scheme for glob, scheme in reversed(options.overrides) if matches(glob, name)), None)
    if override == FLOAT:
        return stays("set to float in overrides")
    if override is None and (kind := _sensitive(layer, has_blocks)):
        return stays(f"sensitive: {kind}")
    if min(n, k) < max(options.min_features, 1):
        return stays(f"narrower than min_features ({options.min_features})")
    scheme, _, group_size = (override or options.scheme).partition(":")
    try:
        fmt = plan_format(scheme, n, k)
    except UnfitShapeError as error:
        return stays(str(error))
    if scheme in GROUPED:
        fmt = replace(fmt, group=GROUP_SIZES.get(group_size or options.group_size, fmt.group))
    reasons = [] if fmt.scheme == scheme else [f"{scheme} does not fit {k} input features"]
    backend = options.backend
    if backend != "auto" and backend not in SCHEMES[fmt.scheme].backends:
        reasons.append(f"not {backend}: it cannot run {fmt.scheme}")
        backend = "auto"
    return LayerPlan(name, n, k, fmt, backend, "; ".join(reasons), override is not None)


def _hint(glob: str, names: Sequence[str]) -> str:
    """A pattern like `glob` that does match a layer, as a sentence; or nothing."""
    if "*" not in glob and any(matches(f"*{glob}*", name) for name in names):
        return f" To match a part of a name, write '*{glob}*'."
    # Every run of whole parts of a name, with a star for what comes before it.
    split = [short_name(name).lower().split(".") for name in names]
    runs = {
        "*." * (start > 0) + ".".join(parts[start:end])
        for parts in split
        for start, end in combinations(range(len(parts) + 1), 2)
    }
    nearest = get_close_matches(short_name(glob).removesuffix("*").removesuffix("."), runs, 1)
    return f" The nearest that does is {nearest[0]!r}." if nearest else ""


def _idle_overrides(layers: Sequence[LayerInfo], options: Options) -> list[str]:
    warnings = []
    for glob, scheme in options.overrides:
        found = [layer for layer in layers if matches(glob, layer.name)]
        narrow = [layer.name for layer in found if min(layer.out_features, layer.in_features) < options.min_features]
        if scheme == FLOAT or not found:
            continue
        if all(any(matches(other, layer.name) for other in options.exclude) for layer in found):
            warnings.append(f"overrides: {glob!r} does nothing, because exclude names the same layers.")
        elif len(narrow) == len(found):
            warnings.append(
                f"overrides: {glob!r} does nothing, because its layers, such as {narrow[0]}, are narrower than "
                f"min_features ({options.min_features})."
            )
    return warnings


def plan_layers(layers: Sequence[LayerInfo], options: Options) -> tuple[list[LayerPlan], list[str]]:
    """The plans for all the linear layers of one model, in the order given, and warnings.

    In falling order of say: `exclude`, `min_features`, the last matching override, the built-in rule. Where
    numbered blocks hold most of the weights, the built-in rule keeps everything outside them in float.
    """
    balance = sum(n * k * (1 if _IN_BLOCK.search(name) else -1) for name, n, k, _ in layers)
    warnings: list[str] = []
    exclude = tuple(_as_meant("exclude", glob, layers, warnings) for glob in options.exclude)
    overrides = tuple((_as_meant("overrides", glob, layers, warnings), scheme) for glob, scheme in options.overrides)
    options = replace(options, exclude=exclude, overrides=overrides)
    warnings += _idle_overrides(layers, options)
    plans = choose_pruned([_plan_layer(layer, options, balance > 0) for layer in layers], options, warnings)
    return meet_target(plans, options, warnings), warnings
