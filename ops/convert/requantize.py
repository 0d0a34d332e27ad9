"""Quantizing a weight again after a change to it, so that the change survives and little noise comes with it.

A decoded weight lies exactly on its grid, so rounding to nearest takes any change under half a step back out.
Rounding at random keeps such a change on average. Rounding the float original does too, and adds no second error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.quantize.rotation import apply_blocks, rotate
from ..schemes import decode, dequantize, plan_format, quantize
from ..weights import QuantWeight, WeightFormat

_FLOAT_NOISE = 1e-6  # of a row's norm: what float32 leaves of 0.3 w + 0.7 w - w
_LOST_SHARE = 0.02  # of a change, that rounding to nearest may drop
# A stored scale is kept while a new one would be within these ratios of it. That clips a peak by two steps at most.
_KEPT_SCALES = 0.9, 1 + 2 / 127


def requantize(w: Tensor, like: QuantWeight, seed: int, original: Tensor | None = None) -> QuantWeight:
    """Round the float [N, K] weight `w`, a changed `like`, into the format of `like`. Both are on one device.

    `w` was made from `dequantize(like)`, or from `original`, for which `is_original` holds. If nothing has changed,
    the result is `like` itself. Its input scales, basis and low-rank correction are kept. A 2:4 weight comes back
    dense, since pruning would drop half of the change.
    """
    w, before = w.float(), dequantize(like) if original is None else original
    if w.shape != before.shape:
        before = torch.nn.functional.pad(before, (0, w.shape[1] - before.shape[1], 0, w.shape[0] - before.shape[0]))
        like = _resized(like, before)
    unchanged = (w - before).norm(dim=1) <= _FLOAT_NOISE * before.norm(dim=1)
    if bool(unchanged.all()):
        return like
    values = _in_stored_basis(w, like)
    del w, before
    nearest = _nearest(values, like)
    if original is None:
        generator = torch.Generator(values.device).manual_seed(seed)
        dithered = _dithered(values, nearest, like, lambda: torch.empty_like(values).uniform_(generator=generator))
        nearest = _better(values, like, *(_keeping(unchanged, like, rounded) for rounded in (nearest, dithered)))
    fmt = replace(like.format, sparse=False)
    return replace(like, format=fmt, codes=nearest.codes, scale=nearest.scale, zero=nearest.zero, meta=None)


def is_original(w: Tensor, weight: QuantWeight) -> bool:
    """Whether `weight` is the float32 `w` rounded to nearest, and `w` was not on that grid already."""
    fmt = weight.format
    if fmt.sparse or w.shape != (fmt.out_features, fmt.in_features):
        return False
    again = quantize(w, fmt)
    if not (torch.equal(_bits(again.codes), _bits(weight.codes)) and torch.equal(again.scale, weight.scale)):
        return False
    values = rotate(w, fmt.rotation)
    spread = torch.linspace(0, 1, w.shape[1], device=w.device)
    usual_error = _mean_step(values, replace(fmt, rotation=0), spread).square_().mean() / 12
    return bool(decode(weight).sub_(values).square_().mean() > usual_error / 3)


def _bits(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8)  # torch neither compares nor selects FP8


def _resized(like: QuantWeight, w: Tensor) -> QuantWeight:
    old = like.format
    fmt = replace(plan_format(old.scheme, *w.shape), group=old.group, variant=old.variant)
    rounded = _nearest(rotate(w, fmt.rotation), replace(like, format=fmt))
    return replace(rounded, format=fmt, input_scale=like.input_scale)


def _in_stored_basis(w: Tensor, like: QuantWeight) -> Tensor:
    """The inverse of what `dequantize` does to the decoded codes."""
    if like.down is not None and like.up is not None:
        w = w - like.up.float() @ like.down.float()
    if like.input_gain is not None:
        w = w / like.input_gain
    if like.basis is not None:
        w = apply_blocks(w, like.basis)
    return rotate(w, like.format.rotation)


def _nearest(values: Tensor, like: QuantWeight) -> QuantWeight:
    fmt = replace(like.format, sparse=False, rotation=0)
    if fmt.scheme == "fp8_dynamic" and like.scale.numel() == 1:
        fmt = replace(fmt, scheme="fp8_static")  # one scale stays one: ComfyUI's FP8 layout can hold no more
    return quantize(values, fmt)


def _dithered(values: Tensor, nearest: QuantWeight, like: QuantWeight, uniform: Callable[[], Tensor]) -> QuantWeight:
    """Rounded at random, without bias. Where the grid of `like` can stay, a value that hardly moved hardly changes."""
    codes, scale = nearest.codes, nearest.scale
    if codes.dtype == torch.uint8 or codes.shape != values.shape:
        # Packed grids: the step is only estimated, and triangular noise forgives that.
        step = _mean_step(values, nearest.format, uniform())
        return quantize(uniform().sub_(uniform()).mul_(step).add_(values), nearest.format)
    if like.scale.numel() == scale.numel() and like.scale.dtype == scale.dtype:
        old = like.scale.reshape(scale.shape)
        ratio = scale / old
        if codes.is_floating_point():  # a power of two leaves such a grid where it is
            scale = torch.where(old > 0, old * (ratio / _KEPT_SCALES[1]).log2_().ceil_().exp2_(), scale)
        else:
            scale = torch.where((ratio >= _KEPT_SCALES[0]) & (ratio <= _KEPT_SCALES[1]), old, scale)
    ones = torch.ones_like(codes, dtype=torch.int8).to(codes.dtype)
    exact = values / decode(replace(nearest, codes=ones, scale=scale))
    if codes.is_floating_point():
        grid = torch.finfo(codes.dtype)
        step = exact.abs().clamp_min_(grid.smallest_normal).log2_().floor_().exp2_().mul_(grid.eps)
        rounded = exact.div_(step).add_(uniform()).floor_().mul_(step).clamp_(grid.min, grid.max)
    else:
        rounded = exact.add_(uniform()).floor_().clamp_(-127, 127)
    return replace(nearest, codes=rounded.to(codes.dtype), scale=scale)


def _keeping(rows: Tensor, like: QuantWeight, rounded: QuantWeight) -> QuantWeight:
    """`rounded` with these rows as `like` has them, if rows can be mixed: a LoRA on q leaves k and v alone."""
    fields = rounded.tensors()
    for name, new in rounded.tensors().items():
        old = getattr(like, name)
        if old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            return rounded
        if new.shape[:1] == rows.shape and new.dim() == 2:
            fields[name] = torch.where(rows[:, None], _bits(old), _bits(new)).view(new.dtype)
        elif not torch.equal(old, new):
            return rounded
    return QuantWeight(rounded.format, **fields)


def _better(values: Tensor, like: QuantWeight, nearest: QuantWeight, dithered: QuantWeight) -> QuantWeight:
    """`nearest` if it is the closer one and keeps the change, as it does with a change of a step or more."""
    change, error = values - decode(like), decode(nearest).sub_(values)
    keeps_change = (error * change).sum().abs() <= _LOST_SHARE * change.square_().sum()
    return nearest if bool(keeps_change & (error.norm() < decode(dithered).sub_(values).norm())) else dithered


def _mean_step(values: Tensor, fmt: WeightFormat, uniform: Tensor) -> Tensor:
    """Each row's grid spacing [N, 1], from the error of rounding the row once it has been moved off the grid."""
    probe = values * (0.75 + 0.5 * uniform)
    error = decode(quantize(probe, fmt)).sub_(probe)
    return error.square_().mean(1, keepdim=True).mul_(12).sqrt_()  # uniform error has variance step^2 / 12
