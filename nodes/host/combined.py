"""Newer ComfyUI joins sibling layers, such as q, k and v, into a `CombinedLinear` that runs without their `forward`.

A group joins its weights when prefetching reaches a member that points to it. Until then it declines every call, and
the model calls the members. So a group with a quantized member is left in place, with no member pointing to it.
"""

from __future__ import annotations

from typing import Any

import comfy.ops
import torch

from .compat import GROUP_LINK
from .layer import QLinear


def is_group(value: Any) -> bool:
    return isinstance(value, getattr(comfy.ops, "CombinedLinear", ()))


def groups(root: torch.nn.Module) -> list[Any]:
    values = (value for module in root.modules() for value in (module, *vars(module).values()))
    return list({id(value): value for value in values if is_group(value)}.values())


def disband_groups(root: torch.nn.Module) -> None:
    """Keep every group from joining that has a quantized member, or one that has been replaced in the tree."""
    stock = {module for module in root.modules() if not isinstance(module, QLinear)}
    for group in groups(root):
        if not stock.issuperset(group.linears):
            for member in group.linears:
                vars(member).pop(GROUP_LINK, None)
                member._modules.pop(GROUP_LINK, None)
