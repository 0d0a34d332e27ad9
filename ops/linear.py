"""The quantized layer for plain PyTorch models."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from .convert.options import Options, idle_options
from .convert.pipeline import Conversion
from .convert.torch_layers import added_attributes, copy_hooks, function_obstacle, torch_source
from .float_view import float_view
from .runner import Runner
from .schemes import dequantize
from .weights import LowRank, QuantWeight

_STATE_VERSION = 1


class QuantLinear(nn.Linear):
    """Stands in for `nn.Linear` at inference. Its buffers are the fields of a `QuantWeight`, held once.

    It is a subclass so that code which looks for linear layers, such as PEFT's, finds it.
    """

    def __init__(self, weight: QuantWeight, bias: Tensor | None, runner: Runner, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a float weight
        self.runner = runner
        self.in_features, self.out_features = weight.format.in_features, weight.format.out_features
        self.dtype = dtype  # of the float layer that this replaces
        self.side: LowRank | None = None  # a LoRA, added exactly
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))
        for name, tensor in weight.tensors().items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> QuantLinear:
        """Quantize one layer, whatever its size. Takes the options of `quantize_model`; `linear` is not changed."""
        chosen = Options.of(**{"min_features": 0, **options})
        if obstacle := function_obstacle(linear):
            raise ValueError(f"This layer cannot be quantized: {obstacle}. A QuantLinear would compute something else.")
        conversion = Conversion([torch_source("", linear)], chosen)
        conversion.report.warnings += idle_options(chosen, options)
        if (plan := conversion.plans[""]).format is None:
            raise ValueError(f"This layer cannot be quantized: {plan.reason}.")
        layer = cls._replacing(linear, None if linear.bias is None else linear.bias.detach().clone(), conversion, "")
        copy_hooks(linear, layer)
        conversion.finish().log_warnings()
        return layer

    @classmethod
    def _replacing(cls, linear: nn.Linear, bias: Tensor | None, conversion: Conversion, name: str) -> QuantLinear:
        weight = conversion.weight(name)
        runner = Runner(name, weight.format, conversion.plans[name].backend, conversion.options.situ)
        layer = cls(weight, bias, runner, linear.weight.dtype).train(linear.training)
        vars(layer).update(added_attributes(linear))
        return layer

    @property
    def quant_weight(self) -> QuantWeight:
        buffers: dict[str, Any] = self._buffers
        return QuantWeight(self.runner.format, **buffers)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The float weight, read-only, for models that look at it or at its dtype rather than call the layer."""
        return (dequantize if torch.compiler.is_compiling() else float_view)(self.quant_weight, self.dtype)

    def forward(self, x: Tensor, input_act: str | None = None) -> Tensor:
        """x [..., K] -> [..., N]. With `input_act`, the layer's input is that activation of x."""
        if x.is_meta:
            return x.new_empty((*x.shape[:-1], self.out_features))
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return self.runner(x, self.quant_weight, self._parameters["bias"], input_act, self.side)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantLinear:
        # `half()` and `to(dtype)` must move codes and scales without rounding them.
        stored = {id(tensor) for tensor in self._buffers.values()}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) not in stored:
                return fn(tensor)
            moved = fn(tensor.reshape(-1).view(torch.uint8))
            if moved.dtype != torch.uint8:  # `type()` casts integers too
                return tensor.to(moved.device)
            return moved.view(tensor.dtype).reshape(tensor.shape)

        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(move, recurse)  # type: ignore[no-any-return]

    # Schemes share names and shapes, so a state dict names its format: another's codes would load into noise.

    def _stamp(self) -> Tensor:
        text = json.dumps({"version": _STATE_VERSION, **asdict(self.runner.format)})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format"] = self._stamp()
        # No rows. diffusers looks this key up to load a LoRA, and a float layer refuses it rather than stay random.
        destination[prefix + "weight"] = self.quant_weight.codes.new_empty((0, self.in_features), dtype=self.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        stamp = state_dict.pop(prefix + "format", None)  # torch hands each module a copy
        weight = state_dict.pop(prefix + "weight", None)
        if weight is not None and weight.numel():  # `strict=False` would take the bias and drop the weight
            raise ValueError(
                f"Layer {prefix[:-1]!r} is quantized and cannot take a weight from a state dict. Load float weights "
                "before quantizing, and a converted file with load_quantized."
            )
        if prefix + "codes" in state_dict:
            saved, own = (
                "nothing" if t is None else "".join(map(chr, t.byte().tolist())) for t in (stamp, self._stamp())
            )
            if saved != own:
                raise ValueError(
                    f"Layer {prefix[:-1]!r} is {own}, but its saved state says {saved}. "
                    "Quantize the model with the options that it was saved with."
                )
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.runner.forget()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.runner.format.scheme}, backend={self.runner.backend}"
