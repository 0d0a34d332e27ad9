"""Putting the zeros back into a 2:4 weight, for cards that have INT8 matrix units but no sparse ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.memory import realigned
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .table import Expand


@triton.jit
def _sparse_expand_kernel(
    pairs: tl.tensor, meta: tl.tensor, groups: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # A group's two kept bytes are one 16-bit word, and its four columns one 32-bit word.
    byte = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    half = tl.arange(0, 2)[None, :]
    nibble = tl.load(meta + byte, byte < count, 0).to(tl.int32) >> (4 * half)
    pair = tl.load(pairs + 2 * byte + half, byte < count, 0).to(tl.int32)
    group = (pair & 255) << (8 * (nibble & 3)) | (pair >> 8 & 255) << (8 * (nibble >> 2 & 3))
    tl.store(groups + 2 * byte + half, group, byte < count)


def configs(problem: Expand, card: Card) -> list[int]:
    return [1024]


def build(block: int, problem: Expand, device: torch.device) -> Launch:
    start, count = launcher(_sparse_expand_kernel, BLOCK=block, num_warps=4), problem.n * problem.k // 8

    def launch(values: Tensor, meta: Tensor) -> Tensor:
        codes = values.new_empty(problem)
        start(device, (-(-count // block),), realigned(values).view(torch.int16), meta, codes.view(torch.int32), count)
        return codes

    return launch
