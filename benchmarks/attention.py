"""Attention kernels beside their peers, from bf16 q, k and v with every pre-pass counted.

FlashAttention-3 (`pip install fa3-fwd`) and comfy-kitchen's INT8 take part if they are installed.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from attention_quality import synthetic
from timing import gpu_times
from torch import Tensor

import comfyui_w8a8
from comfyui_w8a8.kernels.attention.table import ATTENTION
from comfyui_w8a8.ops.attention import exact
from comfyui_w8a8.ops.attention.call import Operands
from comfyui_w8a8.ops.attention.contest import planning_ms
from comfyui_w8a8.ops.attention.guard import sampled_error

Attend = Callable[[Operands], Tensor]

SHAPES = {  # heads, queries, keys, head dim
    "Flux": (24, 4608, 4608, 128),
    "Wan 14B": (40, 32760, 32760, 128),
    "Wan 14B, cross": (40, 32760, 512, 128),
    "SDXL": (20, 4096, 4096, 64),
}


def _installed(*modules: str) -> Any:
    for name in modules:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return None


def _flash3(module: Any, dtype: torch.dtype, call: Operands) -> Tensor:
    out = module.flash_attn_func(*(x.transpose(1, 2).to(dtype) for x in (call.q, call.k, call.v)))
    return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)


def _peers() -> Iterator[tuple[str, Attend]]:
    yield from exact.BACKENDS
    if flash3 := _installed("fa3_fwd_interface", "flash_attn_interface"):
        yield "FlashAttention-3", partial(_flash3, flash3, torch.bfloat16)
        yield "FlashAttention-3, FP8", partial(_flash3, flash3, torch.float8_e4m3fn)
    if kitchen := getattr(_installed("comfy_kitchen"), "int8_attention", None):
        yield "comfy-kitchen INT8", lambda call: kitchen(call.q, call.k, call.v)


def _ours(call: Operands) -> Iterator[tuple[str, Attend]]:
    """The public function, then every variant of every kernel that runs here, whatever the selector would take."""
    for precision in ("exact", "int8"):
        yield f"attention({precision})", lambda c, p=precision: comfyui_w8a8.attention(c.q, c.k, c.v, precision=p)
    device = call.q.device
    for kernel in ATTENTION.kernels:
        if kernel.backend != "tc" or kernel.obstacle(device):
            continue
        for problem in (call.problem, call.problem._replace(half_pv=True)):
            for config in ATTENTION.configs(kernel, problem, device):
                launch = ATTENTION.build(kernel, config, problem, device)
                name = f"{kernel.name} {config}{', 16-bit P.V' * problem.half_pv}"
                yield name, lambda c, launch=launch: launch(c.q, c.k, c.v, None, c.softmax_scale)


def kernels() -> Iterator[dict[str, Any]]:
    for shape, (heads, queries, keys, width) in SHAPES.items():
        gaussian, hard = (
            Operands(*synthetic(kind, heads, queries, keys, width, "cuda")) for kind in ("gaussian", "hard")
        )
        rivals, errors = {}, {}
        for name, attend in (*_peers(), *_ours(gaussian)):
            try:
                errors[name] = [round(100 * sampled_error(call, attend(call)), 2) for call in (gaussian, hard)]
                rivals[name] = partial(attend, gaussian)
            except (RuntimeError, NotImplementedError, ValueError) as error:
                yield {"case": shape, "variant": name, "note": f"does not run: {str(error).splitlines()[0][:100]}"}
        for name, micros in gpu_times(rivals).items():
            row = {"case": shape, "variant": name, "us": round(micros)}
            row["tflops"] = round(4 * heads * queries * keys * width / micros / 1e6)
            if name == "cuDNN":
                row["new_length_ms"] = round(planning_ms(dict(exact.BACKENDS)[name], gaussian, micros / 1e3))
            yield row | {"error_%": errors[name][0], "hard_error_%": errors[name][1]}


def run() -> list[dict[str, Any]]:
    rows = []
    for row in kernels():
        print(row, flush=True)  # the whole takes a minute
        rows.append(row)
    return rows
