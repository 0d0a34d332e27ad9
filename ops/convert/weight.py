"""Turning one float weight into what its plan says."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ..calibration.hessian import hessian, output_error
from ..calibration.pruning import low_rank, prune
from ..calibration.rounding import can_compensate, compensate
from ..calibration.statistics import LayerStats, excerpt
from ..schemes import decode, dequantize, quantize
from ..schemes.fp8 import static_scale
from ..sparsity import is_two_four, magnitude_mask
from ..weights import QuantWeight, WeightFormat
from .layers import LayerPlan
from .losses import Loss
from .options import Options

# A calibration sees a few prompts. One bit of E4M3's exponent is a cheap guard against a louder one.
_STATIC_HEADROOM = 2.0


def workspace_bytes(plan: LayerPlan, options: Options) -> int:
    """About the most memory that `quantize_layer` takes on its device."""
    n, k = plan.out_features, plan.in_features
    return 4 * (4 * n * k if options.calibration is None else 7 * n * k + 4 * k * k)


def recipe(plans: Iterable[LayerPlan], options: Options) -> list[object]:
    """All that decides the results of `quantize_layer`, beside the weights, the calibration and the device."""
    corrected = options.calibration is not None
    return [(p.name, p.format, p.format.sparse and corrected and options.sparse_rank) for p in plans if p.format]


def quantize_layer(
    weight: Tensor, plan: LayerPlan, options: Options, device: torch.device
) -> tuple[QuantWeight, Loss | None]:
    """A float [N, K] weight quantized on `device`, and what pruning or a calibration did to it."""
    fmt = plan.format
    assert fmt is not None
    if weight.shape != (expected := (fmt.out_features, fmt.in_features)):
        raise ValueError(f"Layer {plan.name!r} states a shape of {expected}, but its weight is {tuple(weight.shape)}.")
    if weight.is_meta:
        raise ValueError(f"Layer {plan.name!r} has no weights loaded: it is on the meta device.")
    w = weight.detach().to(device)
    if w.element_size() == 1:
        w = w.to(torch.bfloat16)  # holds every FP8 value exactly
    if not torch.isfinite(torch.stack(torch.aminmax(w))).all():
        raise ValueError(f"Layer {plan.name!r} has NaN or infinite weights. The model file is probably damaged.")
    stats = None
    if options.calibration is not None:
        stats = options.calibration.layer(plan.name, *w.shape)
        options.calibration.check_weights(plan.name, excerpt(w))
    if fmt.scheme == "fp8_static" and not (stats and stats.rows):
        raise ValueError(
            f"Layer {plan.name!r}: fp8_static needs an input scale. Connect a calibration that reaches this layer, "
            "or use fp8_dynamic."
        )

    with torch.autocast(w.device.type, enabled=False):
        result, loss = _convert(w, plan.name, fmt, stats, options.sparse_rank)
    if fmt.scheme == "fp8_static" and stats:
        result = replace(
            result, input_scale=static_scale(w.new_tensor(stats.peak * _STATIC_HEADROOM, dtype=torch.float32))
        )
    return result, loss


def offloaded(weight: QuantWeight, device: torch.device) -> QuantWeight:
    """`weight.to(device)`, for a weight that has just been made."""
    if device.type != "cpu" or weight.codes.device == device:
        return weight.to(device)
    # A download into untouched RAM faults its pages in on one thread. Zeroing them first uses every core.
    return weight.map(lambda tensor: torch.zeros_like(tensor, device=device).copy_(tensor))


def _convert(
    w: Tensor, name: str, fmt: WeightFormat, stats: LayerStats | None, rank: int
) -> tuple[QuantWeight, Loss | None]:
    if fmt.sparse and is_two_four(w):
        return quantize(w, fmt), Loss(name, "kept")
    if stats is None or not stats.rows:
        if not fmt.sparse:
            return quantize(w, fmt), None if stats is None else Loss(name, "unreached")
        result = quantize(w * magnitude_mask(w), fmt)
        return result, Loss(name, "magnitude", float(dequantize(result).sub_(w).norm() / w.float().norm()))
    if not w.is_cuda:
        w = w.cpu()  # other accelerators lack the factorizations
    if fmt.sparse:
        result, error = _prune(w, fmt, stats, rank)
        return result, Loss(name, "second order", error)
    nearest = quantize(w, fmt)
    if not can_compensate(nearest):
        return nearest, None
    h = hessian(stats.codes(w.device), fmt.rotation)
    return compensate(w, nearest, h), Loss(name, "compensated")


def _prune(w: Tensor, fmt: WeightFormat, stats: LayerStats, rank: int) -> tuple[QuantWeight, float | None]:
    """The pruned weight with its correction, and its relative output error on rows that it was not fitted to."""
    dtype = w.dtype if w.element_size() == 2 else torch.bfloat16
    w = w.float()
    # Past this the correction takes more memory than pruning saves.
    rank = min(rank, 3 * w.numel() // (16 * sum(w.shape)))
    fitted, held_out = stats.split(w.device)
    h = hessian(fitted)
    result = quantize(prune(w, h, rank), fmt)
    if rank:
        down, up = low_rank(w - decode(result), h, rank)
        result = replace(result, down=down.to(dtype).contiguous(), up=up.to(dtype).contiguous())
    return result, output_error(w, dequantize(result), held_out) if len(held_out) else None
