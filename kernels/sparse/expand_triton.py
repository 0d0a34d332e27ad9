"""Putting the zeros back into a 2:4 weight, for cards that have INT8 matrix units but no sparse ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.triton_launch import launcher

_BLOCK = 1024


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


def sparse_expand(values: Tensor, meta: Tensor) -> Tensor:
    """Int8 [N, K] from contiguous int8 values [N, K/2] and uint8 metadata [N, K/8], as `ops.sparsity.expand`."""
    codes = values.new_empty((values.shape[0], 2 * values.shape[1]))
    count = meta.numel()
    launch = launcher(_sparse_expand_kernel, BLOCK=_BLOCK, num_warps=4)
    launch(values.device, (-(-count // _BLOCK),), values.view(torch.int16), meta, codes.view(torch.int32), count)
    return codes
