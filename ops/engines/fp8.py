"""FP8 on tensor cores: our quantizer, then cuBLAS where it can apply the scales itself, else our Triton GEMM."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.gemm.epilogue import HALF_NAMES
from ...kernels.runtime.device import card, triton_obstacle
from ..feed import Feed, Sink
from ..schemes.fp8 import E5M2, FLOAT_INPUT, FP8_SCHEMES
from ..weights import LowRank, QuantWeight, WeightFormat
from . import dense
from .base import Engine, finish
from .fusing import deliver, epilogue_for


def _accepts(fmt: WeightFormat) -> bool:
    return fmt.scheme in FP8_SCHEMES and fmt.variant != FLOAT_INPUT


def _obstacle(fmt: WeightFormat, device: torch.device) -> str | None:
    if fmt.group:
        return "there is no kernel for block-scaled FP8 weights"
    if fmt.variant == E5M2:
        return "there is no kernel for E5M2 weights"
    return device_obstacle(device)


def device_obstacle(device: torch.device) -> str | None:
    """Ada and later have E4M3, as do RDNA4 and CDNA4. CDNA3's FP8 has another exponent bias."""
    if device.type == "cuda" and card(device).sm < 89 and not card(device).arch.startswith(("gfx12", "gfx95")):
        return f"{card(device).name} has no E4M3 tensor cores"
    return triton_obstacle(device)


def _cublas_fits(a: Tensor, b: Tensor, dtype: torch.dtype, per_tensor: bool) -> bool:
    if not a.is_cuda or dtype not in HALF_NAMES or (b.shape[0] | b.shape[1] | b.stride(0) | b.data_ptr()) & 15:
        return False
    sm = card(a.device).sm
    return sm == 90 or (per_tensor and sm > 0)  # it has a scale for each row on Hopper only


def _scaled_mm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """(a b^T) * a_scale * b_scale + bias by cuBLAS. a_scale is [M], or one number if b_scale is one too."""
    b_scale = b_scale.float()
    if a_scale.dim():
        a_scale, b_scale = a_scale[:, None], b_scale.reshape(1, -1).expand(1, b.shape[0]).contiguous()
    bias = None if bias is None else bias.to(dtype)
    return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, out_dtype=dtype, use_fast_accum=True)


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    fmt, b, b_scale, dtype = weight.format, weight.codes, weight.scale, feed.x.dtype
    static = None
    if fmt.scheme == "fp8_static":
        if weight.input_scale is None:
            raise ValueError("An fp8_static layer has no input scale. Calibrate it, or use fp8_dynamic.")
        static = weight.input_scale.float()
    a, a_scale = feed.fp8(static)
    per_tensor = static is not None and b_scale.numel() == 1
    if _cublas_fits(a, b, dtype, per_tensor):
        y = _scaled_mm(a, a_scale[0] if per_tensor else a_scale, b, b_scale, bias, dtype)
        return finish(y, feed, side, sink)

    epilogue, out = epilogue_for(feed, fmt.out_features, bias, side, sink)
    return deliver(dense.gemm(a, a_scale, b, b_scale, epilogue, out), sink)


ENGINE = Engine("tc", _accepts, _obstacle, run)
