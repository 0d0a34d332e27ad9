"""The 2:4 product, and putting a weight's zeros back for the dense one: `launch(values, meta) -> codes`.

The product is launched as the dense one is, with the kept values for b, and their metadata as a last operand.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gemm import table as dense
from ..gemm.epilogue import Epilogue
from ..gemm.ref import gemm_dense_ref
from ..runtime.obstacles import ampere_obstacle, hopper_obstacle, no_obstacle, triton_obstacle
from ..runtime.table import Kernel, Operation, Role, noise
from .compressed import expand


class Expand(NamedTuple):
    n: int
    k: int


def random_meta(n: int, k: int, device: torch.device) -> Tensor:
    legal = torch.tensor([0x4, 0x8, 0xC, 0x9, 0xD, 0xE], dtype=torch.uint8, device=device)
    low, high = legal[noise(2, n, k // 8, seed=8, dtype=torch.uint8, device=device).long() % 6]
    return low | high << 4


def _gemm_ref(
    problem: dense.Gemm,
    a: Tensor,
    a_scale: Tensor,
    values: Tensor,
    b_scale: Tensor,
    epilogue: Epilogue,
    out: Tensor,
    meta: Tensor,
) -> Tensor:
    return gemm_dense_ref(a, a_scale, expand(values, meta), b_scale, epilogue, out)


def _gemm_example(problem: dense.Gemm, device: torch.device) -> tuple[Any, ...]:
    a, a_scale, b, *rest = dense.example(problem, device)
    return a, a_scale, b[:, ::2].contiguous(), *rest, random_meta(problem.n, problem.k, device)


def _expand_example(problem: Expand, device: torch.device) -> tuple[Any, ...]:
    return noise(problem.n, problem.k // 2, dtype=torch.int8, device=device), random_meta(*problem, device)


SPARSE_GEMM = Operation(
    "the 2:4 product",
    __package__,
    (Kernel("sparse_hopper", hopper_obstacle, 0.005, Role.FASTEST), Kernel("sparse_mma", ampere_obstacle, 0.005)),
    _gemm_ref,
    _gemm_example,
    dense.shrink,
)
EXPAND = Operation(
    "expanding a 2:4 weight",
    __package__,
    (Kernel("expand_triton", triton_obstacle), Kernel("expand_torch", no_obstacle, role=Role.REFERENCE)),
    lambda problem, *operands: expand(*operands),
    _expand_example,
    lambda problem: Expand(48, 512),
)
