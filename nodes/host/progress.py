"""What a long conversion needs from ComfyUI: a progress bar, the cancel button and room on the GPU."""

from __future__ import annotations

import comfy.model_management
import comfy.utils
import torch
from comfy.cli_args import args


class Progress:
    """The running node's progress bar. Each step is also where a cancelled prompt stops."""

    def __init__(self, total: int) -> None:
        self._bar = comfy.utils.ProgressBar(total)

    def step(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        self._bar.update(1)


def conversion_device(room: int) -> torch.device:
    """ComfyUI's compute device, with `room` bytes made free on it."""
    device: torch.device = comfy.model_management.get_torch_device()
    if device.type != "cpu":
        comfy.model_management.free_memory(room, device)
    return device


def may_pin() -> bool:
    return not getattr(args, "disable_pinned_memory", False)
