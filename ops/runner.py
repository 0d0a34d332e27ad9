"""Running one quantized layer. The weights come with each call, so a host may move them between calls."""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.quantize.prologue import ACTIVATIONS, situ_ref
from ..kernels.quantize.rotation import apply_blocks
from ..kernels.runtime.memory import row_chunks
from ..kernels.runtime.reasons import Kind, Reason
from .dispatch import Choice, choose
from .engines.base import Run, finish
from .feed import Feed, Sink, activated_width
from .weights import TENSOR_FIELDS, LowRank, QuantWeight, WeightFormat


class Route(NamedTuple):
    """What runs a layer on a device."""

    backend: str
    kernels: tuple[str, ...]  # by name, in the order of launching
    passed_over: tuple[Reason, ...]  # why each better backend is not used
    warnings: tuple[str, ...]  # sentences for the report. They have been logged.


class Runner:
    """`y = act(x) W^T + bias + side(act(x))` on the best engine for x's device."""

    def __init__(self, name: str, fmt: WeightFormat, backend: str = "auto", situ: str = "fused") -> None:
        import_module(".library.linear", __package__)  # registering an op takes too long to do when ComfyUI starts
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

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> Route:
        """Select, compile and check the kernels for a typical call in `dtype` on `device`, and say what they are."""
        choice = self.choice(device)
        if not choice.reason:
            return Route(choice.backend, (), (), ())
        warning = f"Fell back to {choice.backend} ({choice.reason})."
        return Route(choice.backend, (), (Reason(Kind.UNSUPPORTED, choice.reason),), (warning,))

    def __call__(
        self,
        x: Tensor,
        weight: QuantWeight,
        bias: Tensor | None,
        input_act: str | None = None,
        side: LowRank | None = None,
    ) -> Tensor:
        """x [..., K], or [..., 2K] for a gated activation -> [..., N]. One opaque op under torch.compile."""
        if input_act is not None:
            try:
                activated_width(input_act, x.shape[-1])
            except ValueError as error:
                raise ValueError(f"{self._title}: {error}") from None
        if torch.is_grad_enabled():
            if x.requires_grad or (side is not None and side.up.requires_grad):
                x = x if input_act is None else ACTIVATIONS[input_act].reference(x)
                y = self._as_op(x, weight, bias, None, None)
                return y if side is None else y + side(x)
            if bias is not None and bias.requires_grad:
                bias = bias.detach()  # the layer is frozen
        if torch.compiler.is_compiling():
            return self._as_op(x, weight, bias, input_act, side)
        feed = Feed(x, input_act)
        if input_act == "situ" and self.situ != "fused":
            feed = Feed((feed.dense() if self.situ == "separate" else situ_ref(x)).view(*feed.lead, feed.features))
        return self.run(feed, weight, bias, side)

    def _as_op(
        self, x: Tensor, weight: QuantWeight, bias: Tensor | None, input_act: str | None, side: LowRank | None
    ) -> Tensor:
        tensors = [getattr(weight, name) for name in TENSOR_FIELDS]
        down, up = (None, None) if side is None else (side.down, side.up)
        settings = self._format_json, self.backend, self.situ, input_act
        return torch.ops.w8a8.linear(x, tensors, bias, down, up, *settings)  # type: ignore[no-any-return]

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
