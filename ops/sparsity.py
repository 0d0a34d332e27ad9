"""2:4 sparsity: choosing masks, and the compressed form that files and kernels share.

A matrix is 2:4 when every group of four consecutive columns holds at most two non-zeros. It is stored as

    values  [N, K/2]        the two kept entries of each group, in column order
    meta    [N, K/8] uint8  one nibble a group, the earlier group in the low nibble. Bits 0-1 are the position of the
                            first kept entry, bits 2-3 that of the second; the first is always the smaller.

Both are row-major, so a slice of rows is itself a compressed matrix. Four bytes of a row of `meta` are exactly the
word that the sparse tensor-core instructions take for 32 columns, so nothing is reordered at load.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

IN_MULTIPLE = 128  # one pipeline stage of the kernels: 16 bytes of metadata, the smallest asynchronous copy
OUT_MULTIPLE = 32  # the output features that one warp owns

_BLOCK_ELEMENTS = 1 << 24  # bounds the temporaries, which are several times the size of the rows they cover


def shape_obstacle(out_features: int, in_features: int) -> str | None:
    """Why the sparse INT8 kernels cannot run a layer of this shape, or None if they can."""
    if in_features % IN_MULTIPLE:
        return f"2:4 needs input features in multiples of {IN_MULTIPLE}, not {in_features}"
    if out_features % OUT_MULTIPLE:
        return f"2:4 needs output features in multiples of {OUT_MULTIPLE}, not {out_features}"
    return None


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
    blocks = (weight[:1], *(weight[rows] for rows in _row_blocks(weight)))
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
    for rows in _row_blocks(matrix):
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


def expand(values: Tensor, meta: Tensor) -> Tensor:
    """The [N, K] matrix that `compress` was given, with 0 wherever nothing was kept."""
    check_compressed(values, meta)
    matrix = values.new_empty((values.shape[0], values.shape[1] * 2))
    zero = values.new_zeros(())
    for rows in _row_blocks(matrix):
        first, second = _positions(meta[rows])
        low, high = values[rows, 0::2], values[rows, 1::2]
        matrix[rows, 0::4] = torch.where(first == 0, low, zero)
        matrix[rows, 1::4] = torch.where(first == 1, low, torch.where(second == 1, high, zero))
        matrix[rows, 2::4] = torch.where(first == 2, low, torch.where(second == 2, high, zero))
        matrix[rows, 3::4] = torch.where(second == 3, high, zero)
    return matrix


def check_compressed(values: Tensor, meta: Tensor) -> None:
    """Raise unless the two belong together. Reads no data."""
    shape = meta.shape
    if meta.dtype != torch.uint8 or len(shape) != 2 or values.shape != (shape[0], shape[1] * 4):
        raise ValueError(
            f"2:4 values {tuple(values.shape)} need uint8 metadata a quarter as wide, not {meta.dtype} {tuple(shape)}"
        )
    if meta.device != values.device:
        raise ValueError(f"2:4 values are on {values.device}, but their metadata is on {meta.device}")


def is_valid_meta(meta: Tensor) -> bool:
    """Whether every nibble names two ascending positions. The tensor cores' result is undefined for any other."""
    return all(bool(torch.lt(*_positions(meta[rows])).all()) for rows in _row_blocks(meta))


def _positions(meta: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second kept position of every group, each uint8 [N, K/4]."""
    nibbles = torch.stack((meta & 15, meta >> 4), dim=-1).flatten(1)
    return nibbles & 3, nibbles >> 2


def _groups(matrix: Tensor) -> Tensor:
    if matrix.ndim != 2 or matrix.shape[1] % 4:
        raise ValueError(f"2:4 needs a matrix whose width is a multiple of 4, not {tuple(matrix.shape)}")
    return matrix.unflatten(1, (matrix.shape[1] // 4, 4))


def _overfull(kept: Tensor) -> bool:
    return bool((kept.sum(-1, dtype=torch.uint8) > 2).any())


def _row_blocks(matrix: Tensor) -> Iterator[slice]:
    step = max(1, _BLOCK_ELEMENTS // max(1, matrix.shape[1]))
    return (slice(start, start + step) for start in range(0, matrix.shape[0], step))
