"""A side branch's down-projection, taken from the quantized activation when no float one is in memory."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import card
from ..runtime.memory import empty
from ..runtime.triton_launch import Launcher


@triton.jit(do_not_specialize=["m"])
def _project_codes_kernel(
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


@cache
def _launcher(device: torch.device, ranks: int, element_bytes: int) -> Launcher:
    return Launcher(
        _project_codes_kernel,
        BLOCK_M=64,
        BLOCK_R=ranks,
        BLOCK_K=(512 if ranks == 32 else 256) // element_bytes,
        num_warps=4,
        num_stages=4 if card(device).shared_memory >= 200 << 10 else 2,
    )


def project_codes(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor:
    """As `project_codes_ref`, for contiguous operands. `down` must be rotated as the codes are."""
    (m, k), rank = a.shape, down.shape[0]
    t = empty((m, rank), down.dtype, a.device)
    launch = _launcher(a.device, 32 if rank <= 32 else 64 if rank <= 64 else 128, down.element_size())
    programs = -(-m // launch.constants["BLOCK_M"]) * -(-rank // launch.constants["BLOCK_R"])
    launch(a.device, (programs,), a, a_scale, down, t, m, k, rank)
    return t
