"""The path that GeForce cards take, on the tiles that the pack picks, beside comfy-kitchen and Triton.

All three are held to `mma.sync`, and ours and Triton's to 99 KiB of shared memory. Quantizers are counted. The pack
reads its switch once, so this must have a process of its own.
"""

from __future__ import annotations

import os
from functools import partial
from statistics import geometric_mean
from typing import Any

import comfy_kitchen
import torch
from shapes import SHAPES
from timing import forced, gpu_times
from torch import Tensor

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.epilogue_triton import TritonTile
from comfyui_w8a8.kernels.gemm.table import GEMM, Gemm
from comfyui_w8a8.kernels.runtime.table import Launch
from comfyui_w8a8.ops.feed import Feed

os.environ["W8A8_DISABLE"] = "hopper"
TRITON_TILES = [(128, 128, 128, 4, 3), (128, 128, 64, 4, 4), (256, 128, 128, 8, 3), (128, 128, 128, 8, 3)]


def _row(name: str, m: int, n: int, k: int) -> dict[str, Any]:
    linear = torch.nn.Linear(k, n, device="cuda", dtype=torch.bfloat16)
    torch.nn.init.normal_(linear.weight, std=k**-0.5)
    x, layer = torch.randn(m, k, device="cuda", dtype=torch.bfloat16), QuantLinear.from_linear(linear)
    weight = layer.codes, layer.scale

    def through(gemm: Launch) -> Tensor:
        return gemm(*Feed(x).quantized(256), *weight, Epilogue(linear.bias), x.new_empty(m, n))

    problem = Gemm(m, n, k, x.dtype, bias=True)
    tiles = {
        str(tile): partial(through, forced(GEMM, "gemm_triton", problem, TritonTile(*tile))) for tile in TRITON_TILES
    }
    kitchen = partial(comfy_kitchen.int8_linear, x, *weight, linear.bias, x.dtype, convrot=True)
    times = gpu_times({"bf16": partial(linear, x), "kitchen": kitchen, "ours": partial(layer, x)} | tiles, 4)
    times["triton"] = min(times.pop(tile) for tile in tiles)
    kernel = max(layer.runner.kernels - {"quantize_cuda"})
    return {"layer": name, "kernel": kernel, **{f"{rival}_us": round(time, 1) for rival, time in times.items()}}


@torch.inference_mode()
def run() -> list[dict[str, Any]]:
    rows = [_row(name, *shape) for name, shape in SHAPES.items()]
    means = {
        f"over_{rival}": round(geometric_mean(row[f"{rival}_us"] / row["ours_us"] for row in rows), 3)
        for rival in ("bf16", "kitchen", "triton")
    }
    return [*rows, {"layer": "mean of ten"} | means]
