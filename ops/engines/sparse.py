"""2:4 W8A8: on the sparse tensor cores, or expanded for the dense ones where there are none."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.runtime import nvrtc
from ...kernels.runtime.device import card, triton_obstacle
from ...kernels.sparse.gemm_cuda import fits, gemm_sparse
from ..feed import Feed, Sink
from ..schemes.int8 import W8A8_SCHEMES
from ..sparsity import check_compressed, shape_obstacle
from ..weights import LowRank, QuantWeight, WeightFormat
from . import dense, weight_only
from .base import Engine, finish
from .fusing import deliver, epilogue_for


def _accepts(fmt: WeightFormat) -> bool:
    return fmt.sparse and fmt.scheme in W8A8_SCHEMES


def kernel_obstacle(out_features: int, in_features: int, device: torch.device) -> str | None:
    """Why the sparse kernels cannot run a layer of this shape on this device, or None."""
    if device.type != "cuda":
        return f"sparse tensor cores need an NVIDIA GPU, and this layer runs on {device.type}"
    if card(device).sm < 80:
        return f"the 2:4 kernels need an NVIDIA card from the RTX 30 series on, not {card(device).name}"
    return shape_obstacle(out_features, in_features) or nvrtc.obstacle()


def aligned(tensor: Tensor) -> Tensor:
    """The tensor as the kernels address it: contiguous, from a 16-byte boundary. Copies only if it has to."""
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _compressed(weight: QuantWeight) -> tuple[Tensor, Tensor]:
    if weight.meta is None:
        raise ValueError("A 2:4 weight has lost its metadata.")
    check_compressed(weight.codes, weight.meta)
    return aligned(weight.codes), aligned(weight.meta)


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    if feed.tokens <= weight_only.FEW_TOKENS:
        return weight_only.run(feed, weight, bias, side, sink)
    fmt = weight.format
    scale = weight.scale if weight.scale.dtype == torch.float32 else weight.scale.float()
    operands = (*feed.int8(fmt.rotation), *_compressed(weight), scale.contiguous())
    if feed.x.dtype != torch.float32:
        epilogue, out = epilogue_for(feed, fmt.out_features, bias, side, sink, fmt.rotation)
        if fits(epilogue, out):
            return deliver(gemm_sparse(*operands, epilogue, out), sink)
    epilogue, out = epilogue_for(feed, fmt.out_features, bias, None, None)
    return finish(gemm_sparse(*operands, epilogue, out), feed, side, sink)


def run_expanded(
    feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None
) -> Tensor:
    if feed.tokens <= weight_only.FEW_TOKENS:
        return weight_only.run(feed, weight, bias, side, sink)
    from ...kernels.sparse.expand_triton import sparse_expand

    expanded = QuantWeight(replace(weight.format, sparse=False), sparse_expand(*_compressed(weight)), weight.scale)
    return dense.run(feed, expanded, bias, side, sink)


ENGINE = Engine("sparse", _accepts, lambda fmt, on: kernel_obstacle(fmt.out_features, fmt.in_features, on), run)
EXPANDED_ENGINE = Engine("tc", _accepts, lambda _, on: triton_obstacle(on), run_expanded)
