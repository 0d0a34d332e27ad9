"""What a ModelPatcher does differently when its model has quantized layers.

ComfyUI merges a LoRA by rounding it into the weight, and again at every step if the layer is offloaded. So the
patches of quantized weights are hidden from it while it loads, and applied by `AppliedPatches`. At all other times
`patcher.patches` is complete, for the nodes that merge or save models.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import LowVramPatch
from comfy.patcher_extension import CallbacksMP

from ...ops.convert.options import Options
from ...ops.convert.report import Report
from ...ops.convert.weight import offloaded
from ...ops.schemes import dequantize
from ...ops.weights import QuantWeight
from . import after_run, compat, replay, residency, usage
from .carry_over import carry_over
from .combined import disband_groups
from .copy_tree import clone_onto, copy_tree, make_pristine
from .eviction import eviction_order
from .exporting import ExportingPatcher
from .input_act import route_input_act
from .layer import QLinear, layer_at, revision_of
from .layout import unwrap
from .lending import Loans, gathered
from .lora.branches import SortedPatches, patched_shape, same_patches, side_bytes, sort_patches
from .lora.hooks import HookingPatcher, unhook_other_encoders
from .lora.merging import patched_float
from .lora.state import AppliedPatches

# A load budget of 0 would mean "load everything", and a negative one "unload".
_SMALLEST_BUDGET = 0.1
# CUDA stages smaller copies inside the command stream, so pinning gains them nothing.
_PIN_FROM_BYTES = 64 * 1024
_EVERYTHING = 1e30


class _Backup(NamedTuple):
    weight: torch.Tensor
    inplace_update: bool = False


class QuantizedPatcher(HookingPatcher, ExportingPatcher, compat.OrderingPatcher):
    """A mixin for whichever patcher class the model came with. It takes no arguments and passes on unknown ones."""

    patches: dict[str, Any]
    _hidden: SortedPatches | None = None

    @property
    def applied(self) -> AppliedPatches:
        state: AppliedPatches = self.model.__dict__.setdefault("w8a8_patches", AppliedPatches())
        return state

    @contextmanager
    def _hiding_patches(self) -> Iterator[SortedPatches]:
        if self._hidden is not None:
            yield self._hidden
            return
        complete = self.patches
        self._hidden = sort_patches(self.model, complete)
        self.patches = self._hidden.host
        try:
            yield self._hidden
        finally:
            self.patches, self._hidden = complete, None

    # Sizes. While it loads, ComfyUI sees only the weights that it places; side branches come off its budget.

    def model_size(self) -> int:
        patches = self._hidden or sort_patches(self.model, self.patches)
        growth = sum(self._growth(key, stack) for key, stack in patches.merged.items())
        return int(super().model_size() + growth + (0 if self._hidden else self._side_bytes(patches)))

    def loaded_size(self) -> int:
        return int(super().loaded_size() + self.applied.side_bytes + replay.held_bytes(self.model))

    def _growth(self, key: str, stack: Any) -> int:
        """What a merge adds to a weight by undoing its pruning, or by widening it."""
        layer = self.layer_for(key)
        weight = self.applied.stored_weight(key, layer)
        dense = weight.nbytes + (0 if weight.meta is None else weight.codes.nbytes - weight.meta.nbytes)
        size = dense * math.prod(patched_shape(layer, key, stack)) // (layer.out_features * layer.in_features)
        return size - weight.nbytes

    def _side_bytes(self, patches: SortedPatches) -> int:
        return sum(side_bytes(self.layer_for(key), stack) for key, stack in patches.side.items())

    def layer_for(self, key: str) -> QLinear:
        layer = layer_at(self.model, key)
        assert layer is not None, key
        return layer

    # Loading and unloading.

    def _float_weights_change(self) -> None:
        revision_of(self.model).count += 1

    def partially_load(self, device_to: torch.device, extra_memory: float = 0, *args: Any, **kwargs: Any) -> Any:
        if self.is_clip:
            unhook_other_encoders(self.model)
            residency.drop_prefetched()  # or the end of this prompt would fetch the start of one that never comes
            usage.start_encoding(self.model)
        with self._hiding_patches() as patches:
            if extra_memory > 0:
                extra_memory = max(extra_memory + self.applied.side_bytes - self._side_bytes(patches), _SMALLEST_BUDGET)
            if self._only_side_differs(patches):
                self.model.current_weight_patches_uuid = self.patches_uuid  # so no weight has to move
            loaded = super().partially_load(device_to, extra_memory, *args, **kwargs)
        self.apply_patches()  # ComfyUI may have found nothing to load, and other packs place modules without `load`
        return loaded

    def apply_patches(self) -> None:
        """Put this patcher's LoRAs, merges and hooks into effect on the quantized layers, whoever loaded them."""
        patches = sort_patches(self.model, self.patches)
        for key in (*patches.merged, *patches.side):
            self._undo_host_patch(key)
        self.applied.set_patches(self, patches)
        self.apply_hooks(self.forced_hooks)

    def _undo_host_patch(self, key: str) -> None:
        """A pack that goes around this class has ComfyUI's own code merge the patch, which would then count twice."""
        layer = self.layer_for(key)
        layer.weight_function = [edit for edit in layer.weight_function if not isinstance(edit, LowVramPatch)]
        if key in self.backup and not isinstance(self.backup[key], _Backup):
            self.replace_weight(key, layer, unwrap(self.backup.pop(key).weight))

    def load(self, *args: Any, **kwargs: Any) -> Any:
        self._float_weights_change()
        with self._hiding_patches() as patches:
            self.applied.set_patches(self, patches)
            self.applied.host_state = dict(patches.host), self._host_settings()
            loaded = super().load(*args, **kwargs)
        if self.is_dynamic() and compat.can_lend():
            self._loans.lend(self.model)
        return loaded

    def last_in_pages(self) -> list[QLinear]:
        return eviction_order(self.model)[::-1]

    @property
    def _loans(self) -> Loans:
        loans: Loans = self.model.__dict__.setdefault("w8a8_loans", Loans())
        return loans

    def unregister_inactive_pins(self, ram_to_unload: float, *args: Any, **kwargs: Any) -> Any:
        freed = super().unregister_inactive_pins(ram_to_unload, *args, **kwargs)
        return freed + self._loans.unpin(ram_to_unload - freed)

    def partially_unload_ram(self, ram_to_unload: float, *args: Any, **kwargs: Any) -> Any:
        freed = super().partially_unload_ram(ram_to_unload, *args, **kwargs)
        if compat.names_loans(*args, **kwargs):
            self._loans.unpin(ram_to_unload - freed)  # which frees no RAM, but lets the system swap it
            if ram_to_unload >= _EVERYTHING:
                self._loans.take_back()
        return freed

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        replay.release(self.model)
        self._float_weights_change()
        residency.drop_prefetched()
        with self._hiding_patches():
            return super().partially_unload(*args, **kwargs)

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            replay.release(self.model)
        super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights:
            self._float_weights_change()
            residency.drop_prefetched()
            self.applied.clear(self)
            self.applied.host_state = None
            usage.report_float_use(self.model)

    def _host_settings(self) -> tuple[Any, ...]:
        swapped = {name: id(part) for name, part in self.object_patches.items() if isinstance(part, torch.nn.Module)}
        swapped.pop("model_sampling", None)  # it has no weights
        dtype = self.object_patches.get("manual_cast_dtype")
        return self.force_cast_weights, dtype, dict(self.weight_wrapper_patches), swapped

    def _only_side_differs(self, patches: SortedPatches) -> bool:
        applied = self.applied
        if applied.host_state is None or self.model.current_weight_patches_uuid is None:
            return False
        host_patches, settings = applied.host_state
        return (
            not same_patches(patches.side, applied.side)
            and same_patches(patches.merged, applied.merged)
            and same_patches(patches.host, host_patches)
            and settings == self._host_settings()
        )

    def patch_weight_to_device(self, key: str, device_to: Any = None, *args: Any, **kwargs: Any) -> Any:
        layer = layer_at(self.model, key)
        if layer is None:
            self._float_weights_change()
            return super().patch_weight_to_device(key, device_to, *args, **kwargs)
        # Nodes call this too. ComfyUI would patch the layer's present weight, which may have the patches already.
        if kwargs.get("return_weight") and self._hidden is None:
            stored = self.applied.stored_weight(key, layer).to(device_to or self.load_device)
            return patched_float(dequantize(stored), self.patches.get(key, ()), key).to(layer.dtype)
        if not kwargs.get("force_cast"):
            if not self.applied.has(sort_patches(self.model, {key: self.patches.get(key, ())})):
                self.apply_patches()
            return layer.weight
        # Dynamic VRAM moves small layers this way, and would decode and round them again on the way.
        self.backup.setdefault(key, _Backup(layer.weight))
        return layer.store(layer.quant.to(device_to))

    def cleanup(self) -> None:
        residency.drop_prefetched()
        usage.finish_run(self.model)
        super().cleanup()

    # Pinned host memory. ComfyUI pins only the codes of a wrapped weight.

    def pin_weight_to_device(self, key: str) -> None:
        owner = layer_at(self.model, f"{key.rpartition('.')[0]}.weight")
        if owner is not None and (buffer := gathered(owner)) is not None:
            # Another tree may upload it whole, and CUDA refuses a copy that is only partly pinned.
            if comfy.model_management.pin_memory(buffer):
                self.applied.pinned[key] = [buffer]
            return
        super().pin_weight_to_device(key)
        if key in self.pinned and key not in self.applied.pinned and (layer := layer_at(self.model, key)) is not None:
            fields = (tensor for name, tensor in layer.quant.tensors().items() if name != "codes")
            large = (tensor for tensor in fields if tensor.nbytes >= _PIN_FROM_BYTES)
            self.applied.pinned[key] = [tensor for tensor in large if comfy.model_management.pin_memory(tensor)]

    def unpin_weight(self, key: str) -> None:
        super().unpin_weight(key)
        self._unpin_ours(key)

    def unpin_all_weights(self) -> None:
        super().unpin_all_weights()
        for key in list(self.applied.pinned):
            self._unpin_ours(key)

    def _unpin_ours(self, key: str) -> None:
        for tensor in self.applied.pinned.pop(key, ()):
            comfy.model_management.unpin_memory(tensor)

    def replace_weight(self, key: str, layer: Any, weight: QuantWeight) -> None:
        """Give a layer another weight, and make ComfyUI drop its pinned and paged-in copies of the old one."""
        if self.is_dynamic():
            self.unpin_all_weights()
            self.restore_loaded_backups()
        else:
            self.unpin_weight(key)
        layer.store(offloaded(weight, layer.quant.codes.device))
        compat.forget_pages(self, layer)


