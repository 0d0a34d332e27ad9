"""Hook (scheduled) LoRAs. ComfyUI applies those on float weights, and `AppliedPatches` the others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import comfy.model_management
import comfy.utils
import torch

from ....kernels.runtime.memory import unrecorded
from ..layer import layer_at
from .branches import sort_patches

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Base
else:
    _Base = object


class HookingPatcher(_Base):  # type: ignore[misc]
    """The part of `QuantizedPatcher` that switches hooks."""

    _hooking = False

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, Any]:
        return sort_patches(self.model, super().get_combined_hook_patches(hooks)).host

    def apply_hooks(self, *args: Any, **kwargs: Any) -> Any:
        self.current_hooks = self.applied.hooks  # a clone may have changed them since
        return super().apply_hooks(*args, **kwargs)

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
                    self.applied.set_hooks(self, hooks, ours)
            self.applied.hooks = hooks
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


def unhook_other_encoders(model: torch.nn.Module) -> None:
    """Take hooks out of float weights that `model` may share. ComfyUI puts them back before their encoder runs."""
    for other in comfy.model_management.loaded_models():
        if other is not None and other.is_clip and other.hook_backup and other.model is not model:
            other.unpatch_hooks()
