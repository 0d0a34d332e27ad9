"""The W8A8CheckpointLoader node."""

from __future__ import annotations

from typing import Any

import folder_paths
from comfy_api.latest import io

from ..ops.convert.options import Options
from .host.files.all_in_one import load_checkpoint
from .host.files.loading import model_files
from .loader import loader_inputs
from .options import CATEGORY, report_output, report_socket

_FOLDER = "checkpoints"


class W8A8CheckpointLoader(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8CheckpointLoader",
            display_name="W8A8 Load Checkpoint",
            category=CATEGORY,
            description="Loads an all-in-one checkpoint, such as SDXL, with its diffusion model in INT8. The text "
            "encoder and the VAE are loaded as Load Checkpoint loads them.",
            search_aliases=["int8", "quantize", "sdxl", "checkpoint loader"],
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "ckpt_name",
                    options=model_files(_FOLDER),
                    tooltip="A file in models/checkpoints: float, FP8, INT8 or GGUF. A scaled FP8 file stays FP8 "
                    "unless requantize is on.",
                ),
                *loader_inputs(),
            ],
            outputs=[
                io.Model.Output(tooltip="The quantized model."),
                io.Clip.Output(tooltip="The file's text encoder, unchanged. W8A8 Patch Text Encoder quantizes it."),
                io.Vae.Output(tooltip="The file's VAE, unchanged."),
                report_socket(),
            ],
        )

    @classmethod
    def execute(cls, ckpt_name: str, requantize: bool = False, cache: bool = False, **widgets: Any) -> io.NodeOutput:
        options = Options.of(**widgets)
        model, clip, vae, report = load_checkpoint(
            folder_paths.get_full_path_or_raise(_FOLDER, ckpt_name), options, requantize, cache
        )
        shown = report_output(model, report)
        return io.NodeOutput(model, clip, vae, shown.result[1], ui=shown.ui)
