"""Running one quantized layer: eagerly, or as one op for torch.compile and autograd."""

from __future__ import annotations

from importlib import import_module

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..kernels.quantize.prologue import ACTIVATIONS
from ..kernels.quantize.table import Quantize
from ..kernels.runtime.device import indexed
from .eager import EagerRunner
from .engines import Route, plan_call
from .engines.base import Call
from .feed import activated_width
from .speed import slower_than_float
from .weights import TENSOR_FIELDS, LowRank, QuantWeight, WeightFormat

_TYPICAL_TOKENS = 4096


class Runner(EagerRunner):
    def __init__(self, name: str, fmt: WeightFormat, backend: str = "auto", situ: str = "fused") -> None:
        import_module(".library.linear", __package__)  # registering an op takes too long to do when ComfyUI starts
        super().__init__(name, fmt, backend, situ)
        self._format_json = fmt.to_json()

    def __reduce__(self) -> tuple[type[Runner], tuple[str, WeightFormat, str, str]]:
        return Runner, (self.name, self.format, self.backend, self.situ)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> Route:
        """Select, compile and check the kernels for a typical call in `dtype` on `device`, and say what they are."""
        dtype = dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32
        device = torch.device("cpu") if device.type == "meta" else indexed(device)
        call = Call(Quantize(_TYPICAL_TOKENS, self.format.in_features, dtype), device, bias=True)
        route = plan_call(self.format, self.backend, call).route
        slower = slower_than_float(self.format, self.backend, device, dtype)
        return route._replace(warnings=(*route.warnings, slower)) if slower else route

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
                raise ValueError(f"{self.title}: {error}") from None
        if torch.is_grad_enabled():
            if x.requires_grad or (side is not None and side.up.requires_grad):
                x = x if input_act is None else ACTIVATIONS[input_act].reference(x)
                y = self._as_op(x, weight, bias, None, None)
                return y if side is None else y + side(x)
            if bias is not None and bias.requires_grad:
                bias = bias.detach()  # the layer is frozen
        if is_compiling():
            return self._as_op(x, weight, bias, input_act, side)
        if input_act is None and side is None:
            return self.run_plain(x, weight, bias)
        return self.run(self.feed(x, input_act), weight, bias, side)

    def _as_op(
        self, x: Tensor, weight: QuantWeight, bias: Tensor | None, input_act: str | None, side: LowRank | None
    ) -> Tensor:
        tensors = [getattr(weight, name) for name in TENSOR_FIELDS]
        down, up = (None, None) if side is None else (side.down, side.up)
        settings = self._format_json, self.backend, self.situ, input_act
        return torch.ops.w8a8.linear(x, tensors, bias, down, up, *settings)  # type: ignore[no-any-return]
