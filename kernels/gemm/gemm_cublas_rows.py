"""FP8 through cuBLAS on Hopper, where it also takes a scale for each row."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from . import gemm_cublas
from .epilogue import Epilogue, finish_in_torch
from .gemm_cublas import scaled_mm, scaled_mm_fits, scratch
from .table import Gemm


def configs(problem: Gemm, card: Card) -> list[None]:
    return [None] if scaled_mm_fits(problem) else []


def build(config: None, problem: Gemm, device: torch.device) -> Launch:
    if problem.static:
        return gemm_cublas.build(config, problem, device)

    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
        columns = b_scale.reshape(1, -1).expand(1, problem.n).contiguous()
        y = scaled_mm(a, a_scale[:, None], b, columns, epilogue.bias, scratch(epilogue, out))
        return finish_in_torch(y, epilogue, out)

    return launch
