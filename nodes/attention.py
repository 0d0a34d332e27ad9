"""The W8A8Attention node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..kernels.runtime.log import log
from ..ops.attention import int8
from ..ops.attention.run import PRECISIONS, Settings, names_block
from ..ops.text import examples, printable, printable_lines
from .host import after_run
from .host.attention_state import KEY, block_names
from .options import CATEGORY


class W8A8Attention(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        default = Settings()
        return io.Schema(
            node_id="W8A8Attention",
            display_name="W8A8 Attention",
            category=CATEGORY,
            description="Runs a model's attention in INT8, or on the fastest 16-bit kernel of this card. "
            "The input model may be quantized or not, and is left unchanged.",
            search_aliases=["sage attention", "flash attention", "cudnn"],
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip="A model from any loader."),
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    default=default.precision,
                    tooltip="int8: this pack's kernels, for every call that they make faster and keep right. "
                    "exact: the fastest 16-bit kernel that this card has, with its set-up counted.",
                ),
                io.String.Input(
                    "exact_blocks",
                    default="",
                    optional=True,
                    tooltip="Blocks whose attention stays exact: numbers such as 0, 38-39, or names such as "
                    "double_blocks.0, single_blocks.[10-12].",
                ),
                io.Int.Input(
                    "exact_steps",
                    default=default.exact_steps,
                    min=0,
                    max=10000,
                    optional=True,
                    tooltip="The first steps of each sampler stay exact. They decide the picture's layout.",
                ),
                io.Float.Input(
                    "max_error",
                    default=default.max_error,
                    min=0.0,
                    max=100.0,
                    step=0.5,
                    optional=True,
                    advanced=True,
                    tooltip="Early in each run, a sample of each block's attention is compared with exact attention. "
                    "A block that is off by more than this many percent moves to 16 bits. 0 turns the check off.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with this attention."),
                io.String.Output("report", display_name="report", tooltip="What will run, and any warnings."),
            ],
        )

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> io.NodeOutput:
        from .host.attention import with_attention  # registering an op takes too long to do when ComfyUI starts

        settings = Settings.of(**widgets)
        clone, override = with_attention(model, settings)
        warnings, lines = _describe(model, settings)
        if override.earlier is not None:
            lines.append("An earlier node also sets attention. It sees each call first, and may keep it.")
        for warning in warnings:
            log.warning("W8A8: %s", printable(warning))
        text = printable_lines([f"Warning: {warning}" for warning in warnings] + lines)
        return io.NodeOutput(clone, text, ui=after_run.Shown(text, clone, KEY))


def _describe(model: Any, settings: Settings) -> tuple[list[str], list[str]]:
    """The report's warnings, and its other lines."""
    if settings.precision == "exact":
        return [], ["Attention runs on the fastest 16-bit kernel of this device."]
    warnings, lines = [], ["Attention runs in INT8 where that is right and faster, and else exact."]
    if reason := int8.obstacle(model.load_device):
        warnings.append(f"every attention call will run exact: {reason}.")
    elif int8.is_simulated(model.load_device):
        lines = ["Attention runs in INT8. A CPU shows the rounding, and is slower with it."]
    blocks = list(dict.fromkeys(block_names(model.model.diffusion_model).values()))
    named = {entry: [block for block in blocks if names_block(entry, block)] for entry in settings.exact_blocks}
    if idle := [entry for entry, found in named.items() if not found]:
        warnings.append(f"exact_blocks: {examples(idle)} names no block. This model has {examples(blocks) or 'none'}.")
    if kept := dict.fromkeys(block for found in named.values() for block in found):
        lines.append(f"Exact blocks: {examples([b for b in kept if not any(b.startswith(f'{o}.') for o in kept)])}.")
    if settings.exact_steps:
        lines.append(f"Exact steps: the first {settings.exact_steps} of each sampler.")
    guard = f"moves a block that is over {settings.max_error:g}% off to 16 bits" if settings.max_error else "is off"
    return warnings, [*lines, f"The guard {guard}."]
