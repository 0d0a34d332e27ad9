"""Fused blocks: the work between a model's linear layers, moved into their quantizers and epilogues.

Any block gets `general/`. A family's file, listed in `_FAMILIES`, goes first where it applies. See docs/fusion.md.
"""

from __future__ import annotations

import importlib
import inspect
from collections import Counter
from typing import Any, NamedTuple

import comfy.model_management
from torch import nn

from ....kernels.runtime.log import log
from ....ops.linear_layers import is_linear
from ..layer import QLinear
from . import account as account
from . import journal as journal
from .block import FusedForward, fused_class
from .fusion import Fusion
from .general.premises import is_trusted
from .guard import PLAIN_VALUES, attributes, is_patched, stock_class

# Our file for each of the host's. Ours is imported only when a model uses theirs, so a host may lack any of them.
_FAMILIES = {
    "comfy.ldm.flux.layers": "flux",
    "comfy.ldm.wan.model": "wan",
    "comfy.ldm.modules.attention": "unet",
    "comfy.ldm.qwen_image.model": "qwen_image",
    "comfy.ldm.krea2.model": "krea",
    "comfy.ldm.lumina.model": "lumina",
    "comfy.ldm.minimax.model": "minimax",
}
_BLOCK_LAYERS = 4  # an item of a list with this many linear layers is a block. An expert or a projection has fewer.
use_families = True
"""Tests and benchmarks turn this off, to give the families' blocks the general fusion."""


class _Outcome(NamedTuple):
    cls: type[nn.Module] | None = None
    title: str = ""
    refusal: str = ""  # why a family's own fusion was not used


def _value(value: Any, depth: int = 6) -> Any:
    """Equal only for attributes that make a forward do the same: an activation may well be a function."""
    if isinstance(value, PLAIN_VALUES):
        return value
    if depth and isinstance(value, tuple | list | dict):
        return tuple(_value(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value))
    return id(value.__func__ if inspect.ismethod(value) else value)


def _kind(module: Any) -> tuple[Any, ...]:
    """Equal for modules that differ only in the values of their weights."""
    if is_linear(module):
        return type(module), module.in_features, module.out_features
    settings = _value(attributes(module))
    shapes = tuple((name, weight.shape) for name, weight in module._parameters.items() if weight is not None)
    return type(module), settings, shapes, tuple((name, _kind(child)) for name, child in module.named_children())


def _give_class(module: nn.Module, cls: type[nn.Module]) -> None:
    # A patch that ComfyUI has taken out leaves the old class's forward bound to the module, where it would hide ours.
    forward = vars(module).get("forward")
    if inspect.ismethod(forward) and forward.__self__ is module and not is_patched(module, "forward"):
        del module.forward
    module.__class__ = cls


def family_fusion(module: nn.Module) -> Fusion | None:
    for base in type(module).__mro__:
        if base.__module__ in _FAMILIES:
            family = importlib.import_module(f".{_FAMILIES[base.__module__]}", __package__)
            return next((fusion for fusion in family.FUSIONS if fusion.is_for(module)), None)
    return None


def _linears(module: nn.Module) -> int:
    return sum(map(is_linear, module.modules()))


def is_block(module: nn.Module) -> bool:
    """Whether one recording should span the module: a block, or a smaller part, but not a stack of blocks."""
    stock = stock_class(module)
    if stock.forward is nn.Module.forward or not is_trusted(stock.__module__) or _linears(module) < 2:
        return False
    stacks = (part for part in module.modules() if isinstance(part, nn.ModuleList | nn.Sequential))
    return not any(_linears(item) >= _BLOCK_LAYERS for stack in stacks for item in stack)


def _decide(module: nn.Module) -> _Outcome:
    general, refusal = is_block(module), ""
    try:
        if use_families and (fusion := family_fusion(module)):
            family = FusedForward(fusion, module)
            if family.fault is None:
                return _Outcome(fused_class(module, family, general), fusion.title)
            refusal = f"{fusion.title}. {family.fault}"
    except comfy.model_management.InterruptProcessingException:
        raise
    except Exception as error:  # any model's code is inspected here, and fusing it is never worth a failed node
        log.debug("W8A8: inspecting %s failed", type(module).__name__, exc_info=True)
        refusal = f"{type(module).__name__}. Inspecting it raised {type(error).__name__}: {error}"
    return _Outcome(fused_class(module, None, True) if general else None, type(module).__name__, refusal)


def apply(root: nn.Module) -> list[str]:
    """Fuse what can be fused around the quantized layers of a model, in place. Returns lines for the report."""
    remove(root)
    outcomes: dict[tuple[Any, ...], _Outcome] = {}
    seen: set[int] = set()

    def visit(module: nn.Module) -> list[_Outcome]:
        """Children first: a fused block records their classes, and falls back on them when it steps aside."""
        if id(module) in seen or is_linear(module):
            return []
        seen.add(id(module))
        inside = [outcome for child in module.children() for outcome in visit(child)]
        if not any(isinstance(part, QLinear) for part in module.modules()):
            return []
        kind = _kind(module)
        if kind not in outcomes:
            outcomes[kind] = _decide(module)
        outcome = outcomes[kind]
        if outcome.cls is None:
            return [*inside, outcome]
        _give_class(module, outcome.cls)
        return [outcome]

    found = visit(root)
    done = Counter(outcome.title for outcome in found if outcome.cls is not None)
    refused = Counter(outcome.refusal for outcome in found if outcome.refusal)
    summary = ", ".join(f"{title} ({count})" for title, count in done.items()) or "nothing"
    return [
        f"Fused: {summary}.",
        *(f"Only the general fusion: {count} {refusal}." for refusal, count in refused.items()),
    ]


def remove(root: nn.Module) -> None:
    """Give every module its stock class back."""
    for module in root.modules():
        if (stock := stock_class(module)) is not type(module):
            _give_class(module, stock)
