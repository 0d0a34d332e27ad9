"""Which engine runs a format on a device, and why it is not the one that was asked for."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.runtime.device import card, is_capturing
from ..kernels.runtime.log import warn_once
from ..kernels.runtime.table import noise
from .engines import ENGINES, dequant
from .engines.base import Engine, Run
from .feed import Feed, Sink
from .schemes import quantize
from .selfcheck import failure
from .weights import LowRank, WeightFormat

_FALLBACKS = {
    "auto": ("tc", "int_mm", "dequant"),
    "tc": ("tc", "int_mm", "dequant"),
    "sparse": ("sparse", "tc", "int_mm", "dequant"),
    "int_mm": ("int_mm", "dequant"),
    "dequant": ("dequant",),
    "bnb": ("bnb", "dequant"),
}


class Choice(NamedTuple):
    engine: Engine
    reason: str  # why a better backend was passed over; empty if none was

    @property
    def backend(self) -> str:
        return self.engine.backend


def _trial(
    engine: Engine, fmt: WeightFormat, device: torch.device, tokens: int, dtype: torch.dtype, fused: bool
) -> tuple[Tensor, Tensor]:
    """The engine's result, and that of plain torch on the CPU. `fused` adds every kind of neighbouring work."""
    n, k = fmt.out_features, fmt.in_features
    w, x = noise(n, k) / k**0.5, noise(tokens, k, seed=1)
    x[3:4] = 0
    if fmt.sparse:
        w[:, ::2] = 0
    weight = quantize(w, fmt)
    if fmt.scheme == "fp8_static":
        weight = replace(weight, input_scale=x.abs().amax() / 448)
    extras = (
        noise(n, seed=2),
        noise(16, k, seed=3) / k**0.5,
        noise(n, 16) / 4,
        noise(n, seed=4),
        noise(tokens, n, seed=5),
    )

    def outcome(run: Run, place: torch.device, kind: torch.dtype) -> Tensor:
        if not fused:
            return run(Feed(x.to(place, kind)), weight.to(place), None, None, None)
        bias, down, up, gate, residual = (tensor.to(place, kind) for tensor in extras)
        return run(Feed(x.to(place, kind), "silu"), weight.to(place), bias, LowRank(down, up), Sink(gate, residual))

    outcome(engine.run, device, dtype)  # later launches take a shorter route than the first
    return outcome(engine.run, device, dtype), outcome(dequant.run, torch.device("cpu"), torch.float32)


@cache
def _self_check(engine: Engine, fmt: WeightFormat, device: torch.device) -> str | None:
    usual = torch.bfloat16 if card(device).int8_dot else torch.float16  # older cards have no bfloat16
    for case in ((1, usual, False), (140, usual, False), (140, torch.float16, True)):
        if reason := failure(partial(_trial, engine, fmt, device, *case), tolerance=0.06):  # FP8 alone is 3% off
            return reason
    return None


def obstacle(engine: Engine, fmt: WeightFormat, device: torch.device) -> str | None:
    """Why the engine cannot run this format here. On a GPU the first question tries it against the reference."""
    reason = engine.obstacle(fmt, device)
    if reason is not None or device.type != "cuda" or engine is dequant.ENGINE or is_capturing(device):
        return reason
    return _self_check(engine, replace(fmt, out_features=384, in_features=max(512, fmt.rotation)), device)


@cache
def choose(fmt: WeightFormat, backend: str, device: torch.device) -> Choice:
    """The first engine that can run, from `backend` down. A fallback is logged once for each reason."""
    reasons: list[str] = []
    # Weights that are 2:4 already lose nothing on the sparse kernels.
    for name in _FALLBACKS["sparse" if fmt.sparse and backend == "auto" else backend]:
        for engine in ENGINES:
            if engine.backend != name or not engine.accepts(fmt):
                continue
            reason = obstacle(engine, fmt, device)
            if reason is None:
                if reasons:
                    warn_once(f"using {name}, {reasons[0]}")
                return Choice(engine, "; ".join(reasons))
            if (line := f"not {name}: {reason}") not in reasons:
                reasons.append(line)
    raise AssertionError("dequant runs everything")
