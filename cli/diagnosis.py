"""Finding out what this machine can run: its versions, and each backend's state, error and speed."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata

import torch

from ..kernels.runtime import nvrtc
from ..kernels.runtime.device import card, compiler_remedy
from ..kernels.runtime.table import noise
from ..ops import dispatch
from ..ops.engines import ENGINES
from ..ops.runner import Runner
from ..ops.schemes import SCHEMES, dequantize, plan_format, quantize
from ..ops.schemes.base import UnfitShapeError
from ..ops.schemes.fp8 import FP8_SCHEMES, static_scale
from ..ops.selfcheck import failure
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
    if device.type != "cuda":
        return {**facts, "device": device.type}
    gpu, memory = card(device), torch.cuda.get_device_properties(device).total_memory
    facts["nvrtc"] = "missing" if nvrtc.obstacle() else "found"
    return {**facts, "device": f"{gpu.name} ({gpu.arch}, {memory / 2**30:.0f} GiB)"}


def remedy(backend: str, state: str, reason: str, device: torch.device) -> str:
    """What to do about a backend that does not run, or nothing if the reason says so itself."""
    if state == FAILED and "could not be built" not in reason:
        return "Do not use this backend on this machine, and report this output as a bug."
    if state == FAILED and backend == "tc":
        return f"Use the Triton release that your torch asks for; {compiler_remedy()}."
    if state == FAILED:
        return "Update the GPU driver. If that does not help, report this output as a bug."
    if "install" in reason:
        return ""
    if device.type == "cuda" or torch.cuda.is_available():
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
        """The best of three short runs by the wall clock, so that the cost of launching counts."""
        count, times = 30 if self.device.type == "cuda" else 1, []
        for _ in range(3):
            self._wait()
            start = time.perf_counter()
            for _ in range(count):
                call()
            self._wait()
            times.append(time.perf_counter() - start)
        return min(times) / count * 1e6

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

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
        engine = next(engine for engine in ENGINES if engine.backend == backend and engine.accepts(fmt))
        if reason := engine.obstacle(fmt, self.device):
            return self._trouble(backend, scheme, UNAVAILABLE, reason)
        if reason := dispatch.obstacle(engine, fmt, self.device):
            return self._trouble(backend, scheme, FAILED, reason)

        weight = quantize(self.w * magnitude_mask(self.w) if fmt.sparse else self.w, fmt)
        if scheme == "fp8_static":
            weight = replace(weight, input_scale=static_scale(self.x.abs()))
        runner = Runner("", fmt, backend)
        expected = torch.addmm(self.bias.float(), self.x.float(), dequantize(weight).T)
        if reason := failure(
            lambda: (runner(self.x, weight, self.bias), expected), 0.04 if scheme in FP8_SCHEMES else 0.02
        ):
            return self._trouble(backend, scheme, FAILED, reason)
        off = float((runner(self.x, weight, self.bias) - expected).norm() / expected.norm())
        return Finding(
            backend, scheme, OK, error=off, microseconds=self._time(lambda: runner(self.x, weight, self.bias))
        )

    def _trouble(self, backend: str, scheme: str, state: str, reason: str) -> Finding:
        reason = reason.removesuffix("; see `w8a8 doctor`")
        return Finding(backend, scheme, state, reason, remedy(backend, state, reason, self.device))

    def findings(self) -> Iterator[Finding]:
        """One for each case, as soon as it is known: if a driver crashes, the last line printed says where."""
        for backend, scheme in CASES:
            yield self._examine(backend, scheme)
