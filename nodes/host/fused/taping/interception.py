"""While a block is recorded, calls that must stay calls go to its session: modules, attention and weight loans.

They are replaced for that time only, as torch.fx does it. Other threads get the originals.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import comfy.model_management
import comfy.ops
from torch import nn

from ...recording import recording

_ATTENTION = ("optimized_attention", "optimized_attention_masked")
_lock = threading.RLock()


def _places() -> Iterator[tuple[Any, str, str]]:
    """Each function's owner and name, and the method of the session that takes its calls."""
    yield nn.Module, "__call__", "call_module"
    yield comfy.ops, "scaled_dot_product_attention", "call_host"
    for name in ("cast_bias_weight", "uncast_bias_weight"):
        yield comfy.ops, name, "fetch"
    for name in ("cast_to", "cast_to_device"):
        yield comfy.model_management, name, "fetch"
    yield from ((module, name, "call_host") for module, name in _attention_names(len(sys.modules)))


@lru_cache(1)
def _attention_names(_modules_loaded: int) -> list[tuple[Any, str]]:
    """Each model's file imports attention under a name of its own."""
    modules = (module for title, module in list(sys.modules.items()) if title.startswith("comfy.") and module)
    return [(module, name) for module in modules for name in _ATTENTION if name in vars(module)]


def _diverted(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    def diverted(*args: Any, **kwargs: Any) -> Any:
        session = recording.session
        return original(*args, **kwargs) if session is None else getattr(session, method)(original, args, kwargs)

    diverted.w8a8_original = original  # type: ignore[attr-defined]
    return diverted


@contextmanager
def intercepting() -> Iterator[None]:
    with _lock:
        changed = []
        try:
            for owner, name, method in _places():
                original = vars(owner).get(name)
                if original is not None and not hasattr(original, "w8a8_original"):
                    changed.append((owner, name, _diverted(original, method)))
                    setattr(*changed[-1])
            yield
        finally:
            for owner, name, diverted in changed:
                if vars(owner).get(name) is diverted:  # or a patch has put its own there meanwhile
                    setattr(owner, name, diverted.w8a8_original)  # type: ignore[attr-defined]
