"""W8A8 on our dense tensor-core kernels: one launch to quantize the input, one to multiply."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ...kernels.gemm.dense_hopper import gemm_hopper
from ...kernels.gemm.epilogue import Epilogue, gemm_dense_ref
from ...kernels.gemm.tuning import choose_tile
from ...kernels.quantize.ref import round_rows
from ...kernels.runtime import nvrtc
from ...kernels.runtime.device import card, is_capturing, triton_obstacle
from ...kernels.runtime.log import warn_once
from ...kernels.runtime.table import noise
from ..feed import Feed, Sink
from ..schemes.int8 import W8A8_SCHEMES
from ..selfcheck import failure
from ..weights import LowRank, QuantWeight
from . import weight_only
from .base import Engine
from .fusing import deliver, epilogue_for


@cache
def hopper_ready(device: torch.device) -> bool:
    """Whether this is a Hopper card whose CUDA GEMM compiles and gives the right answer."""
    if card(device).sm != 90:
        return False

    def trial() -> tuple[Tensor, Tensor]:
        (a, a_scale), (b, b_scale) = round_rows(noise(300, 656)), round_rows(noise(328, 656, seed=1))
        operands, out = (a, a_scale[:, 0], b, b_scale), torch.zeros(300, 328, dtype=torch.bfloat16, device="cpu")
        a, a_scale, b, b_scale = (operand.to(device) for operand in operands)
        result = out.to(device)
        gemm_hopper(a, a_scale, b, b_scale, Epilogue(), result)
        return result, gemm_dense_ref(*operands, Epilogue(), out)

    reason = nvrtc.obstacle() or (None if is_capturing(device) else failure(trial, tolerance=1e-3))
    if reason is not None:
        warn_once(f"using the portable GEMM, not the faster one for Hopper: {reason}")
    return reason is None


def gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
    """`gemm_dense_ref` on the fastest kernel that takes these operands."""
    device = a.device
    if hopper_ready(device) and gemm_hopper(a, a_scale, b, b_scale, epilogue, out) is not None:
        return out
    from ...kernels.gemm.dense_triton import gemm_dense

    return gemm_dense(a, a_scale, b, b_scale, epilogue, out, choose_tile(gemm_dense, device, a.shape[0]))


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    if feed.tokens <= weight_only.FEW_TOKENS:
        return weight_only.run(feed, weight, bias, side, sink)
    fmt = weight.format
    a, a_scale = feed.int8(fmt.rotation)
    epilogue, out = epilogue_for(feed, fmt.out_features, bias, side, sink, fmt.rotation)
    return deliver(gemm(a, a_scale, weight.codes, weight.scale, epilogue, out), sink)


ENGINE = Engine(
    "tc", lambda fmt: fmt.scheme in W8A8_SCHEMES and not fmt.sparse, lambda fmt, device: triton_obstacle(device), run
)
