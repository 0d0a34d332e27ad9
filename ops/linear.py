"""The quantized layer for plain PyTorch models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .convert import quantize_layer
from .options import Options
from .policy import LayerInfo, plan_layers
from .report import Report
from .runner import Runner
from .schemes import dequantize
from .selfcheck import log
from .weights import LowRank, QuantWeight


class _FloatView(Tensor):
    """Has a float weight's shape, dtype and device, and decodes it only when something computes with it."""

    source: QuantWeight
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: QuantWeight, dtype: torch.dtype) -> _FloatView:
        shape = source.format.out_features, source.format.in_features
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=source.codes.device)
        view.source = source
        return view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("A QuantLinear's weight cannot be changed in place. Edit it before quantizing.")
        args, kwargs = tree_map_only(cls, lambda view: dequantize(view.source, view.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)


class QuantLinear(nn.Module):
    """Stands in for `nn.Linear` at inference. Its buffers are the fields of a `QuantWeight`, held once."""

    def __init__(self, weight: QuantWeight, bias: Tensor | None, runner: Runner, dtype: torch.dtype) -> None:
        super().__init__()
        self.runner = runner
        self.in_features, self.out_features = weight.format.in_features, weight.format.out_features
        self.dtype = dtype  # of the float layer that this replaces
        self.side: LowRank | None = None  # a LoRA, added exactly
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        for name, tensor in weight.tensors().items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> QuantLinear:
        """Quantize one layer, whatever its size. Takes the options of `quantize_model`; `linear` is not changed."""
        chosen = Options.of(**{"min_features": 0, **options})
        (plan,) = plan_layers([LayerInfo("", linear.out_features, linear.in_features)], chosen).layers
        report = Report()
        weight = quantize_layer(linear.weight, plan, chosen, report=report)
        for warning in report.warnings:
            log.warning("W8A8: %s", warning)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(weight, bias, Runner("", weight.format, plan.backend, chosen.situ), linear.weight.dtype)

    @property
    def quant_weight(self) -> QuantWeight:
        buffers: dict[str, Any] = self._buffers
        return QuantWeight(self.runner.format, **buffers)

    @property
    def weight(self) -> Tensor:
        """The float weight, read-only, for models that look at it or at its dtype rather than call the layer."""
        return (dequantize if torch.compiler.is_compiling() else _FloatView)(self.quant_weight, self.dtype)

    def forward(self, x: Tensor, input_act: str | None = None) -> Tensor:
        """x [..., K] -> [..., N]. With `input_act`, the layer's input is that activation of x."""
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return self.runner(x, self.quant_weight, self.bias, input_act, self.side)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantLinear:
        # `half()` and `to(dtype)` must move codes and scales without rounding them.
        stored = {id(tensor) for tensor in self._buffers.values()}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) not in stored or not tensor.is_floating_point():
                return fn(tensor)
            return fn(tensor.reshape(-1).view(torch.uint8)).view(tensor.dtype).reshape(tensor.shape)

        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(move, recurse)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.runner.format.scheme}, backend={self.runner.backend}"
