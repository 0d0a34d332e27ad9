"""The W8A8Doctor node."""

from __future__ import annotations

import gc

import comfy.model_management
import comfyui_version
from comfy_api.latest import io, ui

from ..kernels.runtime.device import indexed
from ..kernels.runtime.log import log
from ..ops.diagnosis.report import WORKSPACE_BYTES, diagnose
from .host.progress import conversion_device
from .options import CATEGORY


class W8A8Doctor(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8Doctor",
            display_name="W8A8 Doctor",
            category=CATEGORY,
            description="Checks every kernel on this machine, and times a transformer block in float, with W8A8 and "
            "with ComfyUI's own INT8. Paste its report into a bug report.",
            search_aliases=["int8", "diagnose", "benchmark"],
            is_output_node=True,
            inputs=[],
            outputs=[io.String.Output("report", display_name="report", tooltip="The findings, as text.")],
        )

    @classmethod
    def fingerprint_inputs(cls) -> float:
        return float("nan")  # never equal to the last one, so each run measures again

    @classmethod
    def execute(cls) -> io.NodeOutput:
        lines: list[str] = []

        def say(line: str) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            lines.append(line)

        try:
            diagnose(indexed(conversion_device(WORKSPACE_BYTES)), say, comfyui=comfyui_version.__version__)
        finally:
            gc.collect()
            comfy.model_management.soft_empty_cache()
            text = "\n".join(lines)
            log.info("W8A8 Doctor:\n%s", text)  # after an error too, which it helps to place
        return io.NodeOutput(text, ui=ui.PreviewText(text))
