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
from .recording import recording

_FUSED = frozenset({None, "gelu_tanh", "swiglu", "situ"})
_ARGUMENTS = ("act_weight", "act_eps", "residual", "residual_scale")  # ComfyUI's, after `input_act`


def route_input_act() -> None:
    host = getattr(comfy.ops, "linear_input_act", None)
    if host is not None and not getattr(host, "routes_w8a8", False):
        comfy.ops.linear_input_act = _routed(host)


def _routed(host: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(host)
    def linear_input_act(linear: Any, x: Tensor, input_act: str | None, *args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(_ARGUMENTS, args, strict=False), **kwargs) if args or kwargs else kwargs
        session = None if torch.compiler.is_compiling() else recording.session
        if len(args) > len(_ARGUMENTS) or not _can_fuse(linear, x, input_act, given):
            if session is not None:
                return session.call_host(host, (linear, x, input_act, *args), kwargs)  # type: ignore[no-any-return]
            return host(linear, x, input_act, *args, **kwargs)
        residual, gate = given.get("residual"), given.get("residual_scale")
        fits = session is None and residual is not None and _fits_sink(linear, x, residual, gate)
        sink = Sink(gate, residual) if fits else None
        if input_act == "rms_norm" and session is not None:  # which fuses the plain operations itself
            y = linear(torch.nn.functional.rms_norm(x, x.shape[-1:], given.get("act_weight"), given["act_eps"]))
        elif input_act == "rms_norm":
            y = linear.run(Feed(x, None, "rms", given["act_eps"], given.get("act_weight")), sink)
        else:
            y = linear(x, input_act) if sink is None else linear.run(Feed(x, input_act), sink)
        return y if residual is None or sink is not None else torch.addcmul(residual, y, gate)  # type: ignore[arg-type,no-any-return]

    linear_input_act.routes_w8a8 = True  # type: ignore[attr-defined]
    return linear_input_act


def _can_fuse(linear: Any, x: Tensor, input_act: str | None, given: dict[str, Any]) -> bool:
    # Hooks and bypass LoRAs must see the activation's result, and training needs its gradient.
    if not (isinstance(linear, QLinear) and linear.unhooked) or x.requires_grad or given.keys() - _ARGUMENTS:
        return False
    if input_act != "rms_norm":
        return input_act in _FUSED
    gain = given.get("act_weight")  # ComfyUI itself fetches one that is offloaded, or held by a module
    at_hand = gain is None or (isinstance(gain, Tensor) and (gain.shape, gain.device) == (x.shape[-1:], x.device))
    return at_hand and isinstance(given.get("act_eps"), float) and not torch.compiler.is_compiling()


def _fits_sink(linear: QLinear, x: Tensor, residual: Tensor, gate: Any) -> bool:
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
