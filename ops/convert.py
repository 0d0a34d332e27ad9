"""Turning one float weight into what its plan says."""

from __future__ import annotations

import torch
from torch import Tensor

from .options import Options
from .policy import LayerPlan
from .schemes import quantize
from .weights import QuantWeight


def quantize_layer(
    weight: Tensor, plan: LayerPlan, options: Options, device: torch.device | None = None
) -> QuantWeight:
    """Quantize a float [N, K] weight on `device`, and return the result on the weight's own device."""
    if plan.format is None:
        raise ValueError(f"Layer {plan.name!r} is planned to stay in float: {plan.reason}.")
    if weight.is_meta:
        raise ValueError(f"Layer {plan.name!r} has no weights loaded: it is on the meta device.")
    w = weight.detach().to(device or weight.device)
    if w.element_size() == 1:
        w = w.to(torch.bfloat16)  # holds every FP8 value exactly
    if not torch.isfinite(torch.stack(torch.aminmax(w))).all():
        raise ValueError(f"Layer {plan.name!r} has NaN or infinite weights. The model file is probably damaged.")
    return quantize(w, plan.format).to(weight.device)
