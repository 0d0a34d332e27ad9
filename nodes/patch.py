"""The W8A8Patch node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..ops.convert.options import Options
from .host.linears import float32_notes
from .host.patching import patch_model
from .options import CATEGORY, option_inputs, report_output, report_socket


class W8A8Patch(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8Patch",
            display_name="W8A8 Patch Model (INT8)",  # the search finds by aliases, but ranks only by names
            category=CATEGORY,
            description="Runs a model's linear layers in INT8: faster steps and half the memory. "
            "The input model is not changed. LoRAs go before or after this node.",
            search_aliases=["int8", "quantize", "quantization"],
            has_intermediate_output=True,
            inputs=[io.Model.Input("model", tooltip="A model from any loader."), *option_inputs()],
            outputs=[io.Model.Output(tooltip="The quantized model."), report_socket()],
        )

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> io.NodeOutput:
        patched, report = patch_model(model, Options.of(**widgets))
        report.notes += float32_notes(model, report)
        return report_output(patched, report)
