"""The W8A8PatchCLIP node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..ops.convert.options import Options
from .host.patching import patch_clip
from .options import CATEGORY, option_inputs, report_output, report_socket


class W8A8PatchCLIP(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8PatchCLIP",
            display_name="W8A8 Patch Text Encoder",
            category=CATEGORY,
            description="Runs a text encoder's linear layers in INT8, in half the memory. The input is not changed.",
            search_aliases=["int8", "quantize", "quantization"],
            has_intermediate_output=True,
            inputs=[io.Clip.Input("clip", tooltip="A text encoder from any loader."), *option_inputs()],
            outputs=[io.Clip.Output(tooltip="The quantized text encoder."), report_socket()],
        )

    @classmethod
    def execute(cls, clip: Any, **widgets: Any) -> io.NodeOutput:
        return report_output(*patch_clip(clip, Options.of(**widgets)))
