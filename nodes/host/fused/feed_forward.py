"""MLPs in any model, recognised by what they compute: each formula is tried against the module's own forward."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ....kernels.quantize.prologue import ACTIVATIONS
from ....ops.feed import Feed
from ....ops.linear_layers import is_linear
from . import steps
from .fusion import Fusion, Samples, require
from .guard import stock_class

# SiTU is left to `linear_input_act`, where the `situ` option applies.
_PLAIN = [name for name, act in ACTIVATIONS.items() if not act.gated]
_GATED = [name for name, act in ACTIVATIONS.items() if act.gated and name != "situ"]


def _descend(module: Any, path: list[str]) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _fusion(names: list[str], act: str) -> Fusion:
    paths = [name.split(".") for name in names]

    def forward(module: nn.Module, x: Tensor) -> Tensor:
        require(x.dim() > 1, "their input is a single vector")
        layers = [_descend(module, path) for path in paths]
        if len(layers) == 2:
            return steps.mlp(layers[0], act, layers[1], Feed(x))
        return steps.gated_mlp(layers[0], layers[1], act, layers[2], Feed(x))

    def examples(module: nn.Module, samples: Samples) -> Iterator[tuple[Any, ...]]:
        yield (samples.tokens(8, _descend(module, paths[0]).in_features),)

    return Fusion("MLPs", None, forward, examples)


def _takes_one_tensor(module: nn.Module) -> bool:
    parameters = list(inspect.signature(stock_class(module).forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return len(named) == 1


def candidates(module: nn.Module) -> Iterator[Fusion]:
    """Every formula that the module's shapes allow, if it holds two or three linear layers and no other weights."""
    layers: dict[str, Any] = {}
    for name, part in module.named_modules():
        if is_linear(part):
            layers[name] = part
        elif part._buffers or any(weight is not None for weight in part._parameters.values()):
            return
        if len(layers) > 3:
            return
    if len(layers) < 2 or not _takes_one_tensor(module):
        return
    for last, down in layers.items():
        ups = [name for name in layers if name != last]
        widths = {layers[name].out_features for name in ups}
        if len(ups) == 1:
            acts = {down.in_features: _PLAIN, 2 * down.in_features: _GATED}.get(widths.pop(), [])
            yield from (_fusion([*ups, last], act) for act in acts)
        elif widths == {down.in_features}:
            yield from (_fusion([*order, last], act) for act in _GATED for order in (ups, ups[::-1]))
