"""What of a module is as ComfyUI built it."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..compat import RUNTIME_STATE

_BOOKKEEPING = frozenset(vars(nn.Module()))


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The module's class as ComfyUI built it."""
    return vars(type(module)).get("w8a8_stock", type(module))


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's constructor set, other than weights and children."""
    return {
        name: value
        for name, value in vars(module).items()
        if not (name in _BOOKKEEPING or name == "forward" or RUNTIME_STATE.fullmatch(name))
    }


def is_patched(module: Any, method: str) -> bool:
    # ComfyUI takes a patch out by assigning the bound method back, so being in the instance's dict is not enough.
    return getattr(getattr(module, method), "__func__", None) is not getattr(type(module), method)
