"""The W8A8Loader node."""

from __future__ import annotations

from typing import Any

import folder_paths
from comfy_api.latest import io

from .host.loading import load_model
from .options import CATEGORY, option_inputs, read_options, report_output, report_socket

_FOLDER = "diffusion_models"


class W8A8Loader(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8Loader",
            display_name="W8A8 Load Diffusion Model",
            category=CATEGORY,
            description="Loads a diffusion model in INT8. A float file is quantized a layer at a time, so it needs "
            "half the RAM. INT8 and FP8 files from other tools are recognised and opened as they are.",
            search_aliases=["int8", "quantize", "unet loader"],
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=folder_paths.get_filename_list(_FOLDER),
                    tooltip="A file in models/diffusion_models: float, FP8 or INT8.",
                ),
                *option_inputs(),
                # Saved workflows store values by position: a shared option that is added later must come after this.
                io.Boolean.Input(
                    "requantize",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Off: a file that is already INT8 or scaled FP8 is opened as it is. On: it is decoded and "
                    "quantized as the options say, which rounds twice. Use it for an FP8 file on a card without FP8.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The quantized model."), report_socket()],
        )

    @classmethod
    def execute(cls, unet_name: str, requantize: bool = False, **widgets: Any) -> io.NodeOutput:
        options = read_options(**widgets)
        return report_output(*load_model(folder_paths.get_full_path_or_raise(_FOLDER, unet_name), options, requantize))
