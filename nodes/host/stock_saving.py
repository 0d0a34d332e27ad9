"""What ComfyUI's own save nodes get from a quantized model: float weights with the patches merged in."""

from __future__ import annotations

from typing import Any

import torch
from comfy.model_patcher import LazyCastingParam

from .layer import QLinear
from .merging import patched_float


class _FloatWeight:
    """Stands in for the patcher behind a `LazyCastingParam`, which asks for each weight as it is written."""

    def __init__(self, patcher: Any, layer: QLinear) -> None:
        self.patcher, self.layer, self.load_device = patcher, layer, patcher.load_device

    def patch_weight_to_device(self, key: str, **_: Any) -> torch.Tensor:
        stored = self.patcher.applied.stored_weight(key, self.layer)
        return patched_float(stored, self.patcher.patches.get(key, ()), key, self.load_device).to(self.layer.dtype)


def float_entry(patcher: Any, layer: QLinear, key: str) -> torch.Tensor:
    """A state-dict entry of the weight's float shape that takes no memory until the writer reaches it."""
    shape = torch.empty(layer.out_features, layer.in_features, dtype=layer.dtype, device="meta")
    return LazyCastingParam(_FloatWeight(patcher, layer), key, shape)  # type: ignore[no-any-return]
