"""Block INT8, FP8 and bitsandbytes layers against bf16, with the quantizer and the bias counted."""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from shapes import SHAPES
from timing import Rivals, gpu_times

from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import plan_format, quantize
from comfyui_w8a8.ops.schemes.fp8 import static_scale

# name: scheme, backend, changes to the format
CASES: dict[str, tuple[str, str, dict[str, int]]] = {
    "int8_block128": ("int8_block128", "tc", {}),
    "int8_block128_tiles": ("int8_block128_tiles", "tc", {}),
    "blocks of 64": ("int8_block128", "tc", {"group": 64}),
    "fp8_dynamic": ("fp8_dynamic", "tc", {}),
    "fp8_static": ("fp8_static", "tc", {}),
    "bnb": ("int8_row", "bnb", {}),
}


def rivals(m: int, n: int, k: int) -> Rivals:
    """One warmed-up call for bf16 and for each case that this machine runs on the backend that it names."""
    x, w, bias = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), (n,)))
    w /= k**0.5
    calls = {"bf16": partial(torch.nn.functional.linear, x, w, bias)}
    expected = calls["bf16"]()[-64:].float()
    for name, (scheme, backend, changes) in CASES.items():
        fmt = replace(plan_format(scheme, n, k), **changes)
        runner = Runner(name, fmt, backend)
        if runner.warm_up(x.device, x.dtype).backend != backend:
            continue
        weight = quantize(w, fmt)
        if scheme == "fp8_static":
            weight = replace(weight, input_scale=static_scale(x.abs().amax()))
        calls[name] = partial(runner, x, weight, bias)
        if not (calls[name]()[-64:] - expected).norm() < 0.05 * expected.norm():
            raise ArithmeticError(f"{name} gives a wrong result at {(m, n, k)}")
    return calls


def run() -> list[dict[str, Any]]:
    """Microseconds for each shape, then the geometric mean of each case's speed-up over bf16."""
    times = {shape: gpu_times(rivals(*sizes), milliseconds=10) for shape, sizes in SHAPES.items()}
    rows = [{"layer": shape, **{name: round(us, 1) for name, us in row.items()}} for shape, row in times.items()]
    names = next(iter(times.values()))
    means = {name: statistics.geometric_mean(row["bf16"] / row[name] for row in times.values()) for name in names}
    return [*rows, {"layer": "speed-up over bf16", **{name: round(mean, 2) for name, mean in means.items()}}]
