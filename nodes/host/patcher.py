"""What a ModelPatcher does differently when its model has quantized layers.

ComfyUI merges a LoRA by rounding it into the weight, and again at every step if the layer is offloaded. So the
patches of quantized weights are hidden from it while it loads, and applied by `AppliedPatches`. At all other times
`patcher.patches` is complete, for the nodes that merge or save models.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import LazyCastingParam
from comfy.patcher_extension import CallbacksMP

from ...kernels.runtime.memory import unrecorded
from ...ops.convert.options import Options
from ...ops.convert.report import Report
from ...ops.convert.weight import offloaded
from ...ops.weights import QuantWeight
from . import compat, residency, usage
from .carry_over import carry_over
from .combined import disband_groups
from .copy_tree import clone_onto, copy_tree, make_pristine
from .input_act import route_input_act
from .layer import QLinear, layer_at, quantized_layers, revision_of
from .layout import ExportedWeight, is_wrapped, wrap
from .lora.branches import SortedPatches, same_patches, side_bytes, sort_patches
from .lora.merging import patched_float
from .lora.state import AppliedPatches

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Base
else:
    _Base = object

# A load budget of 0 would mean "load everything", and a negative one "unload".
_SMALLEST_BUDGET = 0.1
# CUDA stages smaller copies inside the command stream, so pinning gains them nothing.
_PIN_FROM_BYTES = 64 * 1024
# CLIP weights that ComfyUI joins or transposes for an SD2 or SDXL checkpoint, which takes real tensors.
_REARRANGED_ON_SAVING = re.compile(r"text_model\..*\.[qkv]_proj\.|text_projection\.")


class _Backup(NamedTuple):
    weight: torch.Tensor
    inplace_update: bool = False


class QuantizedPatcher(_Base):  # type: ignore[misc]
    """A mixin for whichever patcher class the model came with. It takes no arguments and passes on unknown ones."""

    patches: dict[str, Any]
    _hidden: SortedPatches | None = None
    _hooking = False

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
        unpruned = (self.applied.stored_weight(key, self.layer_for(key)) for key in patches.merged)
        growth = sum(weight.codes.nbytes - weight.meta.nbytes for weight in unpruned if weight.meta is not None)
        return int(super().model_size() + growth + (0 if self._hidden else self._side_bytes(patches)))

    def loaded_size(self) -> int:
        return int(super().loaded_size() + self.applied.side_bytes)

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
            _unhook_other_encoders(self.model)
        with self._hiding_patches() as patches:
            if extra_memory > 0:
                extra_memory = max(extra_memory + self.applied.side_bytes - self._side_bytes(patches), _SMALLEST_BUDGET)
            if self._only_side_differs(patches):
                self.model.current_weight_patches_uuid = self.patches_uuid  # so no weight has to move
            if self.model.current_weight_patches_uuid == self.patches_uuid:
                self.applied.set_side(self, patches.side)  # ComfyUI may find nothing to load
            return super().partially_load(device_to, extra_memory, *args, **kwargs)

    def load(self, *args: Any, **kwargs: Any) -> Any:
        self._float_weights_change()
        with self._hiding_patches() as patches:
            self.applied.set_merged(self, patches.merged)
            self.applied.set_side(self, patches.side)
            self.applied.host_state = dict(patches.host), self._host_settings()
            return super().load(*args, **kwargs)

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        self._float_weights_change()
        residency.drop_prefetched()
        with self._hiding_patches():
            return super().partially_unload(*args, **kwargs)

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights:
            self._float_weights_change()
            residency.drop_prefetched()
            self.applied.set_merged(self, {})
            self.applied.set_side(self, {})
            self.applied.forget_hook_results()
            self.applied.host_state = None
            usage.report_float_use(self.model)

    def _host_settings(self) -> tuple[Any, ...]:
        return self.force_cast_weights, self.object_patches.get("manual_cast_dtype"), dict(self.weight_wrapper_patches)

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
            stored = self.applied.stored_weight(key, layer)
            return patched_float(stored, self.patches.get(key, ()), key, device_to or self.load_device).to(layer.dtype)
        if not kwargs.get("force_cast"):
            return layer.weight
        # Dynamic VRAM moves small layers this way, and would decode and round them again on the way.
        self.backup.setdefault(key, _Backup(layer.weight))
        return layer.store(layer.quant.to(device_to))

    def model_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        result: dict[str, Any] = super().model_state_dict(*args, **kwargs)
        ours = (key for key, value in result.items() if is_wrapped(value))
        return result | {key: ExportedWeight.of(result[key]) for key in ours}

    def get_key_patches(self, *args: Any, **kwargs: Any) -> dict[str, list[Any]]:
        result: dict[str, list[Any]] = super().get_key_patches(*args, **kwargs)
        for key, stack in list(result.items()):
            if (layer := layer_at(self.model, key)) is None:
                continue
            weight = self.applied.stored_weight(key, layer)
            if not self._hooking:  # a model merge keeps the result, which would hold VRAM after this model is unloaded
                weight = weight.to(self.offload_device)
            stack[0] = wrap(weight, layer.dtype, layer.tag), layer.convert_weight
            for field in layer.weight.state_dict(key).keys() - {key}:  # scales are no weights to merge
                result.pop(field, None)
        return result

    # Pinned host memory. ComfyUI pins only the codes of a wrapped weight.

    def pin_weight_to_device(self, key: str) -> None:
        super().pin_weight_to_device(key)
        if key in self.pinned and key not in self.applied.pinned and (layer := layer_at(self.model, key)) is not None:
            fields = (tensor for name, tensor in layer.quant.tensors().items() if name != "codes")
            large = (tensor for tensor in fields if tensor.nbytes >= _PIN_FROM_BYTES)
            self.applied.pinned[key] = [tensor for tensor in large if comfy.model_management.pin_memory(tensor)]

    def unpin_weight(self, key: str) -> None:
        super().unpin_weight(key)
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

    # Hook (scheduled) LoRAs.

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, Any]:
        return sort_patches(self.model, super().get_combined_hook_patches(hooks)).host

    def patch_hooks(self, hooks: Any) -> None:
        self._hooking = True
        try:
            if self.cached_hook_patches.get(hooks):
                self._float_weights_change()
            super().patch_hooks(hooks)
            self.applied.clear_hooks(self)
            combined = super().get_combined_hook_patches(hooks)
            if ours := {key: stack for key, stack in combined.items() if layer_at(self.model, key) is not None}:
                with unrecorded():  # the results are kept for later steps
                    self.applied.set_hooks(self, hooks, ours, self.get_key_patches)
        finally:
            self._hooking = False

    def patch_hook_weight_to_device(
        self, hooks: Any, combined_patches: Any, key: str, *args: Any, **kwargs: Any
    ) -> None:
        # ComfyUI writes a hook into a float weight in place, and a text encoder keeps it there after encoding.
        weight = comfy.utils.get_attr(self.model, key)
        if self.is_clip and key not in self.hook_backup and weight.device == self.offload_device:
            self.unpin_weight(key)
            comfy.utils.set_attr_param(self.model, key, weight.clone())  # the input model has the same storage
        self._float_weights_change()
        super().patch_hook_weight_to_device(hooks, combined_patches, key, *args, **kwargs)

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        if self.hook_backup:
            self._float_weights_change()
        super().unpatch_hooks(*args, **kwargs)
        self.applied.clear_hooks(self)

    def clear_cached_hook_weights(self) -> None:
        super().clear_cached_hook_weights()
        self.applied.forget_hook_results()

    # Sampling and saving.

    def pre_run(self) -> None:
        usage.start_run(self.model)
        super().pre_run()

    def cleanup(self) -> None:
        residency.drop_prefetched()
        usage.finish_run(self.model)
        super().cleanup()

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, Any]:
        result: dict[str, Any] = super().model_state_dict_for_saving(model, prefix)
        for name, layer in quantized_layers(self.model if model is None else model).items():
            key = f"{name}.weight"
            for field in layer.weight.state_dict(key):
                result.pop(field, None)
            # Decoded only when the writer reaches it.
            entry = LazyCastingParam(
                self, prefix + key, torch.empty(layer.weight.shape, dtype=layer.dtype, device="meta")
            )
            result[key] = entry.to("cpu") if _REARRANGED_ON_SAVING.search(key) else entry
        return result


def adopt(patcher: Any, options: Options, report: Report) -> Any:
    """Finish a patcher whose own, unloaded tree has just been given quantized layers. Returns the one to use."""
    route_input_act()
    disband_groups(patcher.model)
    if options.fuse_blocks:
        from . import fused  # imports model families, which only a conversion needs

        report.notes.extend(fused.apply(patcher.model))
    patcher.size = 0
    patcher.clone_base_uuid, patcher.patches_uuid = uuid.uuid4(), uuid.uuid4()
    _mix_in(patcher)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, "w8a8", _after_clone)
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


def _unhook_other_encoders(model: torch.nn.Module) -> None:
    """Take hooks out of float weights that `model` may share. ComfyUI puts them back before their encoder runs."""
    for other in comfy.model_management.loaded_models():
        if other is not None and other.is_clip and other.hook_backup and other.model is not model:
            other.unpatch_hooks()


def _after_clone(original: Any, clone: Any) -> None:
    _mix_in(clone)  # a clone without dynamic VRAM is built from ComfyUI's plain class
    clone.size = original.size  # ComfyUI passes `model_size()`, which counts the original's LoRAs


def _mix_in(patcher: Any) -> None:
    if not isinstance(patcher, QuantizedPatcher):
        patcher.__class__ = _mixed(patcher.__class__)


@cache
def _mixed(base: type) -> type:
    return type(base.__name__, (QuantizedPatcher, base), {})
