"""FP8 through cuBLAS, with one scale for each operand."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.device import Card
from ..runtime.memory import realigned
from ..runtime.nvrtc import HALF_NAMES
from ..runtime.table import Launch
from .epilogue import Epilogue, finish_in_torch
from .table import Gemm


def scaled_mm_fits(problem: Gemm) -> bool:
    return problem.codes.is_floating_point and problem.dtype in HALF_NAMES and not (problem.n | problem.k) % 16


def scaled_mm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, y: Tensor) -> Tensor:
    operands = realigned(a), realigned(b).T, a_scale, b_scale, realigned(bias)
    return torch._scaled_mm(*operands, out_dtype=y.dtype, use_fast_accum=True, out=y)


def scratch(epilogue: Epilogue, out: Tensor) -> Tensor:
    """Where the library may write: `out`, unless that is a view or may hold the residual."""
    usable = epilogue.residual is None and out.is_contiguous() and not out.data_ptr() & 15
    return out if usable else out.new_empty(out.shape)


def configs(problem: Gemm, card: Card) -> list[None]:
    return [None] if scaled_mm_fits(problem) and problem.static and card.e4m3_units else []


def build(config: None, problem: Gemm, device: torch.device) -> Launch:
    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
        y, bias = scratch(epilogue, out), epilogue.bias
        if b_scale.numel() == 1:
            return finish_in_torch(scaled_mm(a, a_scale[0], b, b_scale.reshape(()), bias, y), epilogue, out)
        peak = b_scale.amax()
        y = scaled_mm(a, a_scale[0], b, peak, None, y).mul_(b_scale.reshape(-1) / peak)
        return finish_in_torch(y if bias is None else y.add_(bias), epilogue, out)

    return launch
