"""Sorts ComfyUI's weight patches into side branches and merges, and builds the side branches.

A patch is `(strength, adapter, strength_model, offset, function)`, where `offset = (dim, start, length)` aims it at a
slice of the weight, such as the k rows of a fused qkv.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter

from ....kernels.runtime.log import warn_once
from ....ops.weights import LowRank
from ..layer import QLinear, layer_at

Patch = Sequence[Any]
Patches = Mapping[str, Sequence[Patch]]

_RANK_STEP = 16  # kernels read factors of such a rank in place; any other they would copy


@dataclass
class SortedPatches:
    """A patcher's patches by who applies them. Each maps a weight's key to its patches, in order."""

    host: dict[str, Sequence[Patch]] = field(default_factory=dict)
    """Not on a quantized weight: ComfyUI applies these."""
    merged: dict[str, Sequence[Patch]] = field(default_factory=dict)
    """Merged in float and quantized again."""
    side: dict[str, Sequence[Patch]] = field(default_factory=dict)
    """Plain LoRAs that come after every merged patch, so they can be added at run time."""


def sort_patches(model: torch.nn.Module, patches: Patches) -> SortedPatches:
    result = SortedPatches()
    for key, stack in patches.items():
        layer = layer_at(model, key)
        if layer is None:
            result.host[key] = stack
            continue
        if patched_shape(layer, key, stack) != (layer.out_features, layer.in_features):
            result.merged[key] = list(stack)
            continue
        stack = [patch for patch in stack if not (_is_void(patch) or _is_unfit(patch, layer))]
        cut = len(stack)
        while cut and _is_plain(stack[cut - 1], layer):
            cut -= 1
        if cut:
            result.merged[key] = stack[:cut]
        if stack[cut:]:
            result.side[key] = stack[cut:]
    return result


def patched_shape(layer: QLinear, key: str, patches: Sequence[Patch]) -> tuple[int, ...]:
    """The weight's shape under `patches`. A control LoRA adds input channels."""
    stored = SimpleNamespace(shape=(layer.out_features, layer.in_features))
    return tuple(comfy.lora.calculate_shape(patches, stored, key))


def same_patches(a: Patches, b: Patches) -> bool:
    """Whether both hold the same adapter objects with the same strengths and slices. Tensors are never compared."""
    return a.keys() == b.keys() and all(
        len(a[key]) == len(b[key]) and all(map(_same_patch, a[key], b[key])) for key in a
    )


def side_branch(layer: QLinear, patches: Sequence[Patch], device: torch.device) -> LowRank:
    """Stack plain LoRAs into `down` [R, K] and `up` [N, R], with `up @ down` the sum of their scaled deltas."""
    rank = _rank(patches)
    down = torch.zeros(rank, layer.in_features, dtype=layer.dtype, device=device)
    up = torch.zeros(layer.out_features, rank, dtype=layer.dtype, device=device)
    start = 0
    for strength, adapter, _, offset, _ in patches:
        lora_up, lora_down, alpha = adapter.weights[:3]
        ranks = slice(start, start + lora_down.shape[0])
        rows, columns = _window(offset, layer)
        scale = strength if alpha is None else strength * alpha / lora_down.shape[0]
        down[ranks, columns] = lora_down.to(device)
        up[rows, ranks] = lora_up.to(device).float() * scale
        start = ranks.stop
    return LowRank(down, up)


def side_bytes(layer: QLinear, patches: Sequence[Patch]) -> int:
    """The size of `side_branch`'s result, with the rotated copy of `down` that a rotated layer may come to keep."""
    downs = 2 if layer.format.rotation else 1
    return _rank(patches) * (downs * layer.in_features + layer.out_features) * layer.dtype.itemsize


def _rank(patches: Sequence[Patch]) -> int:
    rank = sum(patch[1].weights[1].shape[0] for patch in patches)
    return int(rank + -rank % _RANK_STEP)


def _same_patch(a: Patch, b: Patch) -> bool:
    return bool(a[1] is b[1] and a[4] is b[4] and (a[0], a[2], a[3]) == (b[0], b[2], b[3]))


def _window(offset: tuple[int, int, int] | None, layer: QLinear) -> tuple[slice, slice]:
    """The rows and columns of the weight that a patch covers."""
    window = [slice(0, layer.out_features), slice(0, layer.in_features)]
    if offset is not None:
        dim, start, length = offset
        window[dim] = slice(start, start + length)
    return window[0], window[1]


def _is_void(patch: Patch) -> bool:
    """Whether the patch is switched off, as for the blocks that a merge keeps. Rounding again would only add noise."""
    strength, adapter, strength_model, _, function = patch
    replaces = isinstance(adapter, tuple) and len(adapter) == 2 and adapter[0] == "set"  # whatever its strength
    return bool(strength == 0 and strength_model == 1 and function is None and not replaces)


def _is_unfit(patch: Patch, layer: QLinear) -> bool:
    """Whether the patch is a LoRA for a layer of another size, which ComfyUI skips too."""
    _, adapter, strength_model, offset, _ = patch
    if type(adapter) is not LoRAAdapter or strength_model != 1.0 or adapter.weights[3] is not None:
        return False
    up, down = adapter.weights[:2]
    rows, columns = _window(offset, layer)
    unfit = bool(len(up) * down.shape[1:].numel() != (rows.stop - rows.start) * (columns.stop - columns.start))
    if unfit:
        warn_once(f"A LoRA does not fit {layer.tag.name}, and is skipped there. It may be made for another model.")
    return unfit


def _is_plain(patch: Patch, layer: QLinear) -> bool:
    """Whether the patch only adds `scale * up @ down` to its window of the weight."""
    _, adapter, strength_model, offset, function = patch
    if type(adapter) is not LoRAAdapter or strength_model != 1.0 or function is not None:
        return False
    up, down, _, *extras = adapter.weights  # the extras are a Tucker core, a DoRA scale and a new shape
    if any(extra is not None for extra in extras) or up.ndim != 2 or down.ndim != 2:
        return False
    rows, columns = _window(offset, layer)
    return bool(
        rows.stop <= layer.out_features
        and columns.stop <= layer.in_features
        and up.shape == (rows.stop - rows.start, down.shape[0])
        and down.shape[1] == columns.stop - columns.start
    )
