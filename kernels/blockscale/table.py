"""The block quantizer and the block-scaled product. They are launched as the per-token and the dense one are.

The quantizer sees tiles and not whole rows, so its prologue has no norm, scale or shift. No scale is static.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gemm import table as dense
from ..quantize.prologue import Prologue
from ..runtime.obstacles import hopper_obstacle, triton_obstacle
from ..runtime.table import Kernel, Operation, Role, noise
from .ref import block_quant_ref, gemm_block_ref

BLOCKS = (64, 128)


class BlockQuantize(NamedTuple):
    tokens: int
    width: int
    dtype: torch.dtype
    act: str | None = None
    head: int = 0
    block: int = 128
    tiled: bool = False  # square tiles that saturate, as TurboDiffusion's


def _quantize_ref(problem: BlockQuantize, x: Tensor, prologue: Prologue, _: None) -> tuple[Tensor, Tensor]:
    return block_quant_ref(x, problem.block, problem.block if problem.tiled else 1, problem.tiled, prologue)


def _quantize_example(problem: BlockQuantize, device: torch.device) -> tuple[Any, ...]:
    x, head = (noise(problem.tokens, k, dtype=problem.dtype, device=device) for k in (problem.width, problem.head))
    return x, Prologue(problem.act, head=head if problem.head else None), None


def _gemm_example(problem: dense.Gemm, device: torch.device) -> tuple[Any, ...]:
    a, _, b, _, *rest = dense.example(problem, device)
    across, down = -(-problem.k // problem.block), -(-problem.n // problem.block)
    a_scale, b_scale = (
        (noise(*shape, device=device).abs() + 0.5) / 74 for shape in ((across, problem.m), (down, across))
    )
    return a, a_scale, b, b_scale / problem.k**0.5, *rest


BLOCK_QUANTIZE = Operation(
    "the block quantizer",
    __package__,
    (Kernel("block_quantize_triton", triton_obstacle, 0.005),),
    _quantize_ref,
    _quantize_example,
    lambda problem: problem._replace(tokens=6),
    lambda result: result[0] * result[1].sum(0)[:, None],
)
BLOCK_GEMM = Operation(
    "the block-scaled product",
    __package__,
    (
        Kernel("block_gemm_hopper", hopper_obstacle, 0.005, Role.FASTEST),
        Kernel("block_gemm_triton", triton_obstacle, 0.005),
    ),
    lambda problem, *operands: partial(gemm_block_ref, block=problem.block)(*operands),
    _gemm_example,
    dense.shrink,
)
