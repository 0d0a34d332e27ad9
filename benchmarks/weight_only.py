"""Weight-only formats beside bf16 and PyTorch's INT4 kernel, from a cold L2."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from timing import forced, gpu_times
from torch import Tensor

from comfyui_w8a8.kernels.weight_only.packing import unpack
from comfyui_w8a8.kernels.weight_only.table import MATMUL, Matmul
from comfyui_w8a8.ops.engines.float_input import parts
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import plan_format, quantize
from comfyui_w8a8.ops.schemes.weight_only import layout_of
from comfyui_w8a8.ops.sparsity import magnitude_mask
from comfyui_w8a8.ops.weights import QuantWeight

# (outputs, inputs): token counts. The first is a modulation layer of Flux.1.
CASES = {(18432, 3072): (1, 16, 64, 128, 512, 4096), (14336, 4096): (1, 16)}
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "int8": ("int8_weight", {}),
    "fp6": ("fp6_weight", {}),
    "fp5": ("fp5_weight", {}),
    "int4:32": ("int4_weight", {"group": 32}),
    "int4": ("int4_weight", {}),
    "int8 2:4": ("int8_weight", {"sparse": True}),
    "int4 2:4": ("int4_weight", {"sparse": True}),
}


def torch_int4(weight: QuantWeight) -> Callable[[Tensor], Tensor]:
    """The same codes through `_weight_int4pack_mm`, which computes `(code - 8) * scale + offset`."""
    assert weight.zero is not None
    codes = unpack(weight.codes, 4, weight.format.in_features)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    offset = (8 - weight.zero.bfloat16()) * weight.scale
    table = torch.stack([weight.scale.T, offset.T], -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, weight.format.group, table)


def rivals(n: int, k: int) -> tuple[dict[str, Callable[[Tensor], Tensor]], dict[str, Callable[[Tensor], Tensor]]]:
    """Layers without bias: those for any token count, and those meant for a few tokens only."""
    w = (0.02 * torch.randn(n, k, device="cuda")).bfloat16()
    always: dict[str, Callable[[Tensor], Tensor]] = {"bf16": lambda x: torch.nn.functional.linear(x, w)}
    few = {}
    for name, (scheme, changes) in FORMATS.items():
        fmt = replace(plan_format(scheme, n, k), **changes)
        weight = quantize(w * magnitude_mask(w) if fmt.sparse else w, fmt)
        always[name] = partial(Runner(name, fmt), weight=weight, bias=None)
        if name == "int4":
            few["torch int4"] = torch_int4(weight)
        if name in ("int8", "int4"):
            few[f"{name} in Triton"] = partial(_portable, weight)
    return always, few


def _portable(weight: QuantWeight, x: Tensor) -> Tensor:
    return forced(MATMUL, "weight_only_triton", Matmul(len(x), layout_of(weight.format), x.dtype))(
        x, *parts(weight), None
    )


def run() -> list[dict[str, Any]]:
    rows = []
    for (n, k), token_counts in CASES.items():
        always, few = rivals(n, k)
        for tokens in token_counts:
            x = torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16)
            layers = always | few if tokens <= 128 else always
            times = gpu_times({name: partial(layer, x) for name, layer in layers.items()}, milliseconds=4)
            for name, time in times.items():
                case = {"shape": f"{n}x{k}", "tokens": tokens, "format": name}
                rows.append(case | {"us": round(time, 1), "speedup": round(times["bf16"] / time, 2)})
    return rows
