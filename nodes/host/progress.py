"""What a long conversion needs from ComfyUI: a progress bar, the cancel button and room on the GPU."""

from __future__ import annotations

from collections.abc import Iterable

import comfy.model_management
import comfy.utils
import torch

from ...ops.convert.options import Options
from ...ops.convert.policy import LayerPlan
from ...ops.convert.weight import workspace_bytes
from ...ops.weights import QuantWeight


class Progress:
    """The running node's progress bar. Each step is also where a cancelled prompt stops."""

    def __init__(self, total: int) -> None:
        self._bar = comfy.utils.ProgressBar(total)

    def step(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        self._bar.update(1)


def conversion_device(plans: Iterable[LayerPlan], options: Options) -> torch.device:
    """ComfyUI's compute device, with room made on it to convert the largest of the planned layers."""
    device: torch.device = comfy.model_management.get_torch_device()
    if device.type != "cpu":
        room = max((workspace_bytes(plan, options) for plan in plans if plan.format is not None), default=0)
        comfy.model_management.free_memory(room, device)
    return device


def offloaded(weight: QuantWeight, device: torch.device) -> QuantWeight:
    """`weight.to(device)`, for a weight that has just been made on the conversion device."""
    if device.type != "cpu" or weight.codes.device == device:
        return weight.to(device)
    # A download into untouched RAM faults its pages in on one thread. Zeroing them first uses every core.
    return weight.map(lambda tensor: torch.zeros_like(tensor, device=device).copy_(tensor))
