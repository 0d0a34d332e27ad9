"""The patches that are in effect on one module tree's quantized layers.

Clones of a patcher share their tree, so they share one `AppliedPatches`, and whichever clone loads sets it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ....ops.weights import LowRank, QuantWeight
from ..layer import QLinear, layer_at
from .branches import Patch, Patches, SortedPatches, same_patches, side_branch, side_bytes, sort_patches
from .merging import merge


@dataclass(frozen=True)
class _Variant:
    """A layer under one group of hooks. `weight` is None where the hooks leave the stored weight alone."""

    weight: QuantWeight | None
    side: LowRank | None


class AppliedPatches:
    """Every method takes the patcher that is loading: it knows the tree, the devices and what is pinned."""

    def __init__(self) -> None:
        self.merged: Patches = {}
        self.side: Patches = {}
        self.side_bytes = 0
        self.host_state: Any = None
        """What ComfyUI's own load last depended on; see `QuantizedPatcher.partially_load`."""
        self.hooks: Any = None
        """The hook group that is in effect."""
        self.pinned: dict[str, list[torch.Tensor]] = {}
        """Scales and metadata pinned beside each offloaded weight's codes, or the one buffer that holds them all."""
        self._layers: dict[str, QLinear] = {}
        self._unmerged: dict[str, QuantWeight] = {}
        self._before_hooks: dict[str, _Variant] = {}
        self._variants: dict[Any, tuple[Patches, dict[str, _Variant]]] = {}

    def stored_weight(self, key: str, layer: QLinear) -> QuantWeight:
        """The layer's weight with no patch merged in."""
        return self._unmerged.get(key) or self._weight_before_hooks(key, layer)

    def has(self, patches: SortedPatches) -> bool:
        """Whether these patches are in effect, among others."""
        pairs = (patches.merged, self.merged), (patches.side, self.side)
        return all(same_patches(wanted, {key: held.get(key, ()) for key in wanted}) for wanted, held in pairs)

    def set_patches(self, patcher: Any, patches: SortedPatches) -> None:
        """Put exactly these patches into effect. Those that already are cost nothing."""
        if any(layer_at(patcher.model, key) is not layer for key, layer in self._layers.items()):
            self.clear(patcher)  # an object patch has put other layers in their places
        self._set_merged(patcher, patches.merged)
        self._set_side(patcher, patches.side)

    def clear(self, patcher: Any) -> None:
        self._drop_hooks(patcher)
        self._set_merged(patcher, {})
        self._set_side(patcher, {})
        self._layers.clear()

    def _set_merged(self, patcher: Any, patches: Patches) -> None:
        """Merge `patches` into their layers, on the offload device, undoing any earlier merge."""
        if same_patches(patches, self.merged):
            return
        self._drop_hooks(patcher)
        done: dict[str, Sequence[Patch]] = {}
        self.merged = done
        while self._unmerged:
            self._replace(patcher, *self._unmerged.popitem())
        for key, stack in patches.items():
            layer = self._layer(patcher, key)
            if (weight := merge(patcher, layer.quant, key, stack)) is not layer.quant:
                self._unmerged[key] = layer.quant.to(patcher.offload_device)
                self._replace(patcher, key, weight)
            done[key] = list(stack)

    def _set_side(self, patcher: Any, patches: Patches) -> None:
        """Give each layer in `patches` its side branch, on the load device, and take it from every other."""
        if same_patches(patches, self.side):
            return
        self._drop_hooks(patcher)
        for key in self.side:
            self._layers[key].set_side(None)
        attached: dict[str, Sequence[Patch]] = {}
        self.side, self.side_bytes = attached, 0
        for key, stack in patches.items():
            layer = self._layer(patcher, key)
            layer.set_side(side_branch(layer, stack, patcher.load_device))
            attached[key] = list(stack)
            self.side_bytes += side_bytes(layer, stack)

    def set_hooks(self, patcher: Any, group: Any, patches: Patches) -> None:
        """Apply a hook group's patches on top of the others. Sampling switches groups often, so results are kept."""
        self.clear_hooks(patcher)
        if group not in self._variants or not same_patches(self._variants[group][0], patches):
            self._variants[group] = patches, self._build_variants(patcher, patches)
        for key, variant in self._variants[group][1].items():
            layer = self._layer(patcher, key)
            kept = None if variant.weight is None else layer.quant.to(patcher.offload_device)
            self._before_hooks[key] = _Variant(kept, layer.side)
            self._show(patcher, key, variant)

    def clear_hooks(self, patcher: Any) -> None:
        self.hooks = None
        while self._before_hooks:
            self._show(patcher, *self._before_hooks.popitem())

    def forget_hook_results(self) -> None:
        self._variants.clear()

    def _build_variants(self, patcher: Any, patches: Patches) -> dict[str, _Variant]:
        # A hook comes after the layer's own LoRAs, so one that must be merged takes them into the merge.
        whole = {key: [*self.merged.get(key, ()), *self.side.get(key, ()), *patches[key]] for key in patches}
        stacks = sort_patches(patcher.model, whole)
        variants = {}
        for key in patches:
            layer, weight, side = self._layer(patcher, key), None, None
            if len(stacks.merged.get(key, ())) > len(self.merged.get(key, ())):
                stored = self.stored_weight(key, layer)
                weight = merge(patcher, stored, key, stacks.merged[key]).to(patcher.offload_device)
            if key in stacks.side:
                side = side_branch(layer, stacks.side[key], patcher.load_device)
            variants[key] = _Variant(weight, side)
        return variants

    def _drop_hooks(self, patcher: Any) -> None:
        patcher.unpatch_hooks()
        self.forget_hook_results()

    def _weight_before_hooks(self, key: str, layer: QLinear) -> QuantWeight:
        kept = self._before_hooks.get(key)
        return layer.quant if kept is None or kept.weight is None else kept.weight

    def _show(self, patcher: Any, key: str, variant: _Variant) -> None:
        self._layers[key].set_side(variant.side)
        if variant.weight is not None:
            self._replace(patcher, key, variant.weight)

    def _replace(self, patcher: Any, key: str, weight: QuantWeight) -> None:
        patcher.replace_weight(key, self._layers[key], weight)

    def _layer(self, patcher: Any, key: str) -> QLinear:
        # Remembered, because an object patch may hide the layer by the time that it has to be restored.
        self._layers[key] = patcher.layer_for(key)
        return self._layers[key]
