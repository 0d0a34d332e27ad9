"""The W8A8Compare node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io, ui

from .comparison.sheet import draw
from .host.comparing import compare
from .host.sampling import Sampling
from .options import CATEGORY
from .sampler_inputs import custom_sampler_inputs, sampler_inputs


class W8A8Compare(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8Compare",
            display_name="W8A8 Compare",
            category=CATEGORY,
            description="Samples two models with one seed. Shows both results, their difference and each layer's "
            "error, with SNR, time a step and memory.",
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("reference", tooltip="The model to measure against, usually the float one."),
                io.Model.Input("candidate", tooltip="The model to judge, with the same LoRAs as the reference."),
                *sampler_inputs(),
                io.Vae.Input("vae", optional=True, tooltip="Without it, the pictures are rough latent previews."),
                *custom_sampler_inputs(),
            ],
            outputs=[
                io.Image.Output(tooltip="Both results, their difference, and a chart of error by layer."),
                io.String.Output("report", display_name="report", tooltip="The figures, as text."),
            ],
        )

    @classmethod
    def execute(cls, reference: Any, candidate: Any, vae: Any = None, **settings: Any) -> io.NodeOutput:
        result = compare(reference, candidate, Sampling(**settings), vae)
        return io.NodeOutput(draw(result), str(result), ui=ui.PreviewText(str(result)))
