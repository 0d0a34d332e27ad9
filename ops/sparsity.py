"""2:4 sparsity: choosing masks, and compressing. `kernels/sparse/compressed.py` describes the form."""

import torch
from torch import Tensor

from ..kernels.runtime.memory import row_chunks
from ..kernels.sparse.compressed import check_compressed, expand, is_valid_meta, shape_obstacle

__all__ = [
    "check_compressed",
    "compress",
    "expand",
    "is_two_four",
    "is_valid_meta",
    "magnitude_mask",
    "shape_obstacle",
    "top2_mask",
]


def top2_mask(score: Tensor) -> Tensor:
    """Bool [N, K], true at the two highest scores of each group of four. Ties go to the earlier column."""
    a, b, c, d = _groups(score).unbind(-1)
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
    wins = ((ab, ac, ad), (~ab, bc, bd), (~ac, ~bc, cd), (~ad, ~bd, ~cd))
    return torch.stack([(x & y) | (z & (x | y)) for x, y, z in wins], dim=-1).flatten(1)


def magnitude_mask(weight: Tensor) -> Tensor:
    """Bool [N, K], true at the two largest magnitudes of each group of four."""
    # abs() of int8 wraps at -128.
    return top2_mask((weight if weight.is_floating_point() else weight.int()).abs())


def is_two_four(weight: Tensor) -> bool:
    """Whether no group of four columns of [N, K] holds more than two non-zeros."""
    if weight.ndim != 2 or weight.shape[1] % 4:
        return False
    # The first row settles it for nearly every dense weight.
    blocks = (weight[:1], *(weight[rows] for rows in row_chunks(*weight.shape)))
    return not any(_overfull(_groups(block != 0)) for block in blocks)


def compress(matrix: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Split [N, K] of any dtype into (values [N, K/2], meta uint8 [N, K/8]).

    `mask` (bool [N, K]) names the entries to keep, for codes in which zero is not stored as 0; by default they are the
    non-zeros. A group that keeps fewer than two is filled up with its earliest other entries.
    """
    if matrix.ndim != 2 or matrix.shape[1] % 8:
        raise ValueError(f"2:4 compression needs a matrix whose width is a multiple of 8, not {tuple(matrix.shape)}")
    n, k = matrix.shape
    values, meta = matrix.new_empty((n, k // 2)), matrix.new_empty((n, k // 8), dtype=torch.uint8)
    for rows in row_chunks(n, k):
        keep = matrix[rows] != 0 if mask is None else mask[rows]
        if _overfull(_groups(keep)):
            raise ValueError("the matrix is not 2:4: a group of four columns keeps more than two entries")
        k0, k1, k2, k3 = _groups(top2_mask(keep.to(torch.uint8))).unbind(-1)
        a, b, c, d = _groups(matrix[rows]).unbind(-1)
        values[rows, 0::2] = torch.where(k0, a, torch.where(k1, b, c))
        values[rows, 1::2] = torch.where(k3, d, torch.where(k2, c, b))
        first = (~k0).to(torch.uint8) + (~(k0 | k1)).to(torch.uint8)
        second = 1 + (k2 | k3).to(torch.uint8) + k3.to(torch.uint8)
        nibbles = first | (second << 2)
        meta[rows] = nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)
    return values, meta


def _groups(matrix: Tensor) -> Tensor:
    if matrix.ndim != 2 or matrix.shape[1] % 4:
        raise ValueError(f"2:4 needs a matrix whose width is a multiple of 4, not {tuple(matrix.shape)}")
    return matrix.unflatten(1, (matrix.shape[1] // 4, 4))


def _overfull(kept: Tensor) -> bool:
    return bool((kept.sum(-1, dtype=torch.uint8) > 2).any())
