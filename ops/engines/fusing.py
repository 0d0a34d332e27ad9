"""Turning a side branch and a Sink into what a GEMM kernel's epilogue takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm.epilogue import Epilogue, project_codes_ref
from ...kernels.lora.down_cuda import project_codes_cuda
from ...kernels.quantize.prologue import PLAIN
from ...kernels.quantize.ref import round_rows
from ...kernels.runtime.device import is_capturing, triton_obstacle
from ...kernels.runtime.log import warn_once
from ...kernels.runtime.memory import empty
from ...kernels.runtime.table import noise
from ..feed import Feed, Sink, as_rows
from ..quantizer import cuda_quantizer_obstacle
from ..selfcheck import failure
from ..weights import LowRank


def _portable_project(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor:
    from ...kernels.lora.down_triton import project_codes

    return project_codes(a, a_scale, down)


@cache
def _projections(device: torch.device) -> tuple[Callable[..., Tensor | None], ...]:
    """The kernels for `project_codes_ref` that work here, best first. The CUDA one declines some operands."""

    def trial(kernel: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        codes, scales = round_rows(noise(50, 1088))
        operands = codes, scales[:, 0], noise(48, 1088, seed=1)
        result = kernel(codes.to(device), operands[1].to(device), operands[2].to(device, torch.float16))
        return result, project_codes_ref(*operands)

    if device.type != "cuda":
        return ()
    found = []
    for kernel, obstacle in ((project_codes_cuda, cuda_quantizer_obstacle), (_portable_project, triton_obstacle)):
        if obstacle(device) is None:
            if not is_capturing(device) and (reason := failure(partial(trial, kernel), tolerance=0.01)):
                warn_once(f"LoRAs take a slower route: {reason}")
            else:
                found.append(kernel)
    return tuple(found)


def _project(feed: Feed, side: LowRank, rotation: int | None) -> Tensor:
    if rotation is not None and feed.prologue is not PLAIN:
        # The float input exists only inside the quantizer. Writing it out and reading it back would move four bytes
        # for each value; its codes are one, and are the input that the layer's own weights see.
        for kernel in _projections(feed.x.device):
            if (t := kernel(*feed.int8(rotation), Feed(side.down).rotated(rotation))) is not None:
                return t
    return torch.nn.functional.linear(feed.dense(), side.down)


def epilogue_for(
    feed: Feed, width: int, bias: Tensor | None, side: LowRank | None, sink: Sink | None, rotation: int | None = None
) -> tuple[Epilogue, Tensor]:
    """The epilogue of a layer with `width` outputs, and the [M, N] tensor to write; pass that to `deliver`.

    Give `rotation` if the GEMM reads `feed.int8(rotation)`.
    """
    x, tokens = feed.x, feed.tokens
    dtype = x.dtype
    t = up = gate = residual = out = None
    if bias is not None and (bias.dtype is not dtype or not bias.is_contiguous()):
        bias = bias.to(dtype).contiguous()
    if side is not None:
        side = side.aligned(x)
        t, up = _project(feed, side, rotation), side.up
    if sink is not None:
        gate, target = sink.gate_rows(tokens, width), sink.out
        if sink.residual is not None:
            residual = _rows("residual", sink.residual, tokens, width)
        if target is not None and target.dtype is dtype and (target.is_contiguous() or _is_rows(target)):
            out = residual if target is sink.residual else _rows("output", target, tokens, width)
    if out is None:
        out = empty((tokens, width), dtype, x.device)
    return Epilogue(bias, t, up, gate, residual), out


def deliver(y: Tensor, sink: Sink | None) -> Tensor:
    """Copy y into the sink's `out` if the kernel could not write there itself."""
    if sink is None or sink.out is None or sink.out is y or sink.out.data_ptr() == y.data_ptr():
        return y
    return sink.out.copy_(y.view(sink.out.shape))


def _rows(name: str, x: Tensor, tokens: int, width: int) -> Tensor:
    rows = as_rows(x)
    if rows.shape != (tokens, width):
        raise ValueError(f"The {name} has {tuple(rows.shape)} values, where the layer gives {(tokens, width)}.")
    return rows


def _is_rows(x: Tensor) -> bool:
    """Whether `as_rows` gives a view, so that writing to it writes to `x`."""
    if x.stride(-1) != 1 or x.dim() > 3:
        return False
    return x.dim() < 3 or 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1)
