"""Which torch operations may change a tensor. Inference tensors have no version counter that would tell."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from .pending import tensors_in
from .recorder import name_of

_IN_PLACE = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITERS = frozenset({"__setitem__", "__set__", "__setstate__", *(f"__i{name}__" for name in _IN_PLACE.split())})
# These hand the memory to code that torch does not see, such as a Triton kernel.
_EXPOSERS = frozenset(
    {"data_ptr", "numpy", "storage", "untyped_storage", "__array__", "__dlpack__", "__cuda_array_interface__"}
)


class Effect(Enum):
    READS = auto()
    WRITES_FIRST = auto()
    WRITES_ANY = auto()


def effect_of(function: Any) -> Effect:
    """What it does when it is given neither `out` nor `inplace`."""
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        packet: Any = function
        single = isinstance(function, torch._ops.OpOverload)
        overloads: list[Any] = [function] if single else [getattr(packet, name) for name in packet.overloads()]
        return Effect.WRITES_ANY if any(op._schema.is_mutable for op in overloads) else Effect.READS
    name = name_of(function)
    if name in _WRITERS or name in _EXPOSERS or (name.endswith("_") and not name.endswith("__")):
        return Effect.WRITES_FIRST
    return Effect.READS


def written(effect: Effect, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[Tensor]:
    if effect is Effect.WRITES_ANY:
        return tensors_in((args, kwargs))
    if effect is Effect.WRITES_FIRST or kwargs.get("inplace"):
        return tensors_in(args[:1] or kwargs)
    return tensors_in((kwargs.get("out"),))
