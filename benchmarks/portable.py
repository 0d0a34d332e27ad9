"""The path that GeForce cards take: the CUDA quantizer and the Triton GEMM, held to `mma.sync` and 99 KiB.

Triton reads its switch when it compiles, so this must have a process of its own. comfy-kitchen's kernel for
per-channel scales is of the same kind.
"""

from __future__ import annotations

import os
from functools import partial
from statistics import geometric_mean
from typing import Any

import comfy_kitchen
import torch
from shapes import SHAPES
from timing import gpu_times
from torch import Tensor

from comfyui_w8a8.kernels.gemm.dense_triton import gemm_dense
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.tuning import Tile, candidates
from comfyui_w8a8.kernels.runtime.device import card
from comfyui_w8a8.ops.feed import Feed

os.environ["DISABLE_MMA_V3"] = "1"


def _row(name: str, m: int, n: int, k: int, tiles: tuple[Tile, ...]) -> dict[str, Any]:
    x, w, bias = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), (n,)))
    codes, scale = Feed(w).int8(256)
    out = x.new_empty(m, n)

    def ours(tile: Tile) -> Tensor:
        return gemm_dense(*Feed(x).int8(256), codes, scale, Epilogue(bias), out, tile)

    kitchen = partial(comfy_kitchen.int8_linear, x, codes, scale[:, None], bias, x.dtype, convrot=True)
    times = gpu_times({"kitchen": kitchen} | {"-".join(map(str, t)): partial(ours, t) for t in tiles}, 4, 2)
    speedup = times["kitchen"] / min(time for rival, time in times.items() if rival != "kitchen")
    return {"layer": name, **{f"{r}_us": round(t, 1) for r, t in times.items()}, "best_over_kitchen": round(speedup, 3)}


@torch.inference_mode()
def run() -> list[dict[str, Any]]:
    tiles = candidates(card(torch.device("cuda")), -1)
    rows = [_row(name, *shape, tiles) for name, shape in SHAPES.items()]
    mean = geometric_mean(row["best_over_kitchen"] for row in rows)
    return [*rows, {"layer": "mean of ten", "best_over_kitchen": round(mean, 3)}]
