"""Engines that quantize the input too: one launch for that, and one for the product with its epilogue."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.blockscale.table import BLOCK_GEMM, BLOCK_QUANTIZE, BLOCKS, BlockQuantize
from ...kernels.gemm.epilogue import Epilogue
from ...kernels.gemm.table import GEMM, Gemm
from ...kernels.lora.table import LORA_DOWN, LoraDown
from ...kernels.runtime.device import card
from ...kernels.runtime.memory import allocator
from ...kernels.runtime.obstacles import ampere_obstacle
from ...kernels.runtime.reasons import Kind, Reason
from ...kernels.runtime.table import Launch, Operation
from ...kernels.sparse.compressed import check_compressed, shape_obstacle
from ...kernels.sparse.table import EXPAND, SPARSE_GEMM, Expand
from ..feed import Feed, Sink
from ..schemes.block import TILED
from ..schemes.fp8 import E4M3, E5M2
from ..select import NoKernelError
from ..weights import LowRank, QuantWeight
from .base import Call, Direct, Planner, Run, float_lora_down, unfused
from .float_input import plan_unpacking

FEW_TOKENS = 16  # up to here a W8A8 layer is faster with its input left in float
_Product = tuple[Launch, bool]  # the kernel, and whether its epilogue takes the side branch and the sink


def _pick_product(planner: Planner, operation: Operation, backend: str = "tc", **options: Any) -> _Product:
    """`options` are fields of `Gemm`."""
    fmt, (given, _, bias, rank, gate, residual) = planner.format, planner.call
    plain = Gemm(given.tokens, fmt.out_features, fmt.in_features, given.dtype, bias=bias, **options)
    if {gate, residual} <= {None, given.dtype}:
        with suppress(NoKernelError):
            whole = plain._replace(rank=rank, gate=gate is not None, residual=residual is not None)
            return planner.pick(operation, whole, backend), True
    return planner.pick(operation, plain, backend), False


def _pick_lora_down(planner: Planner) -> Launch | None:
    """The kernel that takes a LoRA's down-projection from the INT8 input, where the float one is not in memory.

    Writing that out and reading it back would move four bytes for each value. Its codes are one, and are the input
    that the layer's own weights see.
    """
    given, rank = planner.call.input, planner.call.rank
    if rank and not given.plain:
        with suppress(NoKernelError):
            return planner.pick(LORA_DOWN, LoraDown(given.tokens, rank, planner.format.in_features, given.dtype))
    return None


def _assemble(
    planner: Planner, product: _Product, quantize: Launch, per_token_int8: bool = False, sparse: bool = False
) -> Run:
    (gemm, fused), fmt, given = product, planner.format, planner.call.input
    m, n, dtype, rotation, static = (
        given.tokens,
        fmt.out_features,
        given.dtype,
        fmt.rotation,
        fmt.scheme == "fp8_static",
    )
    lora_down = _pick_lora_down(planner) if fused and per_token_int8 else None
    new_out = allocator((m, n), dtype, planner.call.device)
    planner.selections.append(planner.selections.pop(0))  # the product is chosen first, and launched last

    def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
        a, a_scale = quantize(feed.x, feed.prologue, _input_scale(weight)) if static else feed.form(quantize)
        b, b_scale = weight.codes, weight.scale
        if b_scale.dtype is not torch.float32 or not (b.is_contiguous() and b_scale.is_contiguous()):
            b, b_scale = b.contiguous(), b_scale.float().contiguous()
        t = up = gate = residual = out = None
        if side is not None:
            t = lora_down(a, a_scale, side.rotated_down(rotation)) if lora_down else float_lora_down(feed, side)
            up = side.up
        if sink is not None:
            gate, residual, out = sink.operands(m, n, dtype)
        epilogue, y = Epilogue(bias, t, up, gate, residual), new_out() if out is None else out
        if sparse:
            gemm(a, a_scale, b, b_scale, epilogue, y, _meta(weight))
        else:
            gemm(a, a_scale, b, b_scale, epilogue, y)
        return y if sink is None or out is not None else sink.deliver(y)

    return run if fused else unfused(run)


def _direct(call: Call, quantize: Launch, gemm: Launch, shape: tuple[int, ...]) -> Direct:
    """Two launches and two allocations. A small layer's time is the host's, and records and views would double it."""
    (m, k, dtype, *_), index = call.input, -1 if call.device.index is None else call.device.index
    new_scratch, new_out = allocator((m * (k + 4),), torch.int8, call.device), allocator(shape, dtype, call.device)

    def direct(x: Tensor, weight: QuantWeight, bias: Tensor | None) -> Tensor | None:
        b, b_scale, bias_at = weight.codes, weight.scale, 0
        if bias is not None:
            bias_at = (
                bias.data_ptr() if bias.dtype is dtype and bias.get_device() == index and bias.is_contiguous() else 1
            )
        x_at, b_at = x.data_ptr(), b.data_ptr()
        if (x_at | b_at | bias_at) & 15 or b.get_device() != index or b_scale.dtype is not torch.float32:
            return None
        if not (x.is_contiguous() and b.is_contiguous() and b_scale.is_contiguous()):
            return None
        scratch, y = new_scratch(), new_out()
        a_at = scratch.data_ptr()
        quantize(x_at, a_at, a_at + m * k)
        gemm(a_at, a_at + m * k, b_at, b_scale.data_ptr(), b_scale.numel() > 1, bias_at, y.data_ptr())
        return y

    return direct


def _input_scale(weight: QuantWeight) -> Tensor:
    if weight.input_scale is None:
        raise ValueError("An fp8_static layer has no input scale. Calibrate it, or use fp8_dynamic.")
    return weight.input_scale.float()


def _meta(weight: QuantWeight) -> Tensor:
    if weight.meta is None:
        raise ValueError("A 2:4 weight has lost its metadata.")
    check_compressed(weight.codes, weight.meta)
    return weight.meta.contiguous()


def _few_tokens(planner: Planner) -> Run | None:
    if planner.call.input.tokens <= FEW_TOKENS:
        with suppress(NoKernelError):
            return plan_unpacking(planner)
    return None


def plan_int8(planner: Planner, backend: str = "tc") -> Run:
    """Dense INT8. A 2:4 weight gets its zeros back at each call."""
    fmt = planner.format
    if backend == "tc" and (few := _few_tokens(planner)):
        return few
    product = _pick_product(planner, GEMM, backend)
    expand = planner.pick(EXPAND, Expand(fmt.out_features, fmt.in_features)) if fmt.sparse else None
    quantize = planner.quantizer(rotation=fmt.rotation)
    dense = _assemble(planner, product, quantize, per_token_int8=True)
    if expand is None:
        if hasattr(quantize, "by_address") and hasattr(product[0], "by_address"):
            planner.direct = partial(_direct, planner.call, quantize.by_address, product[0].by_address)
        return dense
    return lambda feed, weight, *rest: dense(
        feed, replace(weight, codes=expand(weight.codes.contiguous(), _meta(weight))), *rest
    )


def plan_sparse(planner: Planner) -> Run:
    fmt, unfit = planner.format, shape_obstacle(planner.format.out_features, planner.format.in_features)
    planner.require(ampere_obstacle(planner.call.device) or (Reason(Kind.UNFIT, unfit) if unfit else None))
    if few := _few_tokens(planner):
        return few
    product = _pick_product(planner, SPARSE_GEMM)
    return _assemble(planner, product, planner.quantizer(rotation=fmt.rotation), per_token_int8=True, sparse=True)


def plan_fp8(planner: Planner) -> Run:
    fmt, facts = planner.format, card(planner.call.device)
    if fmt.group or fmt.variant == E5M2:
        raise NoKernelError(
            Reason(Kind.UNFIT, f"there is no kernel for {'block-scaled FP8' if fmt.group else 'E5M2'} weights")
        )
    if not facts.e4m3_units:
        raise NoKernelError(Reason(Kind.UNSUPPORTED, f"{facts.name} has no E4M3 tensor cores"))
    static = fmt.scheme == "fp8_static"
    product = _pick_product(planner, GEMM, codes=E4M3, static=static)
    return _assemble(planner, product, planner.quantizer(codes=E4M3, static=static))


def plan_block(planner: Planner) -> Run:
    fmt, given = planner.format, planner.call.input
    if fmt.group not in BLOCKS:
        raise NoKernelError(Reason(Kind.UNFIT, f"the kernels take blocks of 64 or 128, not {fmt.group}"))
    product = _pick_product(planner, BLOCK_GEMM, block=fmt.group)
    whole_rows = bool(given.norm or given.scale or given.shift)  # which the block quantizer does not see
    shape = (fmt.in_features, given.dtype, None, 0) if whole_rows else (given.width, given.dtype, given.act, given.head)
    run = _assemble(
        planner,
        product,
        planner.pick(BLOCK_QUANTIZE, BlockQuantize(given.tokens, *shape, fmt.group, fmt.scheme == TILED)),
    )
    return (lambda feed, *rest: run(feed.computed(), *rest)) if whole_rows else run
