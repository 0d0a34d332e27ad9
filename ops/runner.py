"""Running one quantized layer. The weights come with each call, so a host may move them between calls."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..kernels.prologue import ACTIVATIONS, row_chunks, situ_ref
from ..kernels.rotation import apply_blocks
from .dispatch import Choice, choose
from .engines.base import Run, finish
from .feed import Feed, Sink
from .schemes import dequantize
from .weights import TENSOR_FIELDS, LowRank, QuantWeight, WeightFormat


class Runner:
    """`y = act(x) W^T + bias + side(act(x))` on the best engine for x's device."""

    def __init__(self, name: str, fmt: WeightFormat, backend: str = "auto", situ: str = "fused") -> None:
        self.name = name
        self.format = fmt
        self.backend = backend
        self.situ = situ
        self._format_json = fmt.to_json()
        self._engines: dict[torch.device, Run] = {}

    def __reduce__(self) -> tuple[type[Runner], tuple[str, WeightFormat, str, str]]:
        return Runner, (self.name, self.format, self.backend, self.situ)

    def choice(self, device: torch.device) -> Choice:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return choose(self.format, self.backend, device)

    def __call__(
        self,
        x: Tensor,
        weight: QuantWeight,
        bias: Tensor | None,
        input_act: str | None = None,
        side: LowRank | None = None,
    ) -> Tensor:
        """x [..., K], or [..., 2K] for a gated activation -> [..., N]. One opaque op under torch.compile."""
        if torch.is_grad_enabled() and (x.requires_grad or (side is not None and side.up.requires_grad)):
            x = x if input_act is None else ACTIVATIONS[input_act].reference(x)
            y = self._as_op(x, weight, bias, None, None)
            return y if side is None else y + side(x)
        if torch.compiler.is_compiling():
            return self._as_op(x, weight, bias, input_act, side)
        try:
            feed = Feed(x, input_act)
        except ValueError as error:
            raise ValueError(f"{self._title}: {error}") from None
        if input_act == "situ" and self.situ != "fused":
            feed = Feed((feed.dense() if self.situ == "separate" else situ_ref(x)).view(*feed.lead, feed.features))
        return self.run(feed, weight, bias, side)

    def _as_op(
        self, x: Tensor, weight: QuantWeight, bias: Tensor | None, input_act: str | None, side: LowRank | None
    ) -> Tensor:
        tensors = [getattr(weight, name) for name in TENSOR_FIELDS]
        down, up = (None, None) if side is None else (side.down, side.up)
        return linear_op(x, tensors, bias, down, up, self._format_json, self.backend, self.situ, input_act)

    @property
    def _title(self) -> str:
        return f"Layer {self.name!r}" if self.name else "This layer"

    def run(
        self,
        feed: Feed,
        weight: QuantWeight,
        bias: Tensor | None,
        side: LowRank | None = None,
        sink: Sink | None = None,
    ) -> Tensor:
        """Run with the neighbouring work fused where the engine can. Returns [..., N], or the sink's `out`."""
        fmt, x = self.format, feed.x
        device = x.device
        # Kernels take bare addresses, so a mistake here would read foreign memory rather than raise.
        if feed.features != fmt.in_features:
            raise ValueError(f"{self._title} takes {fmt.in_features} features, but its input has {feed.features}.")
        if weight.codes.device != device or (bias is not None and bias.device != device):
            raise ValueError(f"{self._title} has its weights on {weight.codes.device}, but its input is on {device}.")
        if x.dtype not in _INPUT_DTYPES:
            raise ValueError(f"{self._title} takes float16, bfloat16 or float32 input, not {x.dtype}.")
        engine = self._engines.get(device)
        if engine is None:
            engine = self._engines[device] = self.choice(device).engine.run
        if weight.down is not None and weight.up is not None:
            correction = LowRank(weight.down, weight.up)
            side = correction if side is None else side.stacked(correction)
        if not feed.tokens:
            y = x.new_empty((0, fmt.out_features))
        elif weight.basis is None and weight.input_gain is None:
            y = engine(feed, weight, bias, side, sink)
        else:
            y = finish(engine(_in_stored_basis(feed, weight), weight, bias, None, None), feed, side, sink)
        if sink is not None and sink.out is not None:
            return sink.out
        return y if len(feed.lead) == 1 else y.view(*feed.lead, fmt.out_features)


_INPUT_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32))


def _in_stored_basis(feed: Feed, weight: QuantWeight) -> Feed:
    x = feed.dense()
    out = torch.empty_like(x)
    for rows in row_chunks(*x.shape):
        part = x[rows] if weight.input_gain is None else x[rows] * weight.input_gain
        out[rows] = part if weight.basis is None else apply_blocks(part, weight.basis)
    return Feed(out)


@torch.library.custom_op("w8a8::linear", mutates_args=())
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
    return _shared_runner(fmt, backend, situ)(x.detach(), weight, bias, input_act, side)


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
def _shared_runner(fmt: str, backend: str, situ: str) -> Runner:
    return Runner("", WeightFormat.from_json(fmt), backend, situ)
