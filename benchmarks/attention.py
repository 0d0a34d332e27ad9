"""Attention kernels beside their peers, from bf16 q, k and v with every pre-pass counted; then whole steps.

FlashAttention-3 (`pip install fa3-fwd`) and comfy-kitchen's INT8 take part if they are installed.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import step_timing
import torch
from attention_quality import synthetic
from step_models import FLUX, WAN, Architecture
from step_variants import compare
from timing import gpu_times
from torch import Tensor

import comfyui_w8a8
from comfyui_w8a8.kernels.attention.table import ATTENTION
from comfyui_w8a8.nodes.host.attention_state import last_run
from comfyui_w8a8.ops.attention import exact
from comfyui_w8a8.ops.attention.call import Call
from comfyui_w8a8.ops.attention.guard import sampled_error

Attend = Callable[[Call], Tensor]

SHAPES = {  # heads, queries, keys, head dim
    "Flux": (24, 4608, 4608, 128),
    "Wan 14B": (40, 32760, 32760, 128),
    "Wan 14B, cross": (40, 32760, 512, 128),
    "SDXL": (20, 4096, 4096, 64),
}
MODELS = {
    "Flux.1": FLUX,
    "Wan 14B, 4 blocks": WAN,
    "Wan 1.3B": replace(WAN, config=dict(dim=1536, num_heads=12, ffn_dim=8960, num_layers=30)),
}
VARIANTS = ("bf16", "bf16+cudnn", "bf16+attention", "w8a8", "w8a8+exact", "w8a8+attention")


def _installed(*modules: str) -> Any:
    for name in modules:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return None


def _flash3(module: Any, dtype: torch.dtype, call: Call) -> Tensor:
    out = module.flash_attn_func(*(x.transpose(1, 2).to(dtype) for x in (call.q, call.k, call.v)))
    return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)


def _peers() -> Iterator[tuple[str, Attend]]:
    yield from exact.BACKENDS
    if flash3 := _installed("fa3_fwd_interface", "flash_attn_interface"):
        yield "FlashAttention-3", partial(_flash3, flash3, torch.bfloat16)
        yield "FlashAttention-3, FP8", partial(_flash3, flash3, torch.float8_e4m3fn)
    if kitchen := getattr(_installed("comfy_kitchen"), "int8_attention", None):
        yield "comfy-kitchen INT8", lambda call: kitchen(call.q, call.k, call.v)


def _ours(call: Call) -> Iterator[tuple[str, Attend]]:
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


def kernels(shapes: Mapping[str, tuple[int, ...]] = SHAPES, device: str = "cuda") -> Iterator[dict[str, Any]]:
    for shape, (heads, queries, keys, width) in shapes.items():
        gaussian, hard = (Call(*synthetic(kind, heads, queries, keys, width, device)) for kind in ("gaussian", "hard"))
        rivals, errors = {}, {}
        for name, attend in (*_peers(), *_ours(gaussian)):
            try:
                errors[name] = [round(100 * sampled_error(call, attend(call)), 2) for call in (gaussian, hard)]
                rivals[name] = partial(attend, gaussian)
            except (RuntimeError, NotImplementedError, ValueError) as error:
                yield {"case": shape, "variant": name, "note": f"does not run: {str(error).splitlines()[0][:100]}"}
        for name, micros in gpu_times(rivals).items():
            speed = {"us": round(micros), "tflops": round(4 * heads * queries * keys * width / micros / 1e6)}
            yield {"case": shape, "variant": name, **speed, "error_%": errors[name][0], "hard_error_%": errors[name][1]}


def _step(model: Any, architecture: Architecture) -> tuple[step_timing.Sampled, dict[str, Any]]:
    sampled, account = step_timing.sample(model, architecture, 5), last_run(model)
    return sampled, {} if account is None else {"note": " ".join(account.lines())}


def steps(models: Mapping[str, Architecture] = MODELS, variants: Sequence[str] = VARIANTS) -> Iterator[dict[str, Any]]:
    """`speedup` is against stock bf16. Some of it is cuDNN's, which `speedup_over_cudnn` leaves out."""
    for name, architecture in models.items():
        rows = compare(architecture, variants, _step)
        cudnn = next(row["step_ms"] for row in rows if row["variant"] == "bf16+cudnn")
        yield from ({"case": name, **row, "speedup_over_cudnn": round(cudnn / row["step_ms"], 3)} for row in rows)


def run() -> list[dict[str, Any]]:
    """Needs 40 GB of VRAM."""
    rows = []
    for row in chain(kernels(), steps()):
        print(row, flush=True)  # the whole takes minutes
        rows.append(row)
    return rows
