"""FP8 weights and E4M3 activations, scaled for each token or by one stored number."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ...kernels.quantize.prologue import CODE_LIMITS, PLAIN, SCALE_FLOOR
from ...kernels.quantize.ref import act_quant_ref
from ..weights import QuantWeight, WeightFormat
from . import block, int8
from .base import Scheme

FP8_SCHEMES = ("fp8_dynamic", "fp8_static")
E4M3 = torch.float8_e4m3fn
# Variants that only files bring: E5M2 codes, and layers whose activations must stay in float.
E5M2 = "e5m2"
FLOAT_INPUT = "float_input"


def static_scale(absmax: Tensor) -> Tensor:
    """The float32 scalar that maps the largest of `absmax` to the top of E4M3's range."""
    return (absmax.amax().float() / CODE_LIMITS[E4M3]).clamp_min(SCALE_FLOOR)


def quantize(w: Tensor, fmt: WeightFormat) -> QuantWeight:
    """E4M3 codes. `fp8_static` gets one weight scale, as in ComfyUI's files, and still needs its `input_scale`."""
    if fmt.group:
        return _quantize_tiles(w, fmt)
    if fmt.scheme == "fp8_static":
        scale = static_scale(torch.stack(torch.aminmax(w)).abs())
        return QuantWeight(fmt, act_quant_ref(w, PLAIN, 0, E4M3, scale)[0], scale)
    codes, scale = act_quant_ref(w, PLAIN, 0, E4M3)
    return QuantWeight(fmt, codes, scale[:, None])


def _quantize_tiles(w: Tensor, fmt: WeightFormat) -> QuantWeight:
    # Only reached when a LoRA is merged into a block-scaled file's layer, which must keep its format.
    n, k = w.shape
    peaks = torch.nn.functional.max_pool2d(w.abs().float()[None], fmt.group, ceil_mode=True)[0]
    scale = (peaks / CODE_LIMITS[E4M3]).clamp_min(SCALE_FLOOR)
    spread = scale.repeat_interleave(fmt.group, 0)[:n].repeat_interleave(fmt.group, 1)[:, :k]
    return QuantWeight(fmt, (w / spread).to(E4M3), scale)


def decode(weight: QuantWeight, rows: slice) -> Tensor:
    return (block if weight.format.group else int8).decode(weight, rows)


SCHEMES = tuple(Scheme(name, partial(WeightFormat, name), quantize, decode) for name in FP8_SCHEMES)
