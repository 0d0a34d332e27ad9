"""Quantized weights against float activations. Few tokens unpack in registers; many go through the BLAS library."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.runtime import nvrtc
from ...kernels.runtime.device import card, is_capturing, triton_obstacle
from ...kernels.runtime.log import warn_once
from ...kernels.runtime.table import noise
from ...kernels.weight_only import matmul_cuda as weight_only_cuda
from ...kernels.weight_only.packing import Layout
from ..feed import Feed, Sink
from ..schemes import dequantize, quantize
from ..schemes.weight_only import BITS, layout_of
from ..selfcheck import failure
from ..weights import LowRank, QuantWeight, WeightFormat
from . import dequant
from .base import Engine, finish

FEW_TOKENS = 16  # up to here a W8A8 layer, too, is faster with its activations left in float
UNPACKED_TOKENS = 128  # past this, unpacking once for every 16 tokens costs more than writing the float weight out
CHUNK_ELEMENTS = 1 << 26  # of float weight at a time


class _Kernels(NamedTuple):
    """What can run one format on one device."""

    layout: Layout
    cuda: bool
    matmul: Callable[..., Tensor] | None  # Triton's
    dequantize_rows: Callable[..., Tensor] | None


_chosen: dict[tuple[WeightFormat, torch.device], _Kernels] = {}


def parts(weight: QuantWeight) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """`codes`, `scale`, `zero` and `meta`, as the kernels take them."""
    zero = None if weight.zero is None else weight.zero.contiguous()
    meta = None if weight.meta is None else weight.meta.contiguous()
    return weight.codes.contiguous(), weight.scale.contiguous(), zero, meta


def _cuda_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or card(device).sm < 80:
        return "the kernel needs an NVIDIA card from the RTX 30 series or the A100 on"
    return nvrtc.obstacle()


@cache
def _cuda_works(fmt: WeightFormat, device: torch.device) -> bool:
    def trial() -> tuple[Tensor, Tensor]:
        w, x = noise(fmt.out_features, fmt.in_features), noise(11, fmt.in_features, seed=1)
        if fmt.sparse:
            w[::2, ::2] = w[1::2, 1::2] = 0
        weight = quantize(w, fmt)
        y = weight_only_cuda.weight_only_cuda(x.to(device).half(), layout_of(fmt), *parts(weight.to(device)), None)
        return y, x @ dequantize(weight).T

    reason = failure(trial, tolerance=0.01)
    if reason is not None:
        warn_once(f"not using the CUDA kernel for {fmt.scheme}: {reason}")
    return reason is None


def kernels_for(fmt: WeightFormat, device: torch.device) -> _Kernels:
    """The first question for a format tries the CUDA kernel against the reference."""
    kernels = _chosen.get((fmt, device))
    if kernels is None:
        small = replace(fmt, out_features=48, in_features=512, rotation=0)
        cuda = _cuda_obstacle(device) is None and (is_capturing(device) or _cuda_works(small, device))
        if triton_obstacle(device) is None:
            from ...kernels.weight_only.matmul_triton import dequantize_rows, weight_only

            kernels = _Kernels(layout_of(fmt), cuda, weight_only, dequantize_rows)
        else:
            kernels = _Kernels(layout_of(fmt), cuda, None, None)
        _chosen[fmt, device] = kernels
    return kernels


def _through_blas(x: Tensor, weight: QuantWeight, bias: Tensor | None, kernels: _Kernels) -> Tensor:
    assert kernels.dequantize_rows is not None
    layout, tensors = kernels.layout, parts(weight)
    chunks = -(-layout.n * layout.k // CHUNK_ELEMENTS)
    step = min(-(-layout.n // (chunks * 128)) * 128, layout.n)
    y, space = x.new_empty((x.shape[0], layout.n)), x.new_empty((step, layout.k))
    for first in range(0, layout.n, step):
        w = kernels.dequantize_rows(space[: layout.n - first], first, layout, *tensors)
        dequant.matmul_into(y, slice(first, first + step), x, w, bias)
    return y


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    """Also for the weights of `int8_convrot`, `int8_row` and `int8_tensor`, dense or 2:4."""
    fmt = weight.format
    x = feed.rotated(fmt.rotation)
    kernels, tensors = kernels_for(fmt, x.device), parts(weight)
    few = feed.tokens <= UNPACKED_TOKENS
    if bias is not None:
        bias = bias.contiguous()
    if few and kernels.cuda and weight_only_cuda.fits(x, kernels.layout, tensors[0], tensors[3]):
        y = weight_only_cuda.weight_only_cuda(x, kernels.layout, *tensors, bias)
    elif kernels.matmul is None:
        warn_once(f"plain torch unpacks weights for some calls, which is slower: {triton_obstacle(x.device)}")
        return dequant.run(feed, weight, bias, side, sink)
    elif few:
        y = kernels.matmul(x, kernels.layout, *tensors, bias)
    else:
        y = _through_blas(x, weight, bias, kernels)
    return finish(y, feed, side, sink)


def _obstacle(fmt: WeightFormat, device: torch.device) -> str | None:
    return None if _cuda_obstacle(device) is None else triton_obstacle(device)


ENGINE = Engine("tc", lambda fmt: fmt.scheme in BITS, _obstacle, run)
# The same code: it is the CUDA kernel that uses the sparse tensor cores, and Triton's that puts the zeros back.
SPARSE_ENGINE = Engine("sparse", lambda fmt: fmt.sparse and fmt.scheme in BITS, lambda _, on: _cuda_obstacle(on), run)
