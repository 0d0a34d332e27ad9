"""The ComfyUI nodes. Only this package imports ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .attention import W8A8Attention
from .calibrate import W8A8Calibrate, W8A8CalibrateCLIP
from .calibration_files import W8A8LoadCalibration, W8A8SaveCalibration
from .checkpoint_loader import W8A8CheckpointLoader
from .compare import W8A8Compare
from .doctor import W8A8Doctor
from .loader import W8A8Loader
from .patch import W8A8Patch
from .patch_clip import W8A8PatchCLIP
from .save import W8A8Save

NODES: list[type[io.ComfyNode]] = [
    W8A8Patch,
    W8A8Loader,
    W8A8CheckpointLoader,
    W8A8PatchCLIP,
    W8A8Attention,
    W8A8Save,
    W8A8Calibrate,
    W8A8CalibrateCLIP,
    W8A8SaveCalibration,
    W8A8LoadCalibration,
    W8A8Compare,
    W8A8Doctor,
]


class W8A8Extension(ComfyExtension):  # type: ignore[misc]
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


async def comfy_entrypoint() -> W8A8Extension:
    return W8A8Extension()
