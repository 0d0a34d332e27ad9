"""Patches that are not plain LoRAs (DoRA, LoHa, LoKr, OFT, diffs, model merges): applied in float, quantized once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import comfy.lora
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ....ops.convert.requantize import is_original, requantize
from ....ops.schemes import dequantize
from ....ops.weights import QuantWeight
from ..gguf_layers import decoded
from ..layer import QLinear
from ..layout import unwrap
from .branches import Patch

_FLOAT_MODEL = "w8a8_float_model"


def remember_float_model(patcher: Any, source: Any) -> None:
    """Let merges on `patcher` and its clones start from the weights of `source`, for as long as others keep those."""
    while source.parent is not None and source.parent.model is source.model:  # the one that outlives its clones
        source = source.parent
    patcher.attachments.setdefault(_FLOAT_MODEL, weakref.ref(source))


def _original(float_model: Any, key: str, weight: QuantWeight) -> Tensor | None:
    """The float32 weight that `weight` was rounded from, on the same device, if it is still there and unchanged."""
    source, found = float_model and float_model(), None
    if source is None:
        return None
    if key in source.backup:
        found = source.backup[key].weight
    elif key in source.hook_backup:
        found = source.hook_backup[key][0]
    else:
        with suppress(AttributeError):  # a node has replaced the module
            found = comfy.utils.get_attr(source.model, key)
    if found is None or found.is_meta:
        return None
    found = decoded(found).detach().to(weight.codes.device).to(torch.float32)
    dense: Tensor = found.dequantize() if isinstance(found, QuantizedTensor) else found
    return dense if is_original(dense, weight) else None


def float_reader(patcher: Any, key: str) -> Callable[..., Tensor]:
    """What turns the wrapped weight at `key` into floats when it is merged into another model."""
    float_model = patcher.attachments.get(_FLOAT_MODEL)

    def read(wrapped: Tensor, **_: Any) -> Tensor:
        if not isinstance(wrapped, QuantizedTensor):
            return wrapped
        original = _original(float_model, key, unwrap(wrapped))
        return dequantize(unwrap(wrapped), wrapped.dtype) if original is None else original.to(wrapped.dtype, copy=True)

    return read


def patched_float(dense: Tensor, patches: Sequence[Patch], key: str) -> Tensor:
    """A copy of the float32 weight, after ComfyUI has applied `patches` to it."""
    unpatched = {key: [(dense, lambda weight, **_: weight)]}
    return comfy.lora.calculate_weight(patches, dense.clone(), key, original_weights=unpatched)  # type: ignore[no-any-return]


def merge(patcher: Any, weight: QuantWeight, key: str, patches: Sequence[Patch]) -> QuantWeight:
    """The stored `weight` with `patches` merged in, on the load device; `weight` itself if they change nothing."""
    stored = weight.to(patcher.load_device)
    original = _original(patcher.attachments.get(_FLOAT_MODEL), key, stored)
    patched = patched_float(dequantize(stored) if original is None else original, patches, key)
    if not bool(patched.isfinite().all()):
        raise ValueError(f"W8A8: the LoRA or merge on {key} gives NaN or infinite weights. Its file may be damaged.")
    merged = requantize(patched, stored, comfy.utils.string_to_seed(key), original)
    return weight if merged is stored else merged


def baked_weight(patcher: Any, name: str) -> QuantWeight:
    """Layer `name`'s weight with all of the patcher's patches merged in; the stored codes if it has none."""
    key = f"{name}.weight"
    layer: QLinear = comfy.utils.get_attr(patcher.model, name)
    weight: QuantWeight = patcher.applied.stored_weight(key, layer)
    patches = patcher.patches.get(key)
    return merge(patcher, weight, key, patches) if patches else weight
