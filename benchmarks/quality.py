"""End-to-end error of every scheme on two trained encoders. Runs on the CPU and downloads the models."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from real_models import LOADERS, RealModel
from torch import Tensor

import comfyui_w8a8
from comfyui_w8a8.kernels.blockscale.ref import block_quant_ref
from comfyui_w8a8.kernels.quantize.ref import act_quant_ref
from comfyui_w8a8.kernels.weight_only.table import bnb_import_obstacle
from comfyui_w8a8.ops.schemes import SCHEMES
from comfyui_w8a8.ops.schemes.block import BLOCK_SCHEMES, TILED
from comfyui_w8a8.ops.schemes.fp8 import E4M3, FP8_SCHEMES


def _round_input(layer: comfyui_w8a8.QuantLinear, args: tuple[Tensor]) -> Tensor:
    """On the CPU these schemes multiply in float, which would flatter them. Round as their GPU quantizers do."""
    fmt, x = layer.runner.format, args[0].flatten(0, -2)
    if fmt.scheme in FP8_SCHEMES:
        codes, scale = act_quant_ref(x, dtype=E4M3, static_scale=layer.quant_weight.input_scale)
        return (codes.float() * scale[:, None]).view_as(args[0])
    tiled = fmt.scheme == TILED
    codes, scale = block_quant_ref(x, fmt.group, fmt.group if tiled else 1, tiled)
    return (codes * scale.T.repeat_interleave(fmt.group, 1)[:, : x.shape[1]]).view_as(args[0])


def measure(model: RealModel, **options: Any) -> dict[str, Any]:
    """SQNR in dB on held-out inputs, and the bits stored for each quantized weight, scales included."""
    module = model.fresh()
    layers = comfyui_w8a8.quantize_model(module, **options).quantized
    for record in layers:
        if record.scheme in (*BLOCK_SCHEMES, *FP8_SCHEMES) and options.get("backend") != "dequant":
            module.get_submodule(record.name).register_forward_pre_hook(_round_input)
    bits = 8 * sum(r.bytes_after for r in layers) / sum(r.out_features * r.in_features for r in layers)
    return {"layers": len(layers), "bits": round(bits, 2), "sqnr_db": round(model.sqnr(module), 1)}


def _cases() -> list[dict[str, str]]:
    cases = [{"scheme": scheme} for scheme in SCHEMES]
    cases += [{"scheme": "int4_weight", "group_size": size} for size in ("32", "64", "128")]
    cases += [{"scheme": "int8_convrot", "backend": "dequant"}]
    cases += [{"scheme": scheme, "backend": "sparse"} for scheme in ("int8_convrot", "int8_weight", "int4_weight")]
    if bnb_import_obstacle() is None:
        cases += [{"scheme": scheme, "backend": "bnb"} for scheme in ("int8_row", "int8_convrot")]
    return cases


def _rows(model: RealModel) -> list[dict[str, Any]]:
    @cache
    def calibration() -> Any:
        return comfyui_w8a8.calibrate(model.module, lambda: model.run(model.module, model.calibration), probes=0)

    half = model.fresh()
    half.load_state_dict({name: t.to(torch.bfloat16) for name, t in half.state_dict().items()}, assign=True)
    rows = [{"scheme": "bf16", "bits": 16, "sqnr_db": round(model.sqnr(half), 1)}]
    for case in _cases():
        # Only where it is required: with one, weights are rounded better too.
        stats = calibration() if case["scheme"] == "fp8_static" else None
        rows.append({**case, **measure(model, **case, calibration=stats, sparse_min_k=0)})
    return [{"model": model.name, **row} for row in rows]


def run() -> list[dict[str, Any]]:
    return [row for load in LOADERS.values() for row in _rows(load())]
