"""Single layers with bias: ours, quantizer and rotation counted, beside bf16, comfy-kitchen and cuBLAS FP8."""

from __future__ import annotations

from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import comfy_kitchen
import torch
from shapes import OTHER_SHAPES, SHAPES, SMALL_SHAPES
from timing import call_times, gpu_times
from torch import Tensor

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.table import GEMM, Gemm
from comfyui_w8a8.ops.feed import Feed
from comfyui_w8a8.ops.select import select

Row = dict[str, Any]


def _rivals(m: int, n: int, k: int, act: str | None = None) -> dict[str, Callable[[], Tensor]]:
    linear = torch.nn.Linear(k, n, device="cuda", dtype=torch.bfloat16)
    torch.nn.init.normal_(linear.weight, std=k**-0.5)
    x = torch.randn(m, 2 * k if act else k, device="cuda", dtype=torch.bfloat16)
    layer = QuantLinear.from_linear(linear)
    codes, scale, group = layer.quant_weight.codes, layer.quant_weight.scale, layer.runner.format.rotation
    kitchen = {"convrot": True, "convrot_groupsize": group, "input_act": act}

    def bf16() -> Tensor:
        if act is None:
            return linear(x)
        hidden, gate = x.chunk(2, -1)
        return linear(4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(hidden / 25)))

    whole = {
        "bf16": bf16,
        "ours": lambda: layer(x, act),
        "kitchen": lambda: comfy_kitchen.int8_linear(x, codes, scale, linear.bias, x.dtype, **kitchen),
    }
    if act is not None:
        return whole
    a, a_scale = Feed(x).quantized(group)
    a8, w8, one = x.to(torch.float8_e4m3fn), (linear.weight * k**0.5).to(torch.float8_e4m3fn), a_scale[0].clone()
    out, twin, epilogue = x.new_empty(m, n), torch.empty_like(x), Epilogue(linear.bias)
    gemm = select(GEMM, Gemm(m, n, k, x.dtype, bias=True), x.device).launch
    parts = {
        "quantizer": lambda: Feed(x).quantized(group)[0],
        "copy": lambda: twin.copy_(x),
        "gemm": lambda: gemm(a, a_scale, codes, scale, epilogue, out),
    }
    if n % 16 == 0:
        parts["fp8_gemm"] = lambda: torch._scaled_mm(a8, w8.T, one, one, out_dtype=x.dtype, use_fast_accum=True)
    return whole | parts


def _row(name: str, shape: tuple[int, int, int], act: str | None = None) -> Row:
    rivals = _rivals(*shape, act)
    expected = rivals["bf16"]()[-256:].float()
    row: Row = {"layer": name, "shape": shape}
    row |= {f"{rival}_us": round(time, 1) for rival, time in gpu_times(rivals, 10).items()}
    for rival in ("ours", "kitchen"):
        row[f"{rival}_speedup"] = round(row["bf16_us"] / row[f"{rival}_us"], 3)
        row[f"{rival}_error"] = round(float((rivals[rival]()[-256:] - expected).norm() / expected.norm()), 5)
    if act is None:  # the quantizer moves three bytes a value, the copy four
        row["quantizer_share_of_copy"] = round(0.75 * row["copy_us"] / row["quantizer_us"], 2)
    if name in SMALL_SHAPES:
        for rival in ("bf16", "ours", "kitchen"):
            row[f"{rival}_host_us"], row[f"{rival}_wall_us"] = (round(t, 1) for t in call_times(rivals[rival]))
    return row


def _mean(name: str, rows: list[Row]) -> Row:
    return {"layer": name} | {
        f"{rival}_speedup": round(geometric_mean(row["bf16_us"] / row[f"{rival}_us"] for row in rows), 3)
        for rival in ("ours", "kitchen")
    }


@torch.inference_mode()
def run() -> list[Row]:
    ten, other, small = ([_row(*entry) for entry in shapes.items()] for shapes in (SHAPES, OTHER_SHAPES, SMALL_SHAPES))
    situ = _row("moss.situ+down", SHAPES["moss.down"], "situ")
    return [*ten, _mean("mean of ten", ten), *other, _mean("mean of others", other), *small, situ]
