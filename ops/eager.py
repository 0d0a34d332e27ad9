"""Calling a layer: each kind of call is planned once, and after that only launched."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ..kernels.quantize.prologue import PLAIN, situ_ref
from ..kernels.quantize.rotation import apply_blocks
from ..kernels.quantize.table import Quantize
from ..kernels.runtime.device import is_capturing
from ..kernels.runtime.memory import row_chunks, unrecorded
from .engines import plan_call
from .engines.base import Call, Direct, Run, finish
from .feed import Feed, Sink
from .weights import LowRank, QuantWeight, WeightFormat

_INPUT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_PLANS = 64  # for one layer. Making one again only looks its kernels up.


class EagerRunner:
    """`y = act(x) W^T + bias + side(act(x))`. The weight comes with each call, so a host may move it between calls."""

    def __init__(self, name: str, fmt: WeightFormat, backend: str = "auto", situ: str = "fused") -> None:
        self.name = name
        self.format = fmt
        self.backend = backend
        self.situ = situ
        self.kernels: set[str] = set()
        """The names of the kernels that have run this layer."""
        self._plans: dict[tuple[Any, ...], Run] = {}
        self._direct: dict[tuple[Any, ...], Direct] = {}
        self._corrected: tuple[Any, Any, LowRank] | None = None

    @property
    def title(self) -> str:
        return f"Layer {self.name!r}" if self.name else "This layer"

    def feed(self, x: Tensor, input_act: str | None) -> Feed:
        feed = Feed(x, input_act)
        if input_act == "situ" and self.situ != "fused":
            return Feed((feed.dense() if self.situ == "separate" else situ_ref(x)).view(*feed.lead, feed.features))
        return feed

    def run_plain(self, x: Tensor, weight: QuantWeight, bias: Tensor | None) -> Tensor:
        """`run(Feed(x), weight, bias)`, by a shorter way where the plan has one."""
        direct = self._direct.get((x.shape, x.dtype, x.get_device(), bias is None))
        if direct is not None and weight.down is None and weight.basis is None and weight.input_gain is None:
            if (y := direct(x, weight, bias)) is not None:
                return y
        return self.run(Feed(x), weight, bias)

    def run(
        self,
        feed: Feed,
        weight: QuantWeight,
        bias: Tensor | None,
        side: LowRank | None = None,
        sink: Sink | None = None,
    ) -> Tensor:
        """Run with the neighbouring work fused where the engine can. Returns [..., N], or the sink's `out`."""
        device, dtype = feed.device, feed.dtype
        # Kernels take bare addresses, so a mistake here would read foreign memory rather than raise.
        if weight.codes.device != device or (bias is not None and bias.device != device):
            raise ValueError(f"{self.title} has its weights on {weight.codes.device}, but its input is on {device}.")
        if bias is not None and (bias.dtype is not dtype or not bias.is_contiguous()):
            bias = bias.to(dtype).contiguous()
        if weight.down is not None:
            side = self._with_correction(side, weight, feed.x)
        if side is not None:
            side = side.aligned(dtype, device)
        if weight.basis is not None or weight.input_gain is not None:
            product = self.run(_in_stored_basis(feed, weight), _bare(weight), bias)
            y = finish(product.to(dtype), feed, side, sink)
        else:
            key = feed.kind, bias is None, side and side.shape, sink and sink.kind
            y = (self._plans.get(key) or self._plan(key, feed, bias, side, sink))(feed, weight, bias, side, sink)
        if sink is not None and sink.out is not None:
            return sink.out
        return y if len(feed.lead) == 1 else y.view(*feed.lead, self.format.out_features)

    def _plan(
        self, key: tuple[Any, ...], feed: Feed, bias: Tensor | None, side: LowRank | None, sink: Sink | None
    ) -> Run:
        n, k = self.format.out_features, self.format.in_features
        if feed.features != k:
            raise ValueError(f"{self.title} takes {k} features, but its input has {feed.features}.")
        if feed.dtype not in _INPUT_DTYPES:
            raise ValueError(f"{self.title} takes float16, bfloat16 or float32 input, not {feed.dtype}.")
        rank = 0 if side is None else len(side.down)
        if side is not None and side.shape != (n, rank, rank, k):
            raise ValueError(
                f"{self.title} is {[n, k]}, but its LoRA is {list(side.up.shape)} by {list(side.down.shape)}."
            )
        if not feed.tokens:
            return lambda feed, *_: feed.x.new_empty((0, n))
        call = Call(Quantize(*feed.kind[1:]), feed.device, bias is not None, rank, *(sink.kind if sink else ()))
        run, route, direct = plan_call(self.format, self.backend, call)
        self.kernels.update(route.kernels)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
            self._direct.clear()
        if not is_capturing(feed.device):  # its kernels may not have been checked
            self._plans[key] = run
            if direct is not None and feed.prologue is PLAIN and side is None and sink is None:
                self._direct[(*feed.lead, k), feed.dtype, feed.x.get_device(), bias is None] = direct((*feed.lead, n))
        return run

    def _with_correction(self, side: LowRank | None, weight: QuantWeight, x: Tensor) -> LowRank:
        """The weight's stored correction and `side` as one branch, kept for as long as both of them live."""
        kept = self._corrected
        if kept is not None and kept[0]() is weight.down and (kept[1] and kept[1]()) is side:
            return kept[2]
        assert weight.down is not None and weight.up is not None
        branch = LowRank(weight.down.detach(), weight.up.detach())
        with unrecorded():
            branch = branch if side is None else side.aligned(x.dtype, x.device).stacked(branch)
        if not is_capturing(x.device):
            self._corrected = weakref.ref(weight.down, self.forget), side and weakref.ref(side, self.forget), branch
        return branch

    def forget(self, *_: object) -> None:
        """For after a weight's stored correction has been changed in place."""
        self._corrected = None


def _bare(weight: QuantWeight) -> QuantWeight:
    return QuantWeight(weight.format, weight.codes, weight.scale, weight.zero, weight.meta, weight.input_scale)


def _in_stored_basis(feed: Feed, weight: QuantWeight) -> Feed:
    x = feed.dense()
    # A gain or a basis can take a value past the range of float16.
    out = torch.empty_like(x, dtype=torch.float32 if x.dtype is torch.float16 else x.dtype)
    for rows in row_chunks(*x.shape):
        part = x[rows] if weight.input_gain is None else x[rows].float() * weight.input_gain
        out[rows] = part if weight.basis is None else apply_blocks(part, weight.basis)
    return Feed(out)
