"""Keeping a model's codes when a LoRA comes before the patch node, which ComfyUI then runs at each new strength.

The codes do not depend on the LoRA. They are kept for as long as the float model lives, for its latest options only.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.convert.report import Report
from .linears import linears

Converted = tuple[dict[torch.nn.Module, Any], Report]

_SAMPLES = 256


class _Kept(NamedTuple):
    inputs: Any
    layers: dict[str, Any]
    report: Report


_kept: WeakKeyDictionary[torch.nn.Module, _Kept] = WeakKeyDictionary()


def converted(patcher: Any, settings: Any, convert: Callable[[], Converted]) -> Converted:
    """What `convert` returns: the QLinear for each layer, and the report. It is not called if its result is kept."""
    if patcher.model not in _kept and not (patcher.patches or patcher.injections):
        return convert()
    layers = linears(patcher.model)

    def inputs(names: Iterable[str]) -> Any:
        return (
            settings,
            list(layers),
            [_sample(w) for name in names if name in layers for w in layers[name].parameters()],
        )

    kept = _kept.pop(patcher.model, None)
    if kept is None or kept.inputs != inputs(kept.layers):
        del kept  # before the new codes need the room
        replacements, report = convert()
        by_name = {name: replacements[layer] for name, layer in layers.items() if layer in replacements}
        kept = _Kept(inputs(by_name), by_name, report)
    _kept[patcher.model] = kept
    return {layers[name]: layer.sibling() for name, layer in kept.layers.items()}, copy.deepcopy(kept.report)


def _sample(weight: torch.Tensor) -> list[float]:
    """Values from all over the weight, to notice a node that has edited the float model itself."""
    values = weight.state_dict()[""] if isinstance(weight, QuantizedTensor) else weight
    return values.detach().flatten()[:: values.numel() // _SAMPLES | 1].float().tolist()
