"""Names for other nodes' code by which a user can find the node."""

from __future__ import annotations

import functools
import inspect
import sys
from pathlib import PurePath
from typing import Any


def _name(module: str, file: str, qualified: str) -> str:
    """The title of the node whose class holds the code, else the code's own name and where it is from."""
    owner, host = qualified.partition(".")[0], sys.modules.get("nodes")
    node_id, holds = _node_of(module, owner, tuple(getattr(host, "NODE_CLASS_MAPPINGS", {}).items()))
    node = f'the node "{getattr(host, "NODE_DISPLAY_NAME_MAPPINGS", {}).get(node_id) or node_id}"'
    if holds:
        return node
    parts = PurePath(file).parts
    place = parts[parts.index("custom_nodes") + 1] if "custom_nodes" in parts[:-1] else PurePath(file).name
    return (f"{owner} in {place}" if place else owner) + (f" (used by {node})" if node_id else "")


@functools.lru_cache(64)
def _node_of(module: str, owner: str, nodes: tuple[tuple[str, type], ...]) -> tuple[str | None, bool]:
    """The node whose class is `owner`, and True. Else the only one whose code names it, if there is one."""
    for node_id, cls in nodes:
        if cls.__module__ == module and cls.__name__ == owner:
            return node_id, True
    users = [node_id for node_id, cls in nodes if any(_names(x, module, owner) for x in vars(cls).values())]
    return users[0] if len(users) == 1 else None, False


def _names(method: Any, module: str, owner: str) -> bool:
    function = method.__func__ if isinstance(method, classmethod | staticmethod) else method
    if not inspect.isfunction(function) or owner not in (names := function.__code__.co_names):
        return False
    if owner in function.__globals__:
        return getattr(function.__globals__[owner], "__module__", None) == module
    return module.rpartition(".")[2] in names


def origin(code: Any) -> str:
    """For a function, a method or a callable object."""
    while isinstance(code, functools.partial) or inspect.ismethod(code):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    if inspect.isfunction(code):  # not its __qualname__, which functools.wraps takes from the function that it wraps
        return _name(code.__globals__.get("__name__", ""), code.__code__.co_filename, _qualified(code.__code__))
    cls = type(code)
    method = getattr(getattr(cls, "forward", None) or cls.__call__, "__code__", None)
    return _name(cls.__module__, method.co_filename if method else "", cls.__qualname__)


def _qualified(code: Any) -> str:
    return str(getattr(code, "co_qualname", code.co_name))  # Python 3.10 has only the last part


def frame_origin(frame: Any) -> str:
    return _name(frame.f_globals.get("__name__", ""), frame.f_code.co_filename, _qualified(frame.f_code))


def toucher(module: Any) -> str:
    """Whose hook, forward or class it is that keeps a module from being ComfyUI's own."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return origin(hooks[0] if hooks else module.forward)
