"""Whether INT8 pays on this card."""

from __future__ import annotations

from functools import cache, partial

import torch

from ..kernels.runtime.device import card, is_capturing, is_out_of_memory
from ..kernels.runtime.log import warn_once
from ..kernels.runtime.memory import unrecorded
from ..kernels.runtime.obstacles import hopper_obstacle
from ..kernels.runtime.table import noise
from .eager import EagerRunner
from .feed import Feed
from .schemes import plan_format
from .schemes.int8 import W8A8_SCHEMES
from .search import call_times, may_time
from .weights import QuantWeight, WeightFormat

_TOKENS, _WIDTH = 4096, 3072
_CLEARLY_SLOWER = 1.05


def slower_than_float(fmt: WeightFormat, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """A warning, if the kernels that `auto` finds here lose to the float ones on a typical large layer."""
    wants_speed = fmt.scheme in W8A8_SCHEMES and backend in ("auto", "tc") and device.type == "cuda"
    if not wants_speed or hopper_obstacle(device) is None or is_capturing(device) or not may_time():
        return None
    try:
        ratio = _time_ratio(device, dtype)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    if ratio <= _CLEARLY_SLOWER:
        return None
    warning = (
        f"INT8 is slower than {str(dtype).removeprefix('torch.')} on this {card(device).name}: a large layer takes "
        f"{ratio:.1f} times as long. It saves memory here, not time."
    )
    warn_once(warning)
    return warning


@cache
def _time_ratio(device: torch.device, dtype: torch.dtype) -> float:
    with unrecorded(), torch.no_grad():
        x, w = noise(_TOKENS, _WIDTH, dtype=dtype, device=device), noise(_WIDTH, _WIDTH, dtype=dtype, device=device)
        fmt, bias = plan_format("int8_convrot", _WIDTH, _WIDTH), w[0]
        weight = QuantWeight(fmt, noise(_WIDTH, _WIDTH, dtype=torch.int8, device=device), bias.float()[:, None] / 1e4)
        runner = EagerRunner("", fmt)
        calls = lambda: runner.run(Feed(x), weight, bias), partial(torch.nn.functional.linear, x, w, bias)
        ours, theirs = call_times(calls, device)
    return ours / theirs
