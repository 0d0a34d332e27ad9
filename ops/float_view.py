"""What a QuantLinear shows as its `weight`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .schemes import dequantize
from .weights import QuantWeight


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "A QuantLinear's weight cannot be changed in place. Edit it, or fuse a LoRA into it, before quantizing."
    )


def float_view(weight: QuantWeight, dtype: torch.dtype) -> Tensor:
    """Has the float weight's shape, dtype and device, and decodes it only when something computes with it."""
    like = torch.empty((weight.format.out_features, weight.format.in_features), dtype=dtype, device="meta")
    return ReadOnly(partial(dequantize, weight, dtype), like, weight.codes.device)


class ReadOnly(Tensor):
    """The tensor that `read` gives. An edit would go to a decoded copy and be lost, so it and its views refuse any."""

    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, read: Callable[[], Tensor], like: Tensor, device: torch.device) -> ReadOnly:
        layout = like.shape, like.stride(), like.storage_offset()
        view = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        view.read = read
        return view

    __setitem__ = _refuse
    data = property(lambda self: self, _refuse)  # type: ignore[assignment]

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            _refuse()
        if func is torch.ops.aten.detach.default:
            return cls(args[0].read, args[0], args[0].device)
        may_be_view = func.is_view and isinstance(args[0], cls)
        args, kwargs = tree_map_only(cls, lambda view: view.read(), (args, kwargs or {}))

        def guarded(tensor: Tensor) -> Tensor:
            shares = tensor.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
            return cls(tensor.detach, tensor, tensor.device) if shares else tensor

        result = func(*args, **kwargs)
        return tree_map_only(Tensor, guarded, result) if may_be_view else result
