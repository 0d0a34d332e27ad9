"""The W8A8Calibrate and W8A8CalibrateCLIP nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from comfy_api.latest import io, ui

from ..ops.calibration.collect import MEMORY_GB, PROBES, calibrate
from .host.copy_tree import make_pristine
from .host.progress import Progress
from .host.sampling import Sampling, observable
from .options import CATEGORY, Calibration
from .sampler_inputs import custom_sampler_inputs, sampler_inputs


def _with_progress_bar(items: list[Any]) -> Iterator[Any]:
    progress = Progress(len(items))
    for item in items:
        progress.step()
        yield item


def _recording_inputs() -> list[io.Input]:
    advanced: dict[str, Any] = {"optional": True, "advanced": True}
    return [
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
    ]


def _outputs() -> list[io.Output]:
    return [
        Calibration.Output(display_name="calibration", tooltip="For the calibration input of a W8A8 node."),
        io.String.Output("report", display_name="report", tooltip="What was recorded."),
    ]


class W8A8Calibrate(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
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
                *_recording_inputs(),
                *custom_sampler_inputs(),
            ],
            outputs=_outputs(),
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
            probe_call=sampling.step_count // 3,  # the picture has a shape by then, and errors still have time to grow
            progress=_with_progress_bar,
            device=model.load_device,
        )
        return io.NodeOutput(result, str(result), ui=ui.PreviewText(str(result)))


class TextEncoder(torch.nn.Module):
    """A CLIP object's layers under their own names, with the `forward` that probes need. Reports show this name."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip
        for name, child in clip.cond_stage_model.named_children():
            self.add_module(name, child)

    def forward(self, prompt: str) -> Any:
        return self.clip.encode_from_tokens(self.clip.tokenize(prompt), return_pooled=True)


class W8A8CalibrateCLIP(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8CalibrateCLIP",
            display_name="W8A8 Calibrate Text Encoder",
            category=CATEGORY,
            description="Encodes some prompts with the float text encoder and records what its layers see, for "
            "W8A8 Patch Text Encoder.",
            has_intermediate_output=True,
            inputs=[
                io.Clip.Input("clip", tooltip="The float text encoder, from before any W8A8 node."),
                io.String.Input(
                    "prompts",
                    default="",
                    multiline=True,
                    placeholder="prompts, one a line",
                    tooltip="One prompt a line. Give dozens, as varied as those that you will use.",
                ),
                *_recording_inputs(),
            ],
            outputs=_outputs(),
        )

    @classmethod
    def execute(
        cls, clip: Any, prompts: str, calibration: Any = None, memory_gb: float = MEMORY_GB, probes: int = PROBES
    ) -> io.NodeOutput:
        lines = [line.strip() for line in prompts.splitlines() if line.strip()]
        if not lines:
            raise ValueError("W8A8: prompts is empty. Write some prompts like those that you will use, one a line.")
        make_pristine(clip.patcher)
        encoder = TextEncoder(clip)

        def run() -> None:
            for line in _with_progress_bar(lines):
                encoder(line)

        result = calibrate(
            encoder,
            run,
            earlier=calibration,
            memory_gb=memory_gb,
            probes=probes,
            progress=_with_progress_bar,
            device=clip.patcher.load_device,
        )
        return io.NodeOutput(result, str(result), ui=ui.PreviewText(str(result)))