def adopt(patcher: Any, options: Options, report: Report) -> Any:
    """Finish a patcher whose own, unloaded tree has just been given quantized layers. Returns the one to use."""
    route_input_act()
    disband_groups(patcher.model)
    if options.fuse_blocks:
        from . import fused  # which only a conversion needs

        report.notes.extend(fused.apply(patcher.model))
    patcher.size = 0
    patcher.clone_base_uuid, patcher.patches_uuid = uuid.uuid4(), uuid.uuid4()
    _mix_in(patcher)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, "w8a8", _after_clone)
    patcher.add_callback_with_key(CallbacksMP.ON_PRE_RUN, "w8a8", _before_run)
    after_run.follow(patcher, usage.KEY, usage.watch)
    if options.replay:
        replay.install(patcher)
    patcher.model_size()  # now, while nothing is merged in
    # ComfyUI rebuilds a model for other GPUs, torch.compile and hooks. Its own recipe would give the float model.
    handle = patcher.clone()
    handle.cached_patcher_init = _rebuild, (patcher,)
    return handle


def source_recipe(patcher: Any) -> Any:
    """The `cached_patcher_init` that the model's loader left, which names the file. None if it left none."""
    recipe = patcher.cached_patcher_init
    return recipe[1][0].cached_patcher_init if recipe is not None and recipe[0] is _rebuild else recipe


def _rebuild(base: Any, disable_dynamic: bool = False) -> Any:
    """Another tree over the same codes: no file is read and nothing is quantized."""
    make_pristine(base)
    copies = copy_tree(base.model, {})
    clone = clone_onto(base, copies[id(base.model)], disable_dynamic)
    carry_over(clone, copies)
    clone.cached_patcher_init = _rebuild, (base,)
    return clone


def _before_run(patcher: Any) -> None:
    _mix_in(patcher)  # a pack may have given it a class of its own
    patcher.apply_patches()
    residency.drop_prefetched()  # what an encoder has left would take up this run's budget
    usage.start_run(patcher.model)


def _after_clone(original: Any, clone: Any) -> None:
    _mix_in(clone)  # a clone without dynamic VRAM is built from ComfyUI's plain class
    clone.size = original.size  # ComfyUI passes `model_size()`, which counts the original's LoRAs


def _mix_in(patcher: Any) -> None:
    if not isinstance(patcher, QuantizedPatcher):
        patcher.__class__ = _mixed(patcher.__class__)


@cache
def _mixed(base: type) -> type:
    return type(base.__name__, (QuantizedPatcher, base), {})
