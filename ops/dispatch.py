"""Which engine runs a format on a device, and why it is not the one that was asked for."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.device import is_capturing
from .engines import ENGINES, dequant
from .engines.base import Engine
from .feed import Feed
from .schemes import dequantize, quantize
from .selfcheck import failure, noise, warn_once
from .weights import WeightFormat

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


@cache
def _self_check(engine: Engine, fmt: WeightFormat, device: torch.device) -> str | None:
    def trial() -> tuple[Tensor, Tensor]:
        w, x = noise(fmt.out_features, fmt.in_features), noise(141, fmt.in_features, seed=1)
        x[3] = 0
        if fmt.sparse:
            w[:, ::2] = 0
        weight = quantize(w / fmt.in_features**0.5, fmt)
        if fmt.scheme == "fp8_static":
            weight = replace(weight, input_scale=x.abs().amax() / 448)
        on_device, half = weight.to(device), x.to(device, torch.float16)
        result = [engine.run(Feed(part), on_device, None, None, None) for part in (half[:1], half[1:])]
        return torch.cat(result), x @ dequantize(weight).T

    return failure(trial, tolerance=0.06)  # FP8 activations alone are 3% off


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
