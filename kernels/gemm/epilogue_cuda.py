"""What the launchers of all our CUDA GEMMs share: the fields that `epilogue.cuh` reads, and filling them in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.memory import realigned
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.table import Launch
from .epilogue import Epilogue
from .table import Gemm

# They follow a kernel's own fields for the operands. Strides count elements, and an absent term is null.
FIELDS = (
    ("const float*", "a_scale b_scale"),
    ("const OUT::Bits*", "bias gate residual"),
    ("OUT::Bits*", "out"),
    ("i64", "gate_stride residual_stride out_stride"),
    ("int", "b_scale_stride tokens_per_gate m n k rank band"),
)


def fits(problem: Gemm) -> bool:
    """Whether rows are whole 16-byte loads, and any fused term has 16 bits."""
    fused = problem.rank or problem.sink
    typed = problem.dtype in FLOAT_NAMES and not (fused and problem.dtype is torch.float32)
    return typed and not problem.k % 16 and not problem.n % 8


def cuda_gemm(problem: Gemm, start: Callable[..., None], describe: Callable[..., tuple[Any, ...]], band: int) -> Launch:
    """The launch that calls `start` with the operands' fields and then `FIELDS`.

    `describe` makes the former from the addresses of a, b, t and up. With a 2:4 b it is also given the address of
    its metadata, and those of the residual and the output with their strides.
    """
    m, n, k, rank, size = problem.m, problem.n, problem.k, problem.rank, problem.dtype.itemsize

    def launch(
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        epilogue: Epilogue,
        out: Tensor,
        meta: Tensor | None = None,
    ) -> Tensor:
        bias, t, up, gate, residual = epilogue
        a_at, b_at, out_at, out_stride = a.data_ptr(), b.data_ptr(), out.data_ptr(), out.stride(0)
        bias_at, meta_at = 0 if bias is None else bias.data_ptr(), 0 if meta is None else meta.data_ptr()
        t_at = up_at = gate_at = gate_stride = residual_at = residual_stride = 0
        tokens_per_gate = m
        if t is not None and up is not None:
            t_at, up_at = t.data_ptr(), up.data_ptr()
        if gate is not None:
            gate_at, tokens_per_gate = gate.data_ptr(), m // gate.size(0)
            gate_stride = 0 if tokens_per_gate == m else gate.stride(0)
        if residual is not None:
            residual_at, residual_stride = residual.data_ptr(), residual.stride(0) or 1  # TMA cannot repeat a row
        pitches = (out_stride | gate_stride | residual_stride) * size
        if (a_at | b_at | meta_at | out_at | bias_at | t_at | up_at | gate_at | residual_at | pitches) & 15:
            terms = Epilogue(*map(realigned, epilogue))
            y = launch(realigned(a), a_scale, realigned(b), b_scale, terms, realigned(out), realigned(meta))
            return y if y is out else out.copy_(y)
        if meta is None:
            operands = describe(a_at, b_at, t_at, up_at)
        else:
            operands = describe(a_at, b_at, t_at, up_at, meta_at, (residual_at, residual_stride), (out_at, out_stride))
        start(
            *operands, a_scale.data_ptr(), b_scale.data_ptr(), bias_at, gate_at, residual_at, out_at,
            gate_stride, residual_stride, out_stride, b_scale.numel() > 1, tokens_per_gate, m, n, k, rank, band,
        )  # fmt: skip
        return out

    def by_address(a: int, a_scale: int, b: int, b_scale: int, per_channel: bool, bias: int, out: int) -> None:
        start(*describe(a, b, 0, 0), a_scale, b_scale, bias, 0, 0, out, 0, 0, n, per_channel, m, m, n, k, 0, band)

    vars(launch).update(by_address=by_address)
    return launch


def addresses(*operands: int) -> tuple[int, ...]:
    """`describe` for a kernel that takes them as they are."""
    return operands
