"""Finding out what this machine can run: its versions, and each backend's state, error and speed."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata

import torch

from ..kernels.quantize.table import Quantize
from ..kernels.runtime import nvrtc
from ..kernels.runtime.device import card, disabled
from ..kernels.runtime.reasons import Kind, Reason
from ..kernels.runtime.table import noise
from ..ops.engines import plan_call
from ..ops.engines.base import Call
from ..ops.feed import Feed
from ..ops.schemes import SCHEMES, dequantize, plan_format, quantize
from ..ops.schemes.base import UnfitShapeError
from ..ops.schemes.fp8 import FP8_SCHEMES, static_scale
from ..ops.search import call_times
from ..ops.sparsity import magnitude_mask, shape_obstacle
from ..ops.weights import WeightFormat

OK, UNAVAILABLE, FAILED = "ok", "unavailable", "FAILED"
CASES = (
    *(("tc", scheme) for scheme in SCHEMES),
    ("sparse", "int8_row"),
    ("int_mm", "int8_convrot"),
    ("dequant", "int8_convrot"),
    ("bnb", "int8_row"),
)
_PACKAGES = (
    "comfyui-w8a8",
    "triton",
    "triton-windows",
    "triton-rocm",
    "pytorch-triton-rocm",
    "bitsandbytes",
    "comfy-kitchen",
)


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


def environment(device: torch.device) -> dict[str, str]:
    """Versions and hardware. It holds no path or host name, as it is meant for public bug reports."""
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    facts = {
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": f"{torch.__version__} ({runtime or 'no GPU support'})",
    }
    for package in _PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    if disabled():
        facts["W8A8_DISABLE"] = ",".join(sorted(disabled()))
    if device.type != "cuda":
        return {**facts, "device": device.type}
    gpu, memory = card(device), torch.cuda.get_device_properties(device).total_memory
    facts["nvrtc"] = "missing" if nvrtc.obstacle() else "found"
    return {**facts, "device": f"{gpu.name} ({gpu.arch}, {memory / 2**30:.0f} GiB)"}


def _remedy(reason: Reason, device: torch.device) -> str:
    """What to do about a backend that does not run."""
    if reason.remedy:
        return f"{reason.remedy[0].upper()}{reason.remedy[1:]}."
    if device.type != "cpu" or torch.cuda.is_available():
        return "None needed: layers fall back to a backend that runs here."
    if torch.version.cuda or torch.version.hip:
        return "torch finds no GPU. If there is one, check its driver and CUDA_VISIBLE_DEVICES."
    return "This torch has no GPU support. For an NVIDIA or AMD card, install its CUDA or ROCm build."


class Bench:
    """One random layer on one device, to check and time every backend with."""

    def __init__(self, device: torch.device, tokens: int, outputs: int, inputs: int) -> None:
        self.device = device
        self.dtype = torch.float32
        if device.type == "cuda":
            self.dtype = torch.bfloat16 if card(device).sm >= 80 else torch.float16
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

    def _examine(self, backend: str, scheme: str) -> Finding:
        try:
            fmt = self._format(backend, scheme)
        except UnfitShapeError as error:
            return Finding(backend, scheme, UNAVAILABLE, str(error), "Try another --shape.")
        weight = quantize(self.w * magnitude_mask(self.w) if fmt.sparse else self.w, fmt)
        if scheme == "fp8_static":
            weight = replace(weight, input_scale=static_scale(self.x.abs()))
        call = Call(Quantize(len(self.x), fmt.in_features, self.dtype), self.device, bias=True)
        run, route = plan_call(fmt, backend, call)
        if route.backend != backend:
            reason = next(iter(route.passed_over.values()))
            state = FAILED if reason.kind in (Kind.BROKEN, Kind.WRONG) else UNAVAILABLE
            return Finding(backend, scheme, state, reason.text, _remedy(reason, self.device))

        def layer() -> torch.Tensor:
            return run(Feed(self.x), weight, self.bias, None, None)

        expected = torch.addmm(self.bias.float(), self.x.float(), dequantize(weight).T)
        off = float((layer() - expected).norm() / expected.norm())
        if not off <= (0.04 if scheme in FP8_SCHEMES else 0.02):
            text = f"the whole layer failed the numerical self-check (off by {off:.1%})"
            return Finding(backend, scheme, FAILED, text, "Do not use this backend here, and report this as a bug.")
        return Finding(backend, scheme, OK, error=off, microseconds=self._time(layer), kernels=route.kernels)

    def findings(self) -> Iterator[Finding]:
        """One for each case, as soon as it is known: if a driver crashes, the last line printed says where."""
        for backend, scheme in CASES:
            yield self._examine(backend, scheme)
