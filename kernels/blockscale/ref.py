"""Plain-torch references for the block-scaled INT8 kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..gemm.epilogue import Epilogue
from ..gemm.ref import gemm_dense_ref
from ..quantize.prologue import PLAIN, SCALE_FLOOR, Prologue
from ..quantize.ref import prologue_ref
from ..runtime.memory import CHUNK_ELEMENTS

TILE_FLOOR = 1e-8  # TurboDiffusion's least absmax


def block_quant_ref(
    x: Tensor, block: int = 128, height: int = 1, saturate: bool = False, prologue: Prologue = PLAIN
) -> tuple[Tensor, Tensor]:
    """Round tiles of `height` rows by `block` columns: x [M, *] -> int8 [M, K], float32 scales [ceil(K / block), M].

    The scale is absmax / 127. With `saturate` it is TurboDiffusion's max(absmax, 1e-8) / 128, and +128 becomes 127.
    Every row gets a copy of its tile's scale, so the GEMM needn't know the height.
    """
    m, k = x.shape[0], prologue.features(x.shape[1])
    blocks = -(-k // block)
    codes = x.new_empty((m, k), dtype=torch.int8)
    scales = x.new_empty((blocks, m), dtype=torch.float32)
    step = max(CHUNK_ELEMENTS // (height * x.shape[1]), 1) * height
    for start in range(0, m, step):
        count = min(step, m - start)
        rows = slice(start, start + count)
        y = functional.pad(prologue_ref(x, prologue, rows), (0, -k % block, 0, -count % height))
        y = y.view(-1, height, blocks, block)
        peak = y.abs().amax((1, 3), keepdim=True)
        scale = peak.clamp_min(TILE_FLOOR) / 128 if saturate else (peak / 127).clamp_min(SCALE_FLOOR)
        codes[rows] = (y / scale).round_().clamp_(-128, 127).view(-1, blocks * block)[:count, :k]
        scales[:, rows] = scale.view(-1, blocks).repeat_interleave(height, 0)[:count].T
    return codes, scales


def gemm_block_ref(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor, block: int = 128
) -> Tensor:
    """out[m, n] = epilogue(sum over blocks j of (a[m, j] . b[n, j]) a_scale[j, m] b_scale[n // block, j]).

    a is int8 [M, K] and b is int8 [N, K]. The sums are made in float64.
    """
    n, k = b.shape
    x = a * a_scale.T.double().repeat_interleave(block, 1)[:, :k]
    w = b * b_scale.double().repeat_interleave(block, 0)[:n].repeat_interleave(block, 1)[:, :k]
    return gemm_dense_ref(x, a_scale.new_ones(a.shape[0]), w, a_scale.new_ones(1), epilogue, out)
