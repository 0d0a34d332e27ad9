"""The quantized linear layer inside a ComfyUI model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import comfy.ops
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ...ops.feed import Feed, Sink
from ...ops.runner import Runner
from ...ops.schemes import dequantize
from ...ops.weights import TENSOR_FIELDS, LowRank, QuantWeight, WeightFormat
from .compat import RUNTIME_STATE
from .layout import LayerTag, is_wrapped, unwrap, wrap
from .residency import acquire, acquire_float, is_resident, keeping, release


class Revision:
    """A count that rises whenever a side branch, a weight or its device changes, so that addresses may have too.

    Dynamic VRAM evicts and refills pages without it rising.
    """

    count = 0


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

    quant: QuantWeight
    """`weight` as plain tensors. It follows the Parameter wherever ComfyUI moves it."""
    registered: QuantizedTensor
    """The Parameter that `quant` was read from."""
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
        self.revision = Revision()
        self.revisions = [self.revision]  # its own, and those of the modules around it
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

    def set_side(self, side: LowRank | None) -> None:
        if side is not self.tag.side:
            self.tag.side = side
            self._changed()

    def _changed(self) -> None:
        for revision in self.revisions:
            revision.count += 1

    @property
    def unhooked(self) -> bool:
        return unhooked(self)

    def sibling(self) -> QLinear:
        """A layer with no state of its own yet, over the same codes."""
        return QLinear(self.tag.name, self.quant, self.bias, self.dtype, self.runner.backend, self.runner.situ)

    def __deepcopy__(self, memo: dict[int, Any]) -> QLinear:
        """A layer that computes the same. It shares the codes, which nothing writes to, and is unknown to ComfyUI."""
        layer = memo[id(self)] = object.__new__(type(self))
        tag = memo[id(self.tag)] = replace(self.tag)
        memo[id(self.quant)], memo[id(self.weight)] = self.quant, _as_parameter(wrap(self.quant, self.dtype, tag))
        state = {name: value for name, value in vars(self).items() if not RUNTIME_STATE.fullmatch(name)}
        layer.__dict__.update(copy.deepcopy(state, memo))
        layer.weight_function, layer.bias_function = list(self.weight_function), list(self.bias_function)
        return layer

    def forward(self, x: Tensor, input_act: str | None = None) -> Tensor:
        """x [..., K] -> [..., N]. With `input_act` the layer's input is that activation of x, which may be 2K wide."""
        if is_resident(self, x):
            return self.runner(x, self.quant, self._parameters["bias"], input_act, self.tag.side)
        return self._forward_fetched(x, input_act)

    def run(self, feed: Feed, sink: Sink | None = None) -> Tensor:
        """The layer with its neighbouring work fused in; see `Runner.run`. Not for use under torch.compile."""
        x = feed.x
        if is_resident(self, x):
            return self.runner.run(feed, self.quant, self._parameters["bias"], self.tag.side, sink)
        if self._needs_float(x):
            return self._run_float(feed, sink)
        loan = acquire(self, x.device, x.dtype)
        try:
            return self.runner.run(feed, loan[0], loan[1], self.tag.side, sink)
        finally:
            release(loan)

    def run_all(self, calls: Sequence[tuple[Feed, Sink]]) -> None:
        """`run` for each pair, with the weight fetched once. The results are in the sinks' `out`."""
        with keeping(self):
            for feed, sink in calls:
                self.run(feed, sink)

    def _needs_float(self, x: Tensor) -> bool:
        return bool(self.weight_function) or (x.requires_grad and torch.is_grad_enabled())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward_fetched(self, x: Tensor, input_act: str | None) -> Tensor:
        if self._needs_float(x):
            return self._run_float(Feed(x, input_act), None)
        loan = acquire(self, x.device, x.dtype)
        try:
            return self.runner(x, loan[0], loan[1], input_act, self.tag.side)
        finally:
            release(loan)

    def _run_float(self, feed: Feed, sink: Sink | None) -> Tensor:
        """For training, and for nodes that rewrite the float weight at every call."""
        loan = acquire_float(self, feed.x.device, feed.x.dtype)
        try:
            y = torch.nn.functional.linear(feed.dense(), loan[0], loan[1])
        finally:
            release(loan)
        if sink is None:
            return y.view(*feed.lead, -1)
        return sink.finish(y) if sink.out is not None else sink.finish(y).view(*feed.lead, -1)

    def store(self, weight: QuantWeight) -> None:
        """Replace the weight. The old one's memory is not written to: other models may share it."""
        self.register_parameter("weight", _as_parameter(wrap(weight, self.dtype, self.tag)))

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight":
            if not is_wrapped(param):
                raise TypeError(
                    f"W8A8: a node tried to give the quantized layer {self.tag.name} a weight of another kind. "
                    "Move that node before the W8A8 node, or add the layer to `exclude`."
                )
            quant = unwrap(param)
            self.__dict__.update(quant=quant, dtype=param.dtype, registered=param)
            if quant.format != self.runner.format:
                self.runner = Runner(self.tag.name, quant.format, self.runner.backend, self.runner.situ)
        super().register_parameter(name, param)
        self._changed()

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


def _as_parameter(tensor: QuantizedTensor) -> QuantizedTensor:
    tensor._is_param = True  # what `nn.Parameter` does to a tensor subclass, without its copy of the scales
    return tensor


def _field_property(field: str) -> property:
    return property(lambda layer: getattr(layer.quant, field))


# ComfyUI expects every key of a state dict to be an attribute.
for _field in TENSOR_FIELDS:
    setattr(QLinear, f"weight_{_field}", _field_property(_field))


def quantized_layers(model: torch.nn.Module) -> dict[str, QLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QLinear)}


def revision_of(module: torch.nn.Module) -> Revision:
    """The `Revision` of a model or a block, which rises with that of any quantized layer in it.

    Keep it, and read its `count`. That of a patcher's whole model also rises when ComfyUI loads, unloads or
    patches its float weights.
    """
    revision: Revision | None = vars(module).get("w8a8_revision")
    if revision is None:
        revision = vars(module)["w8a8_revision"] = Revision()
        for layer in quantized_layers(module).values():
            layer.revisions.append(revision)
    return revision


def layer_at(model: torch.nn.Module, key: str) -> QLinear | None:
    """The quantized layer whose weight has this state-dict key, if there is one."""
    path, _, name = key.rpartition(".")
    if name != "weight":
        return None
    module: Any = model
    for part in path.split("."):
        module = getattr(module, part, None)
    return module if isinstance(module, QLinear) else None
