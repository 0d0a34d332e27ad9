"""The widgets and the report output that the nodes share."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..kernels.runtime.log import log
from ..ops.convert.options import BACKENDS, GROUP_CHOICES, SITU_MODES, Options
from ..ops.convert.report import Report
from ..ops.schemes import SCHEMES
from .host import after_run, usage

CATEGORY = "W8A8"
Calibration = io.Custom("W8A8_CALIBRATION")

_LARGEST_WIDTH = 1 << 20


def option_inputs(**after: io.Input) -> list[io.Input]:
    """The shared options, with each of a node's own inputs right after the option that its keyword names.

    Saved workflows store widget values by position. So a new option goes last in `_shared_inputs`, and a node's own
    input names the option that was last when it was added, which fixes its place for good.
    """
    inputs = _shared_inputs()
    for name, own in after.items():
        inputs.insert([item.id for item in inputs].index(name) + 1, own)
    return inputs


def _shared_inputs() -> list[io.Input]:
    default = Options()
    advanced: dict[str, Any] = {"optional": True, "advanced": True}
    return [
        io.Combo.Input(
            "backend",
            options=list(BACKENDS),
            default=default.backend,
            tooltip="What runs the layers. auto: the fastest that this machine has, and it never prunes. tc: this "
            "pack's tensor-core kernels. sparse: prunes half the weights (2:4), which costs quality. int_mm: "
            "PyTorch's INT8 matmul. dequant: small weights, float math. bnb: bitsandbytes.",
        ),
        io.Int.Input(
            "sparse_min_k",
            default=default.sparse_min_k,
            min=0,
            max=_LARGEST_WIDTH,
            tooltip="With the sparse backend, layers with fewer input features than this are not pruned.",
        ),
        io.Combo.Input(
            "situ",
            options=list(SITU_MODES),
            default=default.situ,
            tooltip="For models that use the SiTU activation: compute it inside the quantizer (fused), in a kernel "
            "of its own (separate), or leave it to the model (off). Other models are not affected.",
        ),
        io.Combo.Input(
            "scheme",
            options=list(SCHEMES),
            default=default.scheme,
            tooltip="The number format. int8_convrot, the same as ComfyUI's own INT8, suits nearly every model. "
            "Schemes that end in _weight keep activations in float: they save memory, not time.",
            **advanced,
        ),
        io.Int.Input(
            "min_features",
            default=default.min_features,
            min=0,
            max=_LARGEST_WIDTH,
            tooltip="Layers with a smaller input or output than this stay as they are.",
            **advanced,
        ),
        io.String.Input(
            "exclude",
            default="",
            multiline=True,
            placeholder="exclude, for example: double_blocks.0, *.modulation.*",
            tooltip="Layers to leave alone, as name patterns with *, one a line or with commas between. "
            "Embedders, heads and routers are left alone already.",
            **advanced,
        ),
        io.String.Input(
            "overrides",
            default="",
            multiline=True,
            placeholder="overrides, for example: *.linear2 = int8_weight",
            tooltip="Lines of 'pattern = scheme' or 'pattern = float'. The last match wins, also over the built-in "
            "rule for sensitive layers.",
            **advanced,
        ),
        Calibration.Input(
            "calibration",
            optional=True,
            tooltip="From W8A8 Calibrate, W8A8 Calibrate Text Encoder or W8A8 Load Calibration.",
        ),
        io.Float.Input(
            "sparse_fraction",
            default=default.sparse_fraction,
            min=0.0,
            max=1.0,
            step=0.05,
            tooltip="With the sparse backend, the share of the eligible work to prune, least sensitive layers first.",
            **advanced,
        ),
        io.Boolean.Input(
            "fuse_blocks",
            default=default.fuse_blocks,
            tooltip="Run the norms, modulation and residuals of the model's blocks inside the kernels, which is "
            "faster. Turn it off to rule it out when another node misbehaves.",
            **advanced,
        ),
        io.Int.Input(
            "sparse_rank",
            default=default.sparse_rank,
            min=0,
            max=1024,
            step=16,
            tooltip="With the sparse backend and a calibration, the rank of the correction that each pruned layer "
            "gets. Higher is more accurate, and costs time and memory as a LoRA of that rank does.",
            **advanced,
        ),
        io.Float.Input(
            "quality_target",
            default=default.quality_target,
            min=0.0,
            max=100.0,
            step=1.0,
            tooltip="With a calibration, moves the most sensitive layers to weight-only or float until the estimated "
            "SNR of one step reaches this many dB. 0 is off.",
            **advanced,
        ),
        io.Combo.Input(
            "group_size",
            options=list(GROUP_CHOICES),
            default=default.group_size,
            tooltip="Weights that share a scale in int4_weight and int8_weight: fewer are more exact and a little "
            "larger. auto is 128 for INT4 and a whole channel for INT8. In overrides, write int4_weight:64.",
            **advanced,
        ),
        io.Boolean.Input(
            "replay",
            default=default.replay,
            tooltip="Where Python is slower than the GPU, run later steps as CUDA graphs. The picture is the same. "
            "Text encoders are not replayed.",
            **advanced,
        ),
    ]


def report_socket() -> io.Output:
    return io.String.Output("report", display_name="report", tooltip="What was converted, what was not, and why.")


def report_output(value: Any, report: Report) -> io.NodeOutput:
    """`value` and the report as a node's outputs. The report is also shown on the node, and logged."""
    text = str(report)
    report.log_warnings()
    log.info("W8A8: quantized %d of %d linear layers.", len(report.quantized), len(report.layers))
    return io.NodeOutput(value, text, ui=after_run.Shown(text, getattr(value, "patcher", value), usage.KEY))
