"""Which number types a device can hold."""

from __future__ import annotations

from functools import cache

import torch


@cache
def device_holds(device: torch.device, dtype: torch.dtype) -> bool:
    """Apple's GPUs lack the FP8 types, so such tensors must be decoded before they are moved there."""
    if device.type in ("cpu", "cuda", "meta") or dtype.itemsize > 1 or not dtype.is_floating_point:
        return True
    try:
        torch.zeros(1).to(dtype).to(device).float()
    except (TypeError, RuntimeError):
        return False
    return True
