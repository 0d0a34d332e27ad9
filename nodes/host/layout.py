"""A `QuantWeight` as a comfy-kitchen `QuantizedTensor`, which ComfyUI knows how to move, pin and stream."""

from __future__ import annotations

from dataclasses import dataclass, make_dataclass
from typing import Any

import torch
from comfy_kitchen.tensor.base import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class
from torch import Tensor

from ...ops.convert.requantize import requantize
from ...ops.schemes import dequantize
from ...ops.weights import TENSOR_FIELDS, LowRank, QuantWeight

# Never ComfyUI's own INT8 name: it runs weights of that layout on its kernels without calling their layer.
LAYOUT_NAME = "W8A8Layout"
_PARAM_FIELDS = tuple(name for name in TENSOR_FIELDS if name != "codes")


@dataclass(eq=False)
class LayerTag:
    """What a layer shares with every copy of its weight.

    No two tags are equal, which also keeps ComfyUI from joining sibling weights into one matrix and running that.
    """

    name: str
    side: LowRank | None = None
    ran: bool = False
    """The layer was called."""
    decoded: bool = False
    """Something used the weight as a float tensor."""


def _set_fields(params: Any) -> list[str]:
    return [name for name in _PARAM_FIELDS if getattr(params, name) is not None]


W8A8Params = make_dataclass(
    "W8A8Params",
    [("format", Any), ("tag", Any), *((name, Any, None) for name in _PARAM_FIELDS if name != "scale")],
    bases=(BaseLayoutParams,),
    namespace={"_tensor_fields": _set_fields, "__module__": __name__},
    frozen=True,
)


def wrap(weight: QuantWeight, dtype: torch.dtype, tag: LayerTag) -> QuantizedTensor:
    """A tensor of shape [N, K] and type `dtype` over the same storage."""
    return QuantizedTensor(weight.codes, LAYOUT_NAME, _params(weight, dtype, tag))


class ExportedWeight(QuantizedTensor):  # type: ignore[misc]
    """A wrapped weight for nodes that may write it to a file, where the bytes of the codes would pass for floats."""

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        return self.dequantize()  # type: ignore[no-any-return]

    @classmethod
    def of(cls, weight: QuantizedTensor) -> ExportedWeight:
        return cls(unwrap(weight).codes, LAYOUT_NAME, weight.params)


def is_wrapped(value: Any) -> bool:
    return isinstance(value, QuantizedTensor) and isinstance(value.params, W8A8Params)


def unwrap(tensor: QuantizedTensor) -> QuantWeight:
    """The record behind a wrapped weight. It is kept on the tensor, so it never outlives the memory it points at."""
    weight: QuantWeight | None = tensor.__dict__.get("_w8a8_weight")
    if weight is None:
        weight = tensor._w8a8_weight = _record(tensor.state_dict()[""], tensor.params)
    return weight


def _params(weight: QuantWeight, dtype: torch.dtype, tag: LayerTag) -> Any:
    fmt = weight.format
    tensors = {name: getattr(weight, name) for name in _PARAM_FIELDS}
    return W8A8Params(orig_dtype=dtype, orig_shape=(fmt.out_features, fmt.in_features), format=fmt, tag=tag, **tensors)


def _record(codes: Tensor, params: Any) -> QuantWeight:
    return QuantWeight(params.format, codes, **{name: getattr(params, name) for name in _PARAM_FIELDS})


class W8A8Layout(QuantizedLayout):  # type: ignore[misc]
    """Registers no operations, so any use of the weight other than by its layer goes through `dequantize`."""

    Params = W8A8Params

    @classmethod
    def quantize(
        cls, tensor: Tensor, *, like: QuantizedTensor, stochastic_rounding: int | None = None, **_: Any
    ) -> tuple[Tensor, Any]:
        weight = requantize(tensor, unwrap(like).to(tensor.device), stochastic_rounding or 0)
        return weight.codes, _params(weight, like.dtype, like.params.tag)

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        return {"like": qtensor}

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        """The float weight with the layer's LoRAs in it, as code that reads a float model's weight would find it."""
        tag: LayerTag = params.tag
        tag.decoded = True
        dense = dequantize(_record(qdata, params), params.orig_dtype)
        return dense if tag.side is None else dense.addmm_(tag.side.up.to(dense), tag.side.down.to(dense))

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, ...]:
        return tuple(unwrap(qtensor).tensors().values())

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        return {"": qdata, **{f"_{name}": getattr(params, name) for name in _set_fields(params)}}


register_layout_class(LAYOUT_NAME, W8A8Layout)
