"""Holding new codes once under dynamic VRAM.

ComfyUI copies each layer into a pinned buffer of its own, unless the layer has one already. That costs a file's codes
nothing, but doubles those that we made. So these are laid out as such a buffer, pinned in place, and lent to it.
"""

from __future__ import annotations

from typing import Any

import comfy.model_management
import comfy.utils
import numpy as np
import torch
from torch import Tensor

from ...ops.checkpoint.overlap import Downloads
from . import compat
from .eviction import eviction_order
from .layer import QLinear
from .layout import unwrap


def gather(layer: QLinear, downloads: Downloads) -> None:
    """Move the layer's weight and bias, from any device, into one buffer in RAM, once `downloads` is closed."""
    buffer = torch.from_numpy(np.empty(compat.gathered_size(layer), np.uint8))  # NumPy asks for huge pages
    wrapped, bias = compat.read_bytes(layer, buffer)
    weight = unwrap(wrapped)
    for name, tensor in layer.quant.tensors().items():
        (downloads.copy if name == "codes" else Tensor.copy_)(getattr(weight, name), tensor)
    layer.store(weight)
    if bias is not None:
        comfy.utils.set_attr_param(layer, "bias", bias.copy_(layer.bias))


def gathered(layer: QLinear) -> Tensor | None:
    """The buffer that `gather` made, if the layer's weight and bias are still in it."""
    storage = layer.quant.codes.untyped_storage()
    if not (compat.can_lend() and layer.quant.codes.is_cpu) or storage.nbytes() != compat.gathered_size(layer):
        return None
    parts = (*layer.quant.tensors().values(), *(() if layer.bias is None else (layer.bias,)))
    if any(part.untyped_storage().data_ptr() != storage.data_ptr() for part in parts):
        return None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


class Loans:
    """One model's lent buffers. It keeps them alive for as long as they are pinned."""

    def __init__(self) -> None:
        self._lent: dict[Any, Tensor] = {}
        self._pinned: dict[Any, Tensor] = {}

    def lend(self, model: torch.nn.Module) -> None:
        """The layers that are streamed first are pinned first, and unpinned last."""
        for layer in eviction_order(model):
            if layer not in self._lent and (buffer := gathered(layer)) is not None and compat.lend_pin(layer, buffer):
                self._lent[layer] = buffer
        for layer, buffer in [loan for loan in self._lent.items() if loan[0] not in self._pinned]:
            if not compat.make_room_to_pin(buffer.nbytes):
                return  # the others are only slower to upload
            if comfy.model_management.pin_memory(buffer):
                self._pinned[layer] = buffer

    def unpin(self, nbytes: float) -> int:
        freed = 0
        while self._pinned and freed < nbytes:
            _, buffer = self._pinned.popitem()
            comfy.model_management.unpin_memory(buffer)
            freed += buffer.nbytes
        return freed

    def take_back(self) -> None:
        self.unpin(float("inf"))
        while self._lent:
            compat.take_pin_back(self._lent.popitem()[0])
