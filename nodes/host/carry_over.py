"""Points what earlier nodes attached to a model at its converted copy, or says which node to move.

Such attachments hold the original's modules. Left as they are, they would run the float model or vanish unnoticed.
"""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from comfy.patcher_extension import WrappersMP
from comfy.weight_adapter import BypassInjectionManager
from comfy_api.torch_helpers import torch_compile

from .sources import linears


def check_order(patcher: Any) -> None:
    """Raise, before any work is done, if a pristine patcher carries something that cannot move to another tree."""
    if patcher.get_additional_models_with_key("multigpu"):
        _refuse("the multi-GPU node")
    for key, injections in patcher.injections.items():
        if not all(_bypass_manager(injection) for injection in injections):
            _refuse(f"the node that injects '{key}'")
    modules = {id(module) for module in patcher.model.modules() if linears(module)}
    for name, patch in patcher.object_patches.items():
        if _holds_any(patch.__func__ if isinstance(patch, types.MethodType) else patch, modules):
            _refuse(f"the node that replaces '{name}'")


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


def _captured(function: Callable[..., Any]) -> list[Any]:
    return list(inspect.getclosurevars(function).nonlocals.values()) if inspect.isfunction(function) else []


def _holds_any(value: Any, modules: Collection[int]) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(id(module) in modules for module in value.modules())
    return any(id(getattr(item, "__self__", item)) in modules for item in _captured(value))


def _bypass_manager(injection: Any) -> Any:
    return next((value for value in _captured(injection.inject) if isinstance(value, BypassInjectionManager)), None)


def _inject_again(injection: Any, model: torch.nn.Module) -> list[Any]:
    manager = BypassInjectionManager()
    for key, (adapter, strength) in _bypass_manager(injection).adapters.items():
        manager.add_adapter(key, copy.copy(adapter), strength=strength)
    return list(manager.create_injections(model))
