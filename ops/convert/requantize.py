"""Quantizing a weight again after a small change to it, so that the change survives.

A decoded weight lies exactly on its grid, so rounding to nearest takes any change under half a step back out.
Noise about one step wide, added first, makes the rounding unbiased.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.quantize.rotation import apply_blocks, rotate
from ..schemes import decode, quantize
from ..weights import QuantWeight, WeightFormat


def requantize(w: Tensor, like: QuantWeight, seed: int) -> QuantWeight:
    """Round the float [N, K] weight `w` without bias into the format of `like`, which is on the same device.

    The input scales, basis and low-rank correction of `like` are kept. A 2:4 weight comes back dense, since pruning
    would drop half of the change.
    """
    fmt = replace(like.format, sparse=False)
    values = _in_stored_basis(w.float(), like)
    generator = torch.Generator(w.device).manual_seed(seed)

    def uniform() -> Tensor:
        return torch.rand(values.shape, generator=generator, device=w.device)

    rounded = quantize(values, replace(fmt, rotation=0))
    if rounded.codes.dtype == torch.int8 and rounded.codes.shape == values.shape and rounded.zero is None:
        step = decode(replace(rounded, codes=torch.ones_like(rounded.codes)))
        rounded = replace(rounded, codes=uniform().addcdiv_(values, step).floor_().clamp_(-127, 127).to(torch.int8))
    else:
        # Packed and floating-point grids: the step is only estimated, and triangular noise forgives that.
        step = _mean_step(values, rounded.format, uniform())
        rounded = quantize(uniform().sub_(uniform()).mul_(step).add_(values), rounded.format)
    return replace(like, format=fmt, codes=rounded.codes, scale=rounded.scale, zero=rounded.zero, meta=None)


def _in_stored_basis(w: Tensor, like: QuantWeight) -> Tensor:
    """The inverse of what `dequantize` does to the decoded codes."""
    if like.down is not None and like.up is not None:
        w = w - like.up.float() @ like.down.float()
    if like.input_gain is not None:
        w = w / like.input_gain
    if like.basis is not None:
        w = apply_blocks(w, like.basis)
    return rotate(w, like.format.rotation)


def _mean_step(values: Tensor, fmt: WeightFormat, uniform: Tensor) -> Tensor:
    """Each row's grid spacing [N, 1], from the error of rounding the row once it has been moved off the grid."""
    probe = values * (0.75 + 0.5 * uniform)
    error = decode(quantize(probe, fmt)).sub_(probe)
    return error.square_().mean(1, keepdim=True).mul_(12).sqrt_()  # uniform error has variance step^2 / 12
