"""Exact attention: the fastest of torch's 16-bit kernels and the caller's own.

Each of torch's is called as an op of its own. `sdpa_kernel` would switch flags that every thread and graph share.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from ...kernels.attention.table import Attention
from ...kernels.runtime.device import card, is_out_of_memory
from ...kernels.runtime.log import warn_once
from .call import Operands, Rival
from .contest import chosen_once, is_short, winner

_choices: dict[tuple[Any, ...], Rival | None] = {}


class RefusedError(RuntimeError):
    """torch says beforehand that a kernel does not take these operands."""


def _plain(call: Operands) -> Tensor:
    q, k, v, mask = call.q, call.k, call.v, call.mask
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    if call.grouped and mask is not None:  # else torch may hold all the scores in memory
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    grouped = q.shape[1] != k.shape[1]
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=call.scale, enable_gqa=grouped)


def _require(can_use: Callable[[Any], bool], call: Operands, grouped: bool) -> None:
    if not can_use(cuda.SDPAParams(call.q, call.k, call.v, None, 0.0, False, grouped)):
        raise RefusedError("torch does not offer it for these sizes or strides")


def _flash(call: Operands) -> Tensor:
    _require(cuda.can_use_flash_attention, call, call.grouped)
    out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(call.q, call.k, call.v, scale=call.scale)[0]
    return out


def _cudnn(call: Operands) -> Tensor:
    _require(cuda.can_use_cudnn_attention, call, call.grouped)
    op = torch.ops.aten._scaled_dot_product_cudnn_attention
    out: Tensor = op(call.q, call.k, call.v, None, False, scale=call.scale)[0]
    return out


def _efficient(call: Operands) -> Tensor:
    _require(cuda.can_use_efficient_attention, call, False)
    op = torch.ops.aten._scaled_dot_product_efficient_attention
    out: Tensor = op(call.q, call.k, call.v, None, False, scale=call.scale)[0]
    return out


TORCH_DEFAULT = Rival("torch's choice", _plain)
BACKENDS = (Rival("FlashAttention", _flash), Rival("cuDNN", _cudnn), Rival("memory-efficient attention", _efficient))


def _fastest(problem: Attention, device: torch.device, default: Rival) -> Rival | None:
    # Only NVIDIA's kernels differ much. A mask is left to the default, which knows how each kernel wants it.
    usual = problem.fits and problem.dtype is not torch.float32 and not problem.masked
    if not (usual and card(device).sm) or is_short(problem):
        return None
    name = winner((default, *BACKENDS), problem, device, planning=True)
    return next((backend for backend in BACKENDS if backend.name == name), None)


def exact_kernel(problem: Attention, device: torch.device, default: Rival) -> Rival:
    """`default` is the caller's own 16-bit attention, which takes any call."""
    return chosen_once(_choices, _fastest, problem, device, default) or default


def exact_attention(call: Operands, default: Rival = TORCH_DEFAULT) -> tuple[Tensor, str]:
    """The result, and the name of the kernel that gave it."""
    kernel = exact_kernel(call.problem, call.q.device, default) if call.k.shape == call.v.shape else default
    return attend_with(kernel, call, default)


def attend_with(kernel: Rival, call: Operands, default: Rival) -> tuple[Tensor, str]:
    """A kernel that won at one length or layout may refuse another."""
    if kernel is not default:
        try:
            return kernel.attend(call), kernel.name
        except RuntimeError as error:  # not remembered, so that a call's kernel never depends on the calls before it
            if is_out_of_memory(error):
                raise
            why = str(error).strip().partition("\n")[0][:200]
            warn_once(f"{kernel.name} refused an attention call ({why}), so {default.name} ran it.")
    return default.attend(call), default.name
