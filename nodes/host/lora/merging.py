"""Patches that are not plain LoRAs (DoRA, LoHa, LoKr, OFT, diffs, model merges): applied in float, quantized once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy.lora
import comfy.utils
import torch

from ....ops.convert.requantize import requantize
from ....ops.schemes import dequantize
from ....ops.weights import QuantWeight
from ..layer import QLinear
from .branches import Patch


def patched_float(
    weight: QuantWeight, patches: Sequence[Patch], key: str, device: torch.device, original_weights: Any = None
) -> torch.Tensor:
    """The weight as fp32 [N, K] on `device`, after ComfyUI has applied `patches` to it."""
    dense = dequantize(weight.to(device), torch.float32)
    patched: torch.Tensor = comfy.lora.calculate_weight(patches, dense, key, original_weights=original_weights)
    if patched.shape != dense.shape:
        raise ValueError(
            f"W8A8: a LoRA resizes {key} from {tuple(dense.shape)} to {tuple(patched.shape)}, which a quantized layer "
            f"cannot follow. Add {key.removesuffix('.weight')} to `exclude`."
        )
    return patched


def merge(
    weight: QuantWeight, patches: Sequence[Patch], key: str, device: torch.device, original_weights: Any = None
) -> QuantWeight:
    """`weight` with `patches` merged in, in the same format, on `device`. The same inputs give the same codes."""
    weight = weight.to(device)
    patched = patched_float(weight, patches, key, device, original_weights)
    if not bool(patched.isfinite().all()):
        raise ValueError(f"W8A8: the LoRA or merge on {key} gives NaN or infinite weights. Its file may be damaged.")
    return requantize(patched, weight, seed=comfy.utils.string_to_seed(key))


def baked_weight(patcher: Any, name: str) -> QuantWeight:
    """Layer `name`'s weight with all of the patcher's patches merged in; the stored codes if it has none."""
    key = f"{name}.weight"
    layer: QLinear = comfy.utils.get_attr(patcher.model, name)
    weight: QuantWeight = patcher.applied.stored_weight(key, layer)
    patches = patcher.patches.get(key)
    return merge(weight, patches, key, patcher.load_device) if patches else weight
