"""A whole layer as one op, which is what torch.compile and autograd see."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..eager import EagerRunner
from ..schemes import dequantize
from ..weights import LowRank, QuantWeight, WeightFormat

# Written out, because torch before 2.7 infers none from a builtin `list`.
_SCHEMA = (
    "(Tensor x, Tensor?[] tensors, Tensor? bias, Tensor? down, Tensor? up, str fmt, str backend, str situ, "
    "str? input_act) -> Tensor"
)


@torch.library.custom_op("w8a8::linear", mutates_args=(), schema=_SCHEMA)
def linear_op(
    x: Tensor,
    tensors: list[Tensor | None],
    bias: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    fmt: str,
    backend: str,
    situ: str,
    input_act: str | None,
) -> Tensor:
    """A whole layer of any format. It takes no layer name, so blocks of one shape share a compiled graph."""
    weight = _weight(fmt, tensors)
    side = None if down is None or up is None else LowRank(down, up)
    runner = _shared_runner(fmt, backend, situ)
    y = runner.run(runner.feed(x.detach(), input_act), weight, None if bias is None else bias.detach(), side)
    runner.forget()  # it serves many layers, and hears of no change to them
    return y.detach()  # autograd forbids changing a custom op's result in place if it is a view


@linear_op.register_fake
def _(x: Tensor, tensors: Any, bias: Any, down: Any, up: Any, fmt: str, *options: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], WeightFormat.from_json(fmt).out_features))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tensors, _, down, _, ctx.fmt, _, _, input_act = inputs
    ctx.plain = down is None and input_act is None
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """The gradient for x, straight through the rounding, so that adapters can be trained around frozen layers."""
    if not ctx.plain:
        raise NotImplementedError("w8a8::linear has a gradient only without a side branch or an input activation.")
    return grad @ dequantize(_weight(ctx.fmt, list(ctx.saved_tensors)), grad.dtype), *[None] * 8


linear_op.register_autograd(_backward, setup_context=_remember)


def _weight(fmt: str, tensors: list[Any]) -> QuantWeight:
    return QuantWeight(WeightFormat.from_json(fmt), *tensors)


@cache
def _shared_runner(fmt: str, backend: str, situ: str) -> EagerRunner:
    return EagerRunner("", WeightFormat.from_json(fmt), backend, situ)
