"""The W8A8Calibrate node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from comfy_api.latest import io, ui

from ..ops.calibration.collect import MEMORY_GB, PROBES, calibrate
from .host.copy_tree import make_pristine
from .host.progress import Progress
from .host.sampling import Sampling, observable
from .options import CATEGORY, Calibration
from .sampler_inputs import sampler_inputs


def _with_progress_bar(items: list[Any]) -> Iterator[Any]:
    progress = Progress(len(items))
    for item in items:
        progress.step()
        yield item


class W8A8Calibrate(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        advanced: dict[str, Any] = {"optional": True, "advanced": True}
        return io.Schema(
            node_id="W8A8Calibrate",
            display_name="W8A8 Calibrate",
            category=CATEGORY,
            description="Samples the float model and records what its layers see. With the result, the other W8A8 "
            "nodes round more accurately, prune with far less damage, and know which layers are sensitive.",
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip="The float model, from before any W8A8 node."),
                *sampler_inputs(),
                Calibration.Input(
                    "calibration",
                    optional=True,
                    tooltip="An earlier calibration of this model to add to, made with another prompt.",
                ),
                io.Float.Input(
                    "memory_gb",
                    default=MEMORY_GB,
                    min=0.01,
                    max=1024.0,
                    step=0.01,
                    tooltip="The most RAM that this node's records may take. Chained nodes add up.",
                    **advanced,
                ),
                io.Int.Input(
                    "probes",
                    default=PROBES,
                    min=0,
                    max=10000,
                    tooltip="Extra calls of the model, to measure how sensitive each layer is. Only "
                    "sparse_fraction and quality_target need them. 0 skips them.",
                    **advanced,
                ),
            ],
            outputs=[
                Calibration.Output(display_name="calibration", tooltip="For the calibration input of a W8A8 node."),
                io.String.Output("report", display_name="report", tooltip="What was recorded."),
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, calibration: Any = None, memory_gb: float = MEMORY_GB, probes: int = PROBES, **settings: Any
    ) -> io.NodeOutput:
        sampling, model = Sampling(**settings), observable(model)
        make_pristine(model)  # a clone that is still loaded may have put other modules into the tree
        result = calibrate(
            model.get_model_object("diffusion_model"),
            lambda: sampling.run(model),
            earlier=calibration,
            memory_gb=memory_gb,
            probes=probes,
            probe_call=sampling.steps // 3,  # the picture has a shape by then, and errors still have time to grow
            progress=_with_progress_bar,
            device=model.load_device,
        )
        return io.NodeOutput(result, str(result), ui=ui.PreviewText(str(result)))
