"""A LoRA's down-projection in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .table import LoraDown


@triton.jit(do_not_specialize=["m"])
def _lora_down_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    down: tl.tensor,
    t: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    rank: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    slices = tl.cdiv(rank, BLOCK_R)
    rows = (tl.program_id(0) // slices * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    ranks = tl.program_id(0) % slices * BLOCK_R + tl.arange(0, BLOCK_R)
    depths = tl.arange(0, BLOCK_K)
    a += tl.minimum(rows, m - 1)[:, None] * k + depths[None, :]
    down += tl.minimum(ranks, rank - 1)[None, :] * k + depths[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for start in range(0, k, BLOCK_K):
        factors = tl.load(down + start, depths[:, None] < k - start, 0.0)
        sums = tl.dot(tl.load(a + start, depths[None, :] < k - start, 0).to(factors.dtype), factors, sums)
    sums *= tl.load(a_scale + rows, rows < m, 0.0)[:, None]
    inside = (rows < m)[:, None] & (ranks < rank)[None, :]
    tl.store(t + rows[:, None] * rank + ranks[None, :], sums.to(t.dtype.element_ty), inside)


def configs(problem: LoraDown, card: Card) -> list[tuple[int, int]]:
    """The ranks that a program takes, and the stages."""
    return [
        (32 if problem.rank <= 32 else 64 if problem.rank <= 64 else 128, 4 if card.shared_memory >= 200 << 10 else 2)
    ]


def build(config: tuple[int, int], problem: LoraDown, device: torch.device) -> Launch:
    (ranks, stages), (m, rank, k, dtype) = config, problem
    depth = (512 if ranks == 32 else 256) // dtype.itemsize
    start = launcher(_lora_down_kernel, BLOCK_M=64, BLOCK_R=ranks, BLOCK_K=depth, num_warps=4, num_stages=stages)

    def launch(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor:
        t = down.new_empty((m, rank))
        start(device, (-(-m // 64) * -(-rank // ranks),), a, a_scale, down, t, m, k, rank)
        return t

    return launch
