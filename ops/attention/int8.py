"""The INT8 kernel for a call, or why it would make the call wrong or slower."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.attention.passes import TwoPasses
from ...kernels.attention.table import ATTENTION, Attention
from ...kernels.runtime.device import card
from ...kernels.runtime.reasons import Reason
from ..select import NoKernelError, Selection, select
from .call import Operands, Rival
from .contest import chosen_once, is_short, winner
from .exact import attend_with, exact_kernel

_choices: dict[tuple[Any, ...], Selection | str] = {}


def is_simulated(device: torch.device) -> bool:
    """A CPU runs the reference, which is there to show the rounding. So nothing is passed over for being slow."""
    return card(device).arch == "cpu"


def obstacle(device: torch.device) -> Reason | None:
    """Why no call at all can run in INT8 here. Asking compiles nothing."""
    if is_simulated(device):
        return None
    reasons = []
    for kernel in (kernel for kernel in ATTENTION.kernels if kernel.backend == "tc"):
        if (reason := kernel.obstacle(device)) is None:
            return None
        reasons.append(reason)
    return max(reversed(reasons), key=lambda reason: reason.kind.value)


def int8_kernel(call: Operands, default: Rival, half_pv: bool = False) -> Selection | str:
    """The kernel, or what the call has against it. `default` is as for `exact_attention`."""
    if not call.masks_keys_only:
        return "the mask differs between queries or heads"
    if call.k.shape != call.v.shape:
        return "values and keys differ in width"
    return chosen_once(_choices, _choose, call.problem._replace(half_pv=half_pv), call.q.device, default)


def _choose(problem: Attention, device: torch.device, default: Rival) -> Selection | str:
    if min(problem[:6]) == 0:
        return "the input is empty"
    if not problem.fits:
        return f"no kernel takes heads of {problem.head_dim} in {str(problem.dtype).removeprefix('torch.')}"
    if is_simulated(device):
        return select(ATTENTION, problem, device, "reference")
    if is_short(problem):
        return "there are too few queries or keys for INT8 to pay"
    try:
        ours = select(ATTENTION, problem, device)
    except NoKernelError as error:
        return str(error.reason)
    exact = exact_kernel(problem._replace(half_pv=False), device, default)
    theirs = Rival(exact.name, lambda call: attend_with(exact, call, default)[0])
    rivals = theirs, Rival(ours.name, partial(_at_its_size, problem.half_pv))
    if winner(rivals, problem, device) == exact.name:
        return "INT8 was no faster on this card at this size"
    return ours


def _at_its_size(half_pv: bool, call: Operands) -> Tensor:
    return int8_attention(select(ATTENTION, call.problem._replace(half_pv=half_pv), call.q.device), call)


def int8_attention(kernel: Selection, call: Operands, release: bool = False) -> Tensor:
    """With `release`, the call lets go of q, k and v once they are rounded, before the result is allocated.

    Unwritten q and k may then never be written.
    """
    launch, later, folded = kernel.launch, call.unwritten, None
    if later is not None and isinstance(launch, TwoPasses) and launch.needs is not None:
        folded = later.kernel(launch.needs, call.q, call.k)  # for the guard's call too, which comes before any capture
    if not (release and isinstance(launch, TwoPasses)):  # the reference is one function
        out: Tensor = launch(call.written().q, call.k, call.v, call.key_mask(), call.softmax_scale)
        return out
    if later is None or folded is None:
        prepared = launch.prepare(call.written().q, call.k, call.v, call.key_mask(), call.softmax_scale)
    else:
        prepared = folded(later.take(), call.v, call.key_mask(), call.softmax_scale)
    call.release()
    return launch.attend(prepared)
