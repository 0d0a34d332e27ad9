"""A linear layer as ComfyUI runs it from an INT8 file: through comfy-kitchen's public `int8_linear`."""

from __future__ import annotations

from importlib import import_module

import torch
from torch import Tensor

from ...kernels.gemm.table import GEMM
from ..weights import QuantWeight


class Kitchen:
    """Raises if comfy-kitchen cannot be used. `configured` says that ComfyUI has chosen its backends already."""

    def __init__(self, device: torch.device, configured: bool) -> None:
        # It falls back to torch's INT8 matmul, which on some cards ends the process instead of raising.
        if reason := next(row for row in GEMM.kernels if row.backend == "int_mm").obstacle(device):
            raise RuntimeError(reason.text)
        self._package = import_module("comfy_kitchen")
        self._configured = configured
        self._chosen: dict[tuple[object, ...], str] = {}

    @property
    def backends(self) -> set[str]:
        """Those that have run."""
        return set(self._chosen.values())

    def _choose(self, arguments: dict[str, object]) -> str:
        registry = self._package.registry
        if self._configured:
            return str(registry.get_capable_backend("int8_linear", arguments))
        # By default ComfyUI leaves the Triton backend off, and the CUDA one before CUDA 13.
        fast = ("hip", "cuda") if (torch.version.cuda or "").startswith("13.") else ("hip",)
        usable = (name for name in fast if registry.validate_backend_for_call(name, "int8_linear", arguments).success)
        return next(usable, "eager")

    def linear(self, x: Tensor, weight: QuantWeight, bias: Tensor, input_act: str | None) -> Tensor:
        arguments: dict[str, object] = {
            "x": x,
            "weight": weight.codes,
            "weight_scale": weight.scale,
            "bias": bias,
            "out_dtype": x.dtype,
            "convrot": True,
            "convrot_groupsize": weight.format.rotation,
            "input_act": input_act,
        }
        key = x.shape, weight.format
        if key not in self._chosen:
            self._chosen[key] = self._choose(arguments)
        with self._package.use_backend(self._chosen[key]):
            return self._package.int8_linear(**arguments)  # type: ignore[no-any-return]
