"""What a format would cost a layer, estimated from the calibration alone, before any weight is loaded.

A layer's "noise" is its output's error power over what white noise as strong as its input would cause. Times the
layer's sensitivity, that is its share of the relative error power at the model's output.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from ...kernels.quantize.ref import round_rows
from ...kernels.quantize.rotation import rotate
from ...kernels.runtime.table import noise
from ..schemes import dequantize, quantize
from ..weights import WeightFormat
from .rounding import can_compensate
from .statistics import EXCERPT_ROWS, LayerStats

# Both are rough, and were chosen on the flan-t5 encoders and dinov2-small.
_PRUNING_NOISE = 0.06  # for each unit of unpredictable input
_LEFT_BY_COMPENSATION = 0.6  # of the error power of rounding to nearest


def work(stats: LayerStats) -> float:
    """The layer's multiplications during the calibration."""
    return float(stats.tokens * stats.out_features * stats.in_features)


def sensitivities(layers: Mapping[str, LayerStats]) -> dict[str, float]:
    """By name. A layer that was not probed counts as a typical one."""
    known = [stats.sensitivity for stats in layers.values() if stats.sensitivity is not None]
    typical = median(known) if known else 1.0
    return {name: typical if stats.sensitivity is None else stats.sensitivity for name, stats in layers.items()}


def pruning_noise(stats: LayerStats) -> float:
    """Pruning can make up for whatever in a row is predictable, so this is in step with what is not."""
    x = stats.some_rows(min(256, max(stats.in_features // 4, 1))).double()
    gram = x @ x.T / stats.in_features
    gram.diagonal().add_(1e-6)
    # A squared diagonal entry of the factor is the share of that row which the rows before it do not span.
    return _PRUNING_NOISE * float(torch.linalg.cholesky(gram).diagonal()[len(x) // 2 :].square().mean())


def _rounded_input(x: Tensor, fmt: WeightFormat) -> Tensor:
    if fmt.scheme.endswith("_weight"):
        return x
    dtype = torch.float8_e4m3fn if fmt.scheme.startswith("fp8") else torch.int8
    parts = (round_rows(part, dtype) for part in rotate(x, fmt.rotation).split(fmt.group or x.shape[1], 1))
    return rotate(torch.cat([codes.float() * scale for codes, scale in parts], 1), fmt.rotation)


def format_noise(stats: LayerStats, fmt: WeightFormat) -> float:
    """Measured on the excerpt of the weight; plus the estimate for pruning if `fmt` is 2:4."""
    x = stats.some_rows(128)
    weight = noise(EXCERPT_ROWS, stats.in_features) if stats.excerpt is None else stats.excerpt.float()
    nearest = quantize(weight, replace(fmt, out_features=len(weight), sparse=False))
    of_input = ((_rounded_input(x, fmt) - x) @ weight.T).square().sum()
    of_weight = (x @ (dequantize(nearest) - weight).T).square().sum()
    error = of_input + of_weight * (_LEFT_BY_COMPENSATION if can_compensate(nearest) else 1.0)
    rounding = float(error / len(x) / weight.square().sum().clamp_min(1e-30))
    return rounding + (pruning_noise(stats) if fmt.sparse else 0.0)
