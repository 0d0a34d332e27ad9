"""The compressed form of a 2:4 weight, which files and kernels share.

A matrix is 2:4 when every group of four consecutive columns holds at most two non-zeros. It is stored as

    values  [N, K/2]        the two kept entries of each group, in column order
    meta    [N, K/8] uint8  one nibble a group, the earlier group in the low nibble. Bits 0-1 are the position of the
                            first kept entry, bits 2-3 that of the second; the first is always the smaller.

Both are row-major, so a slice of rows is itself a compressed matrix. Four bytes of a row of `meta` are exactly the
word that the sparse tensor-core instructions take for 32 columns, so nothing is reordered at load.
"""

import torch
from torch import Tensor

from ..runtime.memory import row_chunks

IN_MULTIPLE = 128  # one pipeline stage of the kernels: 16 bytes of metadata, the smallest asynchronous copy
OUT_MULTIPLE = 32  # the output features that one warp owns


def shape_obstacle(out_features: int, in_features: int) -> str | None:
    """Why the sparse INT8 kernels cannot run a layer of this shape, or None if they can."""
    if in_features % IN_MULTIPLE:
        return f"2:4 needs input features in multiples of {IN_MULTIPLE}, not {in_features}"
    if out_features % OUT_MULTIPLE:
        return f"2:4 needs output features in multiples of {OUT_MULTIPLE}, not {out_features}"
    return None


def expand(values: Tensor, meta: Tensor) -> Tensor:
    """The [N, K] matrix that `compress` was given, with 0 wherever nothing was kept."""
    check_compressed(values, meta)
    matrix = values.new_empty((values.shape[0], values.shape[1] * 2))
    zero = values.new_zeros(())
    for rows in row_chunks(*matrix.shape):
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
    return all(bool(torch.lt(*_positions(meta[rows])).all()) for rows in row_chunks(*meta.shape))


def _positions(meta: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second kept position of every group, each uint8 [N, K/4]."""
    nibbles = torch.stack((meta & 15, meta >> 4), dim=-1).flatten(1)
    return nibbles & 3, nibbles >> 2
