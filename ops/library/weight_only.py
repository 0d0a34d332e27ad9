"""The weight-only formats as ops. They run the kernels on a GPU and the references elsewhere.

A weight is given as the tensors of its `QuantWeight`, then its scheme, its K and its group size (0 for a channel).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...kernels.weight_only import packing
from ...kernels.weight_only.table import DEQUANTIZE, Dequantize
from ..eager import EagerRunner
from ..engines.float_input import parts
from ..feed import Feed
from ..schemes.weight_only import BITS, layout_of, mismatch
from ..weights import QuantWeight, WeightFormat
from .operands import run


def _weight(
    codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None, scheme: str, k: int, group: int
) -> QuantWeight:
    if scheme not in BITS:
        raise ValueError(f"Unknown weight-only scheme: {scheme!r}. Use one of: {', '.join(BITS)}.")
    weight = QuantWeight(WeightFormat(scheme, len(codes), k, 0, group, meta is not None), codes, scale, zero, meta)
    if (problem := mismatch(weight)) is not None:
        raise ValueError(f"These tensors do not fit {scheme} with {k} input features: {problem}.")
    if any(tensor.device != codes.device for tensor in weight.tensors().values()):
        raise ValueError("The tensors of a weight must be on one device.")
    return weight


@torch.library.custom_op("w8a8::pack", mutates_args=())
def pack(codes: Tensor, bits: int) -> Tensor:
    """Uint8 codes [N, K] of 4, 5 or 6 bits -> the rows that the kernels read."""
    return packing.pack(codes, bits)


@pack.register_fake
def _(codes: Tensor, bits: int) -> Tensor:
    return codes.new_empty((codes.shape[0], packing.packed_width(codes.shape[1], bits)))


@torch.library.custom_op("w8a8::unpack", mutates_args=())
def unpack(packed: Tensor, bits: int, width: int) -> Tensor:
    """The uint8 codes [N, width] that `pack` was given."""
    return packing.unpack(packed, bits, width)


@unpack.register_fake
def _(packed: Tensor, bits: int, width: int) -> Tensor:
    return packed.new_empty((packed.shape[0], width))


@torch.library.custom_op("w8a8::dequantize_weight", mutates_args=())
def dequantize_weight(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    meta: Tensor | None,
    scheme: str,
    k: int,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    """The float weight [N, K]."""
    weight = _weight(codes, scale, zero, meta, scheme, k, group)
    out = codes.new_empty((len(codes), k), dtype=dtype)
    return run(DEQUANTIZE, Dequantize(layout_of(weight.format), dtype), out, 0, *parts(weight))


@dequantize_weight.register_fake
def _(codes: Tensor, scale: Any, zero: Any, meta: Any, scheme: str, k: int, group: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((codes.shape[0], k), dtype=dtype)


@torch.library.custom_op("w8a8::weight_only", mutates_args=())
def weight_only(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    meta: Tensor | None,
    scheme: str,
    k: int,
    group: int,
    bias: Tensor | None,
) -> Tensor:
    """x [..., K] -> `x W^T + bias` as [..., N]."""
    weight = _weight(codes, scale, zero, meta, scheme, k, group)
    if bias is not None and bias.shape != (len(codes),):
        raise ValueError(f"A weight of {len(codes)} rows takes as many biases, not {tuple(bias.shape)}.")
    return EagerRunner("", weight.format).run(Feed(x.detach()), weight, None if bias is None else bias.detach())


@weight_only.register_fake
def _(x: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))
