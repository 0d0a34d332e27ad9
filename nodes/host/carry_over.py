"""Points what earlier nodes attached to a model at its converted copy, or says which node to move.

Such attachments hold the original's modules. Left as they are, they would run the float model or vanish unnoticed.
"""

from __future__ import annotations

import copy
import functools
import logging
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.weight_adapter import BypassInjectionManager
from comfy_api.torch_helpers import torch_compile

from .linears import linears

_SEARCH_DEPTH = 8  # a block replacement is a function in two dicts, and may hold its block in an object's list
# Many nodes keep a patcher without running it. The others lead to half of the process.
_OPAQUE = (ModelPatcher, torch.Tensor, type, types.ModuleType, logging.Logger)


def check_order(patcher: Any) -> None:
    """Raise, before any work is done, if a pristine patcher carries something that cannot move to another tree."""
    if patcher.get_additional_models_with_key("multigpu"):
        _refuse("the multi-GPU node")
    for key, injections in patcher.injections.items():
        if not all(_bypass_manager(injection) for injection in injections):
            _refuse(f"the node that injects '{key}'")
    root = patcher.model
    modules = {id(module) for module in root.modules() if linears(module)}
    for name, patch in patcher.object_patches.items():
        rebound = isinstance(patch, types.MethodType) and id(patch.__self__) in map(id, root.modules())
        if _holds_any(patch.__func__ if rebound else patch, modules):
            _refuse(f"the node that replaces '{name}'")
    # Samplers' helpers often keep the root, only for its schedule and latent format.
    for name, attached in _attachments(patcher):
        if _holds_any(attached, modules - {id(root)}, skip=root):
            _refuse(f"the node that sets '{name}'")


def carry_over(clone: Any, copies: dict[int, Any]) -> None:
    """Rebind the clone's bypass LoRAs, replaced methods and compiled modules. `copies` comes from `copy_tree`."""
    for name, patch in clone.object_patches.items():
        if isinstance(patch, types.MethodType) and id(patch.__self__) in copies:
            clone.object_patches[name] = types.MethodType(patch.__func__, copies[id(patch.__self__)])
    for key, injections in clone.injections.items():
        clone.injections[key] = [new for old in injections for new in _inject_again(old, clone.model)]
    for wrapper in clone.get_wrappers(WrappersMP.APPLY_MODEL, torch_compile.COMPILE_KEY):
        compiled = next((value for value in _captured(wrapper) if isinstance(value, dict)), {})
        settings = clone.model_options[torch_compile.TORCH_COMPILE_KWARGS]
        torch_compile.set_torch_compile_wrapper(clone, keys=list(compiled), **settings)


def _refuse(node: str) -> NoReturn:
    raise ValueError(f"W8A8: {node} is bound to the float model's layers. Move it after the W8A8 node.")


def _attachments(patcher: Any) -> Iterator[tuple[str, Any]]:
    """Block replacements, attention patches, wrappers and callbacks, by name. The compile wrapper is made anew."""
    options = dict(patcher.model_options)
    yield from options.pop("transformer_options", {}).items()
    yield from options.items()
    for kind, by_key in (*patcher.wrappers.items(), *patcher.callbacks.items()):
        yield from ((key or kind, value) for key, value in by_key.items() if key != torch_compile.COMPILE_KEY)


def _captured(function: Callable[..., Any]) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that its node never assigned
            values.append(cell.cell_contents)
    return values


def _holds_any(value: Any, modules: Collection[int], skip: Any = None) -> bool:
    """Whether one of `modules` is within a few references of `value`, other than through `skip` or a patcher."""
    level, seen = [value], {id(skip)}
    for _ in range(_SEARCH_DEPTH):
        fresh = {id(item): item for item in level if id(item) not in seen}
        if any(key in modules for key in fresh):
            return True
        seen.update(fresh)
        level = [part for item in fresh.values() for part in _parts(item)]
    return False


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, torch.nn.Module):
        return (*value.modules(), *vars(value).values())
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, types.FunctionType):
        return (*_captured(value), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords.values())
    return getattr(value, "__dict__", {}).values()


def _bypass_manager(injection: Any) -> Any:
    return next((value for value in _captured(injection.inject) if isinstance(value, BypassInjectionManager)), None)


def _inject_again(injection: Any, model: torch.nn.Module) -> list[Any]:
    manager = BypassInjectionManager()
    for key, entry in _bypass_manager(injection).adapters.items():
        # Later ComfyUI keeps a list for each key, and each adapter's slice of the weight after its strength.
        for adapter, *settings in entry if isinstance(entry, list) else [entry]:
            manager.add_adapter(key, copy.copy(adapter), *settings)
    return list(manager.create_injections(model))
