"""The down-projection: `launch(a, a_scale, down) -> t`, for contiguous operands and a `down` rotated as `a` is."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.obstacles import cuda_obstacle, triton_obstacle
from ..runtime.table import Kernel, Operation, noise


class LoraDown(NamedTuple):
    m: int
    rank: int
    k: int
    dtype: torch.dtype


def lora_down_ref(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor:
    """(a * a_scale) down^T for int8 a [M, K] and float down [r, K] -> [M, r] in down's dtype."""
    return (a.float() @ down.float().T * a_scale[:, None]).to(down.dtype)


def _example(problem: LoraDown, device: torch.device) -> tuple[Any, ...]:
    m, rank, k, dtype = problem
    a_scale = (noise(m, device=device).abs() + 0.5) / 74
    return noise(m, k, dtype=torch.int8, device=device), a_scale, noise(rank, k, dtype=dtype, device=device) / k**0.5


LORA_DOWN = Operation(
    "a LoRA's down-projection",
    __package__,
    (Kernel("lora_down_cuda", cuda_obstacle, 0.005), Kernel("lora_down_triton", triton_obstacle, 0.005)),
    lambda problem, *operands: lora_down_ref(*operands),
    _example,
    lambda problem: problem._replace(m=70, k=1088 + problem.k % 64),
)
