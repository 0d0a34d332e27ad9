"""A second module tree over the same tensors, so that a model can be converted without touching the original."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import comfy.model_management
import torch

from .combined import groups, is_group
from .compat import GROUP_STATE, RUNTIME_STATE
from .layer import QLinear
from .lora.merging import remember_float_model

# Read-only descriptions, which may hold classes and whole state dicts.
_SHARED = frozenset({"model_config"})


def make_pristine(patcher: Any) -> None:
    """Unload the model and its clones, which takes LoRAs, hooks and object patches out of the tree they share."""
    comfy.model_management.unload_model_and_clones(patcher, unload_additional_models=False, all_devices=True)
    patcher.unpatch_model(patcher.offload_device)


def copy_tree(root: torch.nn.Module, replacements: Mapping[torch.nn.Module, torch.nn.Module]) -> dict[int, Any]:
    """Copy a pristine tree, putting `replacements` in place of their keys. No tensor's storage is copied.

    Returns the copies by the id of their originals, as a `deepcopy` memo: the new root is `result[id(root)]`.
    """
    memo: dict[int, Any] = {}
    shells = []
    for module in root.modules():
        if module in replacements:
            memo[id(module)] = replacements[module]
        elif isinstance(module, QLinear):
            memo[id(module)] = module.sibling()
        else:
            memo[id(module)] = object.__new__(type(module))
            shells.append(module)
            _share_tensors(module, memo)
    joined = [group for group in groups(root) if not isinstance(group, torch.nn.Module)]
    memo.update({id(group): object.__new__(type(group)) for group in joined})
    for module in (*shells, *joined):
        state = vars(memo[id(module)])
        for name, value in vars(module).items():
            if name == "current_patcher" or (is_group(module) and name in GROUP_STATE):
                state[name] = None
            elif name in _SHARED:
                state[name] = value
            elif not RUNTIME_STATE.fullmatch(name):
                state[name] = _copy_or_share(value, memo)
        if hasattr(module, "weight_function"):
            state["weight_function"], state["bias_function"] = [], []
    return memo


def clone_onto(patcher: Any, model: torch.nn.Module, disable_dynamic: bool = False) -> Any:
    """A clone of `patcher`, with its patches and options, that manages the unrelated tree `model`."""
    empty = tuple(type(container)() for container in patcher.get_clone_model_override()[1])
    clone = patcher.clone(disable_dynamic=disable_dynamic, model_override=(model, empty))
    clone.size = 0  # measured again on first use
    clone.parent = None  # or the old tree could never be freed
    clone.hook_backup, clone.cached_hook_patches, clone.current_hooks = {}, {}, None
    clone.is_injected = False
    remember_float_model(clone, patcher)
    return clone


def _share_tensors(module: torch.nn.Module, memo: dict[int, Any]) -> None:
    # Moving a module rebinds `.data` of its Parameters, so each tree needs Parameter objects of its own.
    for parameter in module._parameters.values():
        if parameter is not None and id(parameter) not in memo:
            memo[id(parameter)] = torch.nn.Parameter(_usable(parameter).detach(), requires_grad=False)
    for value in (*module._buffers.values(), *vars(module).values()):
        if isinstance(value, torch.Tensor) and id(value) not in memo:
            memo[id(value)] = _usable(value)


def _usable(tensor: torch.Tensor) -> torch.Tensor:
    # LoRA training asks for its copy of the model outside inference mode, where autograd refuses tensors made inside.
    return tensor.clone() if tensor.is_inference() and not torch.is_inference_mode_enabled() else tensor


def _copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError):  # a lock, a stream or a file: nothing that points into the tree
        return value
