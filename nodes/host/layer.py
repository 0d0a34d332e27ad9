"""The quantized linear layer inside a ComfyUI model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import comfy.model_management
import comfy.ops
import comfy.utils
import torch
from comfy_aimdo import model_vbar
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.compiler import is_compiling

from ...ops.feed import Feed, Sink
from ...ops.runner import Runner
from ...ops.schemes import dequantize
from ...ops.weights import TENSOR_FIELDS, LowRank, QuantWeight, WeightFormat
from .layout import LayerTag, unwrap, wrap

_Result = TypeVar("_Result")
_Compute = Callable[[QuantWeight, "Tensor | None"], _Result]


def unhooked(module: torch.nn.Module) -> bool:
    """Whether calling the module would run its class's `forward` and nothing else."""
    return not (module._forward_hooks or module._forward_pre_hooks) and (
        "forward" not in module.__dict__  # ComfyUI takes a bypass LoRA out by assigning the bound method back
        or getattr(module.forward, "__func__", None) is type(module).forward
    )


class QLinear(torch.nn.Module, comfy.ops.CastWeightBiasOp):  # type: ignore[misc]
    """`y = act(x) W^T + bias + side(act(x))`, with `weight` and `bias` managed by ComfyUI like any layer's.

    `name` is the layer's path in the model, and `dtype` the type that it computes in. No weight is copied.
    """

    comfy_cast_weights = True
    comfy_force_forward = True  # asks ComfyUI's fused helpers to call the layer rather than take its weight
    feed_source: Callable[[Tensor], Feed] | None = None
    """Set by a fused block, so that layers given the same tensor quantize it once."""

    quant: QuantWeight
    """`weight` as plain tensors. It follows the Parameter wherever ComfyUI moves it."""
    dtype: torch.dtype
    weight: QuantizedTensor
    bias: Tensor | None

    def __init__(
        self,
        name: str,
        weight: QuantWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
        backend: str = "auto",
        situ: str = "fused",
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = weight.format.in_features, weight.format.out_features
        self.dtype = dtype
        self.tag = LayerTag(name)
        self.runner = Runner(name, weight.format, backend, situ)
        self.weight_function: list[Callable[[Tensor], Tensor]] = []
        self.bias_function: list[Callable[[Tensor], Tensor]] = []
        self.store(weight)
        self.register_parameter("bias", None)
        if bias is not None:
            comfy.utils.set_attr_param(self, "bias", bias.detach().to(weight.codes.device, dtype))
        self.eval()

    @property
    def format(self) -> WeightFormat:
        return self.quant.format

    @property
    def side(self) -> LowRank | None:
        """The plain LoRAs on this layer."""
        return self.tag.side

    @property
    def unhooked(self) -> bool:
        return unhooked(self)

    def sibling(self) -> QLinear:
        """A layer with no state of its own yet, over the same codes."""
        return QLinear(self.tag.name, self.quant, self.bias, self.dtype, self.runner.backend, self.runner.situ)

    def forward(self, x: Tensor, input_act: str | None = None) -> Tensor:
        """x [..., K] -> [..., N]. With `input_act` the layer's input is that activation of x, which may be 2K wide."""
        if self.feed_source is not None and input_act is None and not is_compiling():
            return self.run(self.feed_source(x))
        if self._begin(x):
            return self.runner(x, self.quant, self._parameters["bias"], input_act, self.tag.side)
        return self._forward_fetched(x, input_act)

    def run(self, feed: Feed, sink: Sink | None = None) -> Tensor:
        """The layer with its neighbouring work fused in; see `Runner.run`. Not for use under torch.compile."""
        x = feed.x
        if self._begin(x):
            return self.runner.run(feed, self.quant, self._parameters["bias"], self.tag.side, sink)
        if self._needs_float(x):
            return self._run_float(feed, sink)
        return self._fetch(x, lambda weight, bias: self.runner.run(feed, weight, bias, self.tag.side, sink))

    def run_all(self, calls: Sequence[tuple[Feed, Sink]]) -> None:
        """`run` for each pair, with the weight fetched once. The results are in the sinks' `out`."""
        x = calls[0][0].x
        if self._begin(x) or self._needs_float(x):
            for feed, sink in calls:
                self.run(feed, sink)
        else:
            self._fetch(x, lambda w, bias: [self.runner.run(feed, w, bias, self.side, sink) for feed, sink in calls])

    def _begin(self, x: Tensor) -> bool:
        """Note the call, and say whether the stored weight and bias can be used as they are."""
        self.tag.ran = True
        if not is_compiling():
            comfy.ops.run_every_op()
            if self._parameters["weight"] is not self._unwrapped:  # written behind `register_parameter`'s back
                self.register_parameter("weight", self._parameters["weight"])
        bias = self._parameters["bias"]
        device = x.device
        return (
            self.quant.codes.device == device
            and (bias is None or bias.device == device)
            and not (self.weight_function or self.bias_function or x.requires_grad)
        )

    def _needs_float(self, x: Tensor) -> bool:
        return bool(self.weight_function) or (x.requires_grad and torch.is_grad_enabled())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward_fetched(self, x: Tensor, input_act: str | None) -> Tensor:
        if self._needs_float(x):
            return self._run_float(Feed(x, input_act), None)
        return self._fetch(x, lambda weight, bias: self.runner(x, weight, bias, input_act, self.tag.side))

    def _fetch(self, x: Tensor, compute: _Compute[_Result]) -> _Result:
        """Run `compute` with the weight and bias on x's device, for as long as ComfyUI lends them."""
        state = self.__dict__
        if not self.bias_function:
            if "_v" not in state:
                return self._stream(x.device, compute)
            if self._hold_pages():
                try:
                    return compute(unwrap(state["_v_weight"]), state["_v_bias"])
                finally:
                    model_vbar.vbar_unpin(state["_v"])
        # Asking for the weight's own dtype keeps it quantized.
        weight, bias, loan = self._cast(x, self.dtype)
        try:
            if not isinstance(weight, QuantizedTensor):  # dynamic VRAM decodes a layer that is called on the CPU
                return compute(self.quant, bias)
            return compute(unwrap(weight), bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, loan)

    def _hold_pages(self) -> bool:
        """Under dynamic VRAM: pin the layer's pages, if they still hold what ComfyUI last put there.

        This is the usual case, and ComfyUI's general path takes several times as long to find that out.
        """
        state = self.__dict__
        filled = state.get("_v_signature")
        if filled is None or state.get("_v_weight") is None or "_prefetch" in state:
            return False
        signature = model_vbar.vbar_fault(state["_v"])
        if model_vbar.vbar_signature_compare(signature, filled):
            return True
        if signature is not None:
            model_vbar.vbar_unpin(state["_v"])
        return False

    def _stream(self, device: torch.device, compute: _Compute[_Result]) -> _Result:
        # Tensor by tensor on ComfyUI's offload stream. Copying the wrapped weight would stall on its scales.
        memory = comfy.model_management
        stream = memory.get_offload_stream(device)
        non_blocking = memory.device_supports_non_blocking(device)

        def upload(tensor: Tensor) -> Tensor:
            return memory.cast_to(tensor, None, device, non_blocking=non_blocking, stream=stream)  # type: ignore[no-any-return]

        weight, bias = self.quant.map(upload), None if self.bias is None else upload(self.bias)
        memory.sync_stream(device, stream)
        try:
            return compute(weight, bias)
        finally:
            if stream is not None:  # it owns these buffers, and must not refill them until the kernels are done
                stream.wait_stream(memory.current_stream(device))

    def _run_float(self, feed: Feed, sink: Sink | None) -> Tensor:
        """For training, and for nodes that rewrite the float weight at every call."""
        weight, bias, loan = self._cast(feed.x, feed.x.dtype)
        try:
            dense = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight  # the side branch is in it
            y = torch.nn.functional.linear(feed.dense(), dense, bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, loan)
        if sink is None:
            return y.view(*feed.lead, -1)
        return sink.finish(y) if sink.out is not None else sink.finish(y).view(*feed.lead, -1)

    def _cast(self, x: Tensor, dtype: torch.dtype) -> Any:
        return comfy.ops.cast_bias_weight(
            self, None, dtype, x.device, x.dtype, offloadable=True, compute_dtype=x.dtype, want_requant=True
        )

    def store(self, weight: QuantWeight) -> None:
        """Replace the weight. The old one's memory is not written to: other models may share it."""
        tensor = wrap(weight, self.dtype, self.tag)
        tensor._is_param = True  # what `nn.Parameter` does to a tensor subclass, without its copy of the scales
        self.register_parameter("weight", tensor)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight":
            if getattr(getattr(param, "_params", None), "tag", None) is None:
                raise TypeError(
                    f"W8A8: a node tried to give the quantized layer {self.tag.name} a weight of another kind. "
                    "Move that node before the W8A8 node, or add the layer to `exclude`."
                )
            quant = unwrap(param)
            self.__dict__.update(quant=quant, dtype=param.dtype, _unwrapped=param)
            if quant.format != self.runner.format:
                self.runner = Runner(self.tag.name, quant.format, self.runner.backend, self.runner.situ)
        super().register_parameter(name, param)

    def convert_weight(self, weight: Tensor, **_: Any) -> Tensor:
        """ComfyUI's hook for reading a weight in order to patch or merge it: float, and without the side branch."""
        return dequantize(unwrap(weight), weight.dtype) if isinstance(weight, QuantizedTensor) else weight

    def set_weight(self, weight: Tensor, seed: int | None = None, return_weight: bool = False, **_: Any) -> Any:
        """ComfyUI's hook for storing a patched float weight."""
        tensor = self.weight.requantize_from_float(weight, stochastic_rounding=seed)
        return tensor if return_weight else self.store(unwrap(tensor))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QLinear:
        # torch would assign to `.data`, which moves a wrapper but not the tensors inside it.
        for name, parameter in self._parameters.items():
            if parameter is not None and (moved := fn(parameter)) is not parameter:
                comfy.utils.set_attr_param(self, name, moved)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # `weight` keeps its float shape, for code that borrows it (Control-LoRA). ComfyUI takes its size to be that
        # of the codes, so the other fields are listed too.
        destination.update(self.weight.state_dict(f"{prefix}weight"))
        destination[f"{prefix}weight"] = self.weight
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.format.scheme}, backend={self.runner.backend}"


def _field_property(field: str) -> property:
    return property(lambda layer: getattr(layer.quant, field))


# ComfyUI expects every key of a state dict to be an attribute.
for _field in TENSOR_FIELDS:
    setattr(QLinear, f"weight_{_field}", _field_property(_field))


def quantized_layers(model: torch.nn.Module) -> dict[str, QLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QLinear)}


def layer_at(model: torch.nn.Module, key: str) -> QLinear | None:
    """The quantized layer whose weight has this state-dict key, if there is one."""
    path, _, name = key.rpartition(".")
    if name != "weight":
        return None
    module: Any = model
    for part in path.split("."):
        module = getattr(module, part, None)
    return module if isinstance(module, QLinear) else None
