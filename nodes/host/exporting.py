"""What stock nodes see of a quantized model when they merge it, extract a LoRA from it or save it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import comfy.utils
import torch
from comfy.model_patcher import LazyCastingParam
from comfy_kitchen.tensor import QuantizedTensor

from .layer import layer_at, quantized_layers
from .layout import ExportedWeight, LayerTag, is_wrapped, wrap
from .lora.merging import float_reader

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Base
else:
    _Base = object

# CLIP weights that ComfyUI joins or transposes for an SD2 or SDXL checkpoint, which takes real tensors.
REARRANGED_ON_SAVING = re.compile(r"text_model\..*\.[qkv]_proj\.|text_projection\.")


class ExportingPatcher(_Base):  # type: ignore[misc]
    """The part of `QuantizedPatcher` that hands out weights."""

    _listing_weights = False

    def model_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        result: dict[str, Any] = super().model_state_dict(*args, **kwargs)
        if self._listing_weights:
            return {key: value for key, value in result.items() if _is_weight(self.model, key)}
        ours = (key for key, value in result.items() if is_wrapped(value))
        return result | {key: ExportedWeight.of(result[key]) for key in ours}

    def get_key_patches(self, *args: Any, **kwargs: Any) -> dict[str, list[Any]]:
        self._listing_weights = True
        try:
            result: dict[str, list[Any]] = super().get_key_patches(*args, **kwargs)
        finally:
            self._listing_weights = False
        for key, stack in result.items():
            if (layer := layer_at(self.model, key)) is None:
                continue
            weight = self.applied.stored_weight(key, layer)
            if not self._hooking:  # a model merge keeps the result, which would hold VRAM after this model is unloaded
                weight = weight.to(self.offload_device)
            stack[0] = wrap(weight, layer.dtype, LayerTag(layer.tag.name)), float_reader(self, key)
        return result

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
            result[key] = entry.to("cpu") if REARRANGED_ON_SAVING.search(key) else entry
        return result


def _is_weight(model: torch.nn.Module, key: str) -> bool:
    """Whether a key of the state dict is something to merge, and not the scale or the config of a quantized weight."""
    path, _, name = key.rpartition(".")
    module = comfy.utils.get_attr(model, path) if path else model
    return name in ("weight", "bias") or not isinstance(getattr(module, "weight", None), QuantizedTensor)
