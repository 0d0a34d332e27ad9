"""What the graphs of one sampling run share: a device, its memory, and the steps that are left."""

from __future__ import annotations

import comfy.model_management

from ....kernels.runtime.graphs import Graphs
from ..layer import Revision
from .program import Buffers

_SPARE_BYTES = 512 << 20  # beyond what ComfyUI keeps free. Dynamic VRAM must not start to evict during a capture.
# The graphs need the activations' memory once more. With less than 1.5 times that left, ComfyUI splits a batch.
_WORKING_SETS = 2.5


class Means:
    def __init__(self, graphs: Graphs, revision: Revision, steps: int) -> None:
        self.graphs, self.device, self.revision = graphs, graphs.device, revision
        self.steps_left = steps - 1  # after this one
        self.working_bytes = 0  # ComfyUI's estimate for the largest call so far
        self.buffers = Buffers(self.device)

    @property
    def nbytes(self) -> int:
        return self.buffers.nbytes and self.buffers.nbytes + self.working_bytes

    def has_room(self, buffer_sizes: list[int]) -> bool:
        needed = self.buffers.missing_bytes(buffer_sizes) + _WORKING_SETS * self.working_bytes
        return bool(self.graphs.free_bytes() > needed + _SPARE_BYTES + comfy.model_management.extra_reserved_memory())

    def release(self) -> None:
        self.buffers = Buffers(self.device)
        self.graphs.release()
