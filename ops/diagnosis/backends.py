"""Each backend's state, error and speed on one layer, and the kernels that no such layer reaches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from ...kernels.attention.table import ATTENTION, Attention
from ...kernels.lora.table import LORA_DOWN, LoraDown
from ...kernels.qk_rope.table import QK_ROPE, QkRope
from ...kernels.quantize.table import Quantize
from ...kernels.runtime.device import card
from ...kernels.runtime.reasons import Kind, Reason
from ...kernels.runtime.table import noise
from ..device_types import device_holds
from ..engines import plan_call
from ..engines.base import Call, Planner
from ..engines.float_input import plan_unpacking
from ..feed import Feed
from ..schemes import SCHEMES, dequantize, plan_format, quantize
from ..schemes.base import UnfitShapeError
from ..schemes.fp8 import E4M3, FP8_SCHEMES, static_scale
from ..search import call_times
from ..select import NoKernelError
from ..sparsity import magnitude_mask, shape_obstacle
from ..weights import WeightFormat

OK, UNAVAILABLE, FAILED = "ok", "unavailable", "FAILED"
CASES = (
    *(("tc", scheme) for scheme in SCHEMES),
    ("sparse", "int8_row"),
    ("int_mm", "int8_convrot"),
    ("dequant", "int8_convrot"),
    ("bnb", "int8_row"),
)
_WIDTH = 3072  # Flux's


@dataclass(frozen=True)
class Finding:
    backend: str
    scheme: str
    state: str
    reason: str = ""
    remedy: str = ""
    error: float | None = None  # relative to a float32 product with the same stored weights
    microseconds: float | None = None
    kernels: tuple[str, ...] = ()  # those that ran


@dataclass(frozen=True)
class OtherKernel:
    name: str
    state: str
    reason: str = ""
    remedy: str = ""
    kernels: tuple[str, ...] = ()


def usual_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if card(device).sm >= 80 else torch.float16


def _remedy(reason: Reason, device: torch.device) -> str:
    if reason.remedy:
        return f"{reason.remedy[0].upper()}{reason.remedy[1:]}."
    if device.type != "cpu" or torch.cuda.is_available():
        return "None needed: layers fall back to a backend that runs here."
    if torch.version.cuda or torch.version.hip:
        return "torch finds no GPU. If there is one, check its driver and CUDA_VISIBLE_DEVICES."
    return "This torch has no GPU support. For an NVIDIA or AMD card, install its CUDA or ROCm build."


def _not_running(reason: Reason, device: torch.device) -> tuple[str, str, str]:
    """The state, the reason and the remedy."""
    return FAILED if reason.kind in (Kind.BROKEN, Kind.WRONG) else UNAVAILABLE, reason.text, _remedy(reason, device)


class Layer:
    """One random layer on one device, to check and time every backend with."""

    def __init__(self, device: torch.device, tokens: int, outputs: int, inputs: int) -> None:
        self.device, self.dtype = device, usual_dtype(device)
        self.x = noise(tokens, inputs).to(device, self.dtype)
        self.w = (noise(outputs, inputs, seed=1) / inputs**0.5).to(device, self.dtype)
        self.bias = (noise(outputs, seed=2) / 8).to(device, self.dtype)
        self.float_microseconds = self._time(lambda: torch.nn.functional.linear(self.x, self.w, self.bias))

    def _time(self, call: Callable[[], object]) -> float:
        return call_times([call], self.device)[0] * 1e3

    def _format(self, backend: str, scheme: str) -> WeightFormat:
        n, k = self.w.shape
        if backend != "sparse":
            return plan_format(scheme, n, k)
        if reason := shape_obstacle(n, k):
            raise UnfitShapeError(reason)
        return replace(plan_format(scheme, n, k), sparse=True)

    def examine(self, backend: str, scheme: str) -> Finding:
        if scheme in FP8_SCHEMES and not device_holds(self.device, E4M3):
            return Finding(backend, scheme, UNAVAILABLE, f"{self.device.type} has no FP8 type", "Use another scheme.")
        try:
            fmt = self._format(backend, scheme)
        except UnfitShapeError as error:
            return Finding(backend, scheme, UNAVAILABLE, str(error), "Try another --shape.")
        call = Call(Quantize(len(self.x), fmt.in_features, self.dtype), self.device, bias=True)
        run, route, _ = plan_call(fmt, backend, call)
        if route.backend != backend:
            return Finding(backend, scheme, *_not_running(next(iter(route.passed_over.values())), self.device))
        weight = quantize(self.w * magnitude_mask(self.w) if fmt.sparse else self.w, fmt)
        if scheme == "fp8_static":
            weight = replace(weight, input_scale=static_scale(self.x.abs()))

        def layer() -> torch.Tensor:
            return run(Feed(self.x), weight, self.bias, None, None)

        expected = torch.addmm(self.bias.float(), self.x.float(), dequantize(weight).T)
        off = float((layer() - expected).norm() / expected.norm())
        if not off <= (0.04 if scheme in FP8_SCHEMES else 0.02):
            text = f"the whole layer failed the numerical self-check (off by {off:.1%})"
            return Finding(backend, scheme, FAILED, text, "Do not use this backend here, and report this as a bug.")
        return Finding(backend, scheme, OK, error=off, microseconds=self._time(layer), kernels=route.kernels)


def other_kernels(device: torch.device) -> Iterator[OtherKernel]:
    """Selecting a kernel builds it, runs it and compares it with its reference."""
    dtype = usual_dtype(device)
    rope, lora = QkRope(1, 4096, 24, 24, 128, False, dtype, dtype, torch.float32), LoraDown(4096, 32, _WIDTH, dtype)
    attention = Attention(1, 2, 2, 256, 256, 128, dtype)
    cases: dict[str, tuple[str, Callable[[Planner], object]]] = {
        "QK-norm with RoPE": ("int8_convrot", lambda planner: planner.pick(QK_ROPE, rope)),
        "LoRA down-projection": ("int8_convrot", lambda planner: planner.pick(LORA_DOWN, lora)),
        "few tokens, int8_convrot": ("int8_convrot", plan_unpacking),
        "few tokens, int4_weight": ("int4_weight", plan_unpacking),
        "INT8 attention": ("int8_convrot", lambda planner: planner.pick(ATTENTION, attention)),
    }
    for name, (scheme, plan) in cases.items():
        planner = Planner(plan_format(scheme, _WIDTH, _WIDTH), Call(Quantize(1, _WIDTH, dtype), device, bias=True))
        try:
            plan(planner)
        except NoKernelError as error:
            yield OtherKernel(name, *_not_running(error.reason, device))
        else:
            yield OtherKernel(name, OK, kernels=tuple(selection.name for selection in planner.selections))
