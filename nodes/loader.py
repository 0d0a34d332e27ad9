"""The W8A8Loader node."""

from __future__ import annotations

from typing import Any

import folder_paths
from comfy_api.latest import io

from ..ops.convert.options import Options
from .host.files.loading import load_model, model_files
from .options import CATEGORY, option_inputs, report_output, report_socket

_FOLDER = "diffusion_models"


def loader_inputs() -> list[io.Input]:
    """The options of the loaders."""
    requantize = io.Boolean.Input(
        "requantize",
        default=False,
        optional=True,
        tooltip="Off: a file that is already INT8 or scaled FP8 is opened as it is. On: it is decoded and "
        "quantized as the options say, which rounds twice. Turn it on to run a scaled FP8 file in INT8.",
    )
    cache = io.Boolean.Input(
        "cache",
        default=False,
        optional=True,
        tooltip="Keep the quantized weights on disk, so that the next start opens them as it would an INT8 file. "
        "They also take less RAM. The report says where the files are. Your model file is never changed.",
    )
    inputs = option_inputs(group_size=requantize)
    inputs.insert(inputs.index(requantize) + 1, cache)
    return inputs


class W8A8Loader(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8Loader",
            display_name="W8A8 Load Diffusion Model",
            category=CATEGORY,
            description="Loads a diffusion model in INT8. A bf16, fp16, GGUF or unscaled FP8 file is quantized a layer "
            "at a time, to save RAM. INT8 and scaled FP8 files of any tool open as they are, unless requantize is on.",
            search_aliases=["int8", "quantize", "quantization", "unet loader"],
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=model_files(_FOLDER),
                    tooltip="A file in models/diffusion_models: float, FP8, INT8 or GGUF. A scaled FP8 file stays FP8 "
                    "unless requantize is on.",
                ),
                *loader_inputs(),
            ],
            outputs=[io.Model.Output(tooltip="The quantized model."), report_socket()],
        )

    @classmethod
    def execute(cls, unet_name: str, requantize: bool = False, cache: bool = False, **widgets: Any) -> io.NodeOutput:
        options = Options.of(**widgets)
        path = folder_paths.get_full_path_or_raise(_FOLDER, unet_name)
        return report_output(*load_model(path, options, requantize, cache))
