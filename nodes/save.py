"""The W8A8Save node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io, ui

from ..kernels.runtime.log import log
from ..ops.checkpoint.writer import check_target
from ..ops.text import printable
from .host.files.saving import save_patcher
from .host.written import files_lost, output_path, remember_file
from .options import CATEGORY

_DEFAULT_PREFIX = "diffusion_models/W8A8"


class W8A8Save(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8Save",
            display_name="W8A8 Save Model",
            category=CATEGORY,
            description="Saves a quantized model with its LoRAs merged in. Stock ComfyUI opens a dense INT8 file "
            "without this pack; sparse, block and low-bit files need the W8A8 loader.",
            search_aliases=["int8", "export model"],
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="A model from W8A8 Patch Model or W8A8 Load Diffusion Model."),
                io.String.Input(
                    "filename_prefix",
                    default=_DEFAULT_PREFIX,
                    tooltip="The start of the file's name, under the output folder. Loaders list the files that are "
                    "in output/diffusion_models. With a clip or a vae, the default stands for checkpoints/W8A8.",
                ),
                io.Clip.Input("clip", optional=True, tooltip="A text encoder to put in the file, as in a checkpoint."),
                io.Vae.Input("vae", optional=True, tooltip="A VAE to put in the file, as in a checkpoint."),
            ],
            outputs=[],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return files_lost()

    @classmethod
    def execute(cls, model: Any, filename_prefix: str, clip: Any = None, vae: Any = None) -> io.NodeOutput:
        if (clip or vae) and filename_prefix == _DEFAULT_PREFIX:
            filename_prefix = "checkpoints/W8A8"  # where checkpoint loaders look
        path = output_path(filename_prefix)
        check_target(path, overwrite=False)
        saved, warnings = save_patcher(model, path, clip, vae)
        remember_file(path)
        text = "\n".join([*(f"Warning: {printable(warning)}" for warning in warnings), str(saved)])
        log.info("W8A8: %s", text)
        return io.NodeOutput(ui=ui.PreviewText(text))
