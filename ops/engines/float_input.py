"""Engines that leave the input in float. Few tokens unpack the weight in registers; many go through BLAS."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from ...kernels.quantize.prologue import headroom
from ...kernels.runtime.memory import row_chunks
from ...kernels.runtime.obstacles import ampere_obstacle
from ...kernels.weight_only.packing import Layout
from ...kernels.weight_only.table import DEQUANTIZE, MATMUL, Dequantize, Matmul
from ..feed import Feed
from ..schemes import decode
from ..schemes.block import BLOCK_SCHEMES
from ..schemes.fp8 import FP8_SCHEMES
from ..schemes.weight_only import layout_of
from ..select import NoKernelError
from ..weights import QuantWeight
from .base import Planner, Run, unfused

UNPACKED_TOKENS = 128  # past this, unpacking once for every 16 tokens costs more than writing the float weight out
CHUNK_ELEMENTS = 1 << 26  # of float weight at a time


def parts(weight: QuantWeight) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """`codes`, `scale`, `zero` and `meta`, as the kernels take them."""
    scale = weight.scale if weight.format.group else weight.scale.float()
    zero = None if weight.zero is None else weight.zero.contiguous()
    meta = None if weight.meta is None else weight.meta.contiguous()
    return weight.codes.contiguous(), scale.contiguous(), zero, meta


def _plan_input(planner: Planner) -> Callable[[Feed], Tensor]:
    """The input as the stored weights see it, rotated, and divided by its `headroom`."""
    given, rotation = planner.call.input, planner.format.rotation
    if given.plain and not rotation:
        return lambda feed: feed.x
    rotate = planner.quantizer(rotation=rotation, codes=given.dtype)
    planner.selections.insert(0, planner.selections.pop())
    return lambda feed: feed.form(rotate)[0]


def plan_unpacking(planner: Planner, backend: str = "tc") -> Run:
    """One kernel that reads the codes. Also for W8A8 weights, which are those of `int8_weight`."""
    fmt, (given, _, bias, *_) = planner.format, planner.call
    problem = Matmul(given.tokens, layout_of(fmt), given.dtype, bias, headroom(fmt.rotation, given.dtype))
    matmul, prepare = planner.pick(MATMUL, problem, backend), _plan_input(planner)
    return unfused(lambda feed, weight, bias, *_: matmul(prepare(feed), *parts(weight), bias))


def _through_blas(planner: Planner, chunks: list[slice], rows_of: Callable[[QuantWeight, slice], Tensor]) -> Run:
    fmt, prepare = planner.format, _plan_input(planner)
    gain = headroom(fmt.rotation, planner.call.input.dtype)

    def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, *_: object) -> Tensor:
        x = prepare(feed)
        y = x.new_empty((feed.tokens, fmt.out_features))
        for rows in chunks:
            out = y[:, rows]
            added, beta = (out, 0) if bias is None else (bias[rows], 1)
            torch.addmm(added, x, rows_of(weight, rows).T, beta=beta, alpha=gain, out=out)
        return y

    return unfused(run)


def _plan_dequantizing(planner: Planner, layout: Layout) -> Run:
    (n, k, *_), dtype = layout, planner.call.input.dtype
    dequantize = planner.pick(DEQUANTIZE, Dequantize(layout, dtype))
    step = -(-n // (-(-n * k // CHUNK_ELEMENTS) * 128)) * 128

    def rows_of(weight: QuantWeight, rows: slice) -> Tensor:
        return dequantize(weight.codes.new_empty((rows.stop - rows.start, k), dtype=dtype), rows.start, *parts(weight))

    return _through_blas(planner, [slice(first, min(first + step, n)) for first in range(0, n, step)], rows_of)


def plan_weight_only(planner: Planner) -> Run:
    if planner.call.input.tokens <= UNPACKED_TOKENS:
        with suppress(NoKernelError):
            return plan_unpacking(planner)
    return _plan_dequantizing(planner, layout_of(planner.format))


def plan_sparse_weight_only(planner: Planner) -> Run:
    """The same plan: it is the CUDA kernel that uses the sparse tensor cores."""
    planner.require(ampere_obstacle(planner.call.device))
    return plan_weight_only(planner)


def plan_dequant(planner: Planner) -> Run:
    """Runs every format on every device, in plain torch where no kernel decodes it."""
    fmt, dtype = planner.format, planner.call.input.dtype
    fp8 = fmt.scheme in FP8_SCHEMES
    if fmt.scheme not in BLOCK_SCHEMES and not (fp8 and fmt.group):
        with suppress(NoKernelError):
            return _plan_dequantizing(planner, layout_of(fmt)._replace(fp8=fp8))
    chunks = list(row_chunks(fmt.out_features, fmt.in_features))
    return _through_blas(planner, chunks, lambda weight, rows: decode(weight, rows).to(dtype))
