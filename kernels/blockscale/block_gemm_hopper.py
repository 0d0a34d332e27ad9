"""The block-scaled INT8 GEMM for Hopper: `block_gemm_hopper.cu`.

Triton waits for each block's product before it scales it, which leaves its version no faster than bf16 on the H100.
"""

from __future__ import annotations

import torch

from ..gemm.gemm_hopper import ring_fits, ring_launch, ring_source
from ..gemm.table import Gemm
from ..runtime.device import Card
from ..runtime.table import Launch


def configs(problem: Gemm, card: Card) -> list[int]:
    """The tile's width, which is that of a block."""
    return [128] if problem.block == 128 and ring_fits(problem) else []


def source(width: int, problem: Gemm) -> str:
    return ring_source("blockscale/block_gemm_hopper.cu", width, 5, problem)


def build(width: int, problem: Gemm, device: torch.device) -> Launch:
    return ring_launch(source(width, problem), "w8a8_gemm_block_hopper", width, problem, device)
