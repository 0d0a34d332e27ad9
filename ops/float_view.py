"""What a QuantLinear shows as its `weight`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .schemes import dequantize
from .weights import QuantWeight


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("A QuantLinear's weight cannot be changed in place. Edit it before quantizing.")


class FloatView(Tensor):
    """Has a float weight's shape, dtype and device, and decodes it only when something computes with it."""

    source: QuantWeight
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: QuantWeight, dtype: torch.dtype) -> FloatView:
        shape = source.format.out_features, source.format.in_features
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=source.codes.device)
        view.source = source
        return view

    # An edit would go to a decoded copy and be lost.
    __setitem__ = _refuse
    data = property(lambda self: self, _refuse)  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            _refuse()
        if func is torch.ops.aten.detach.default:
            return cls(args[0].source, args[0].dtype)
        args, kwargs = tree_map_only(cls, lambda view: dequantize(view.source, view.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)
