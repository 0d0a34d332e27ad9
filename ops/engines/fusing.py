"""Turning a side branch and a Sink into what a GEMM kernel's epilogue takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ...kernels.device import triton_obstacle
from ...kernels.epilogue import Epilogue
from ...kernels.memory import empty
from ...kernels.prologue import PLAIN
from ..feed import Feed, Sink, as_rows
from ..quantizer import triton_quantizer_obstacle
from ..weights import LowRank


@cache
def _project_codes(device: torch.device) -> Callable[..., Tensor] | None:
    if triton_obstacle(device) or triton_quantizer_obstacle(device):
        return None
    from ...kernels.project import project_codes

    return project_codes


def _project(feed: Feed, side: LowRank, rotation: int | None) -> Tensor:
    project_codes = None if rotation is None or feed.prologue is PLAIN else _project_codes(feed.x.device)
    if project_codes is None or rotation is None:
        return torch.nn.functional.linear(feed.dense(), side.down)
    # The float input exists only inside the quantizer. Writing it out and reading it back would move four bytes
    # for each value; its codes are one, and are the input that the layer's own weights see.
    return project_codes(*feed.int8(rotation), Feed(side.down).rotated(rotation))


def epilogue_for(
    feed: Feed, width: int, bias: Tensor | None, side: LowRank | None, sink: Sink | None, rotation: int | None = None
) -> tuple[Epilogue, Tensor]:
    """The epilogue of a layer with `width` outputs, and the [M, N] tensor to write; pass that to `deliver`.

    Give `rotation` if the GEMM reads `feed.int8(rotation)`.
    """
    x, tokens = feed.x, feed.tokens
    t = up = gate = residual = out = None
    if bias is not None and (bias.dtype != x.dtype or not bias.is_contiguous()):
        bias = bias.to(x.dtype).contiguous()
    if side is not None:
        side = side.aligned(x)
        t, up = _project(feed, side, rotation), side.up
    if sink is not None:
        gate = sink.gate_rows(tokens, width)
        if sink.residual is not None:
            residual = _checked("residual", as_rows(sink.residual), tokens, width)
        if sink.out is not None and sink.out.dtype == x.dtype and _is_rows(sink.out):
            out = residual if sink.out is sink.residual else _checked("output", as_rows(sink.out), tokens, width)
    if out is None:
        out = empty((tokens, width), x.dtype, x.device)
    return Epilogue(bias, t, up, gate, residual), out


def deliver(y: Tensor, sink: Sink | None) -> Tensor:
    """Copy y into the sink's `out` if the kernel could not write there itself."""
    if sink is None or sink.out is None or sink.out.data_ptr() == y.data_ptr():
        return y
    return sink.out.copy_(y.view(sink.out.shape))


def _checked(name: str, rows: Tensor, tokens: int, width: int) -> Tensor:
    if rows.shape != (tokens, width):
        raise ValueError(f"The {name} has {tuple(rows.shape)} values, where the layer gives {(tokens, width)}.")
    return rows


def _is_rows(x: Tensor) -> bool:
    """Whether `as_rows` gives a view, so that writing to it writes to `x`."""
    if x.is_contiguous():
        return True
    if x.stride(-1) != 1 or x.dim() > 3:
        return False
    return x.dim() < 3 or 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1)
