"""Sends `comfy.ops.linear_input_act` to our fused quantizer, for our layers only.

Models call it as `linear_input_act(linear, x, "situ")` in place of `linear(situ(x))`. ComfyUI offers no hook there
that knows a layer's LoRAs, so the function is wrapped, once the first model has been converted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ...ops.feed import Feed, Sink
from .layer import QLinear

_FUSED = frozenset({None, "gelu_tanh", "swiglu", "situ"})
_RESIDUAL_ARGUMENTS = frozenset({"residual", "residual_scale"})


def route_input_act() -> None:
    host = getattr(comfy.ops, "linear_input_act", None)
    if host is not None and not getattr(host, "routes_w8a8", False):
        comfy.ops.linear_input_act = _routed(host)


def _routed(host: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(host)
    def linear_input_act(linear: Any, x: Tensor, input_act: str | None, *args: Any, **kwargs: Any) -> Tensor:
        if not _can_fuse(linear, x, input_act) or args or any(name not in _RESIDUAL_ARGUMENTS for name in kwargs):
            return host(linear, x, input_act, *args, **kwargs)
        if kwargs.get("residual") is None:
            return linear(x, input_act)  # type: ignore[no-any-return]
        residual, gate = kwargs["residual"], kwargs["residual_scale"]
        if _fits_sink(linear, x, residual, gate):
            return linear.run(Feed(x, input_act), Sink(gate, residual))  # type: ignore[no-any-return]
        return torch.addcmul(residual, linear(x, input_act), gate)

    linear_input_act.routes_w8a8 = True  # type: ignore[attr-defined]
    return linear_input_act


def _can_fuse(linear: Any, x: Tensor, input_act: str | None) -> bool:
    # Hooks and bypass LoRAs must see the activation's result, and training needs its gradient.
    return isinstance(linear, QLinear) and input_act in _FUSED and linear.unhooked and not x.requires_grad


def _fits_sink(linear: QLinear, x: Tensor, residual: Tensor, gate: Tensor) -> bool:
    """Whether the GEMM's epilogue gives what `residual + y * gate` would, in shape, type and broadcasting."""
    if torch.compiler.is_compiling() or linear.runner.situ != "fused":
        return False
    shape = (*x.shape[:-1], linear.out_features)
    per_item = (shape[0], *(1 for _ in shape[1:-1]), shape[-1])
    return (
        residual.shape == shape
        and residual.dtype == gate.dtype == x.dtype
        and gate.shape in (shape[-1:], per_item, shape)
    )
