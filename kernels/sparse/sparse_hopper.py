"""The 2:4 GEMM on `wgmma.sp`, for Hopper: `sparse_hopper.cu`."""

from __future__ import annotations

from functools import lru_cache

import torch

from ..gemm.epilogue_cuda import FIELDS, cuda_gemm
from ..gemm.table import Gemm
from ..include.wgmma import sparse_wgmma_wrapper, wgmma_wrapper
from ..runtime import driver, nvrtc
from ..runtime.device import HOPPER_SHARED, Card
from ..runtime.params import Params
from ..runtime.table import Launch
from .slab import BLOCK_FEATURES, SLAB, STEP_K, band, count_tiles, slab_fits, slab_macros

TOKENS = (208, 192, 176, 144, 128, 96, 64)  # in a tile. A cluster takes two tiles.
PARAMS = Params(("TensorMap", "a b meta t up residual_map out_map"), *FIELDS)


def _stages(tokens: int) -> int:
    return 5 if tokens <= 192 else 4


def configs(problem: Gemm, card: Card) -> list[int]:
    def cost(tokens: int) -> int:
        """Fitted on an H100. Shared memory sets the pace, and the weights cross it as 60 tokens would.

        The widest tile has a stage fewer and is short of registers, which slows its epilogue.
        """
        waves = -(-count_tiles(problem, 2 * tokens) // (card.processors // 2))
        return waves * (problem.k // STEP_K * (tokens + 60) + (6 if _stages(tokens) > 4 else 10) * tokens)

    return [min(TOKENS, key=cost)] if slab_fits(problem) else []


def source(tokens: int, problem: Gemm) -> str:
    macros = slab_macros(problem)
    return nvrtc.source(
        PARAMS,
        *("include/epilogue.cuh", "sparse/slab.cuh", "sparse/sparse_hopper.cu"),
        prelude=sparse_wgmma_wrapper("wgmma_sparse", tokens) + wgmma_wrapper("wgmma_half", tokens, macros["HALF"]),
        BLOCK_TOKENS=tokens,
        STAGES=_stages(tokens),
        SHARED_BYTES=HOPPER_SHARED,
        **macros,
    )


def build(tokens: int, problem: Gemm, device: torch.device) -> Launch:
    m, n, k, rank, size = problem.m, problem.n, problem.k, problem.rank, problem.dtype.itemsize
    function = driver.Function(source(tokens, problem), "w8a8_sparse_wgmma", device, 384, HOPPER_SHARED, overlap=True)
    start = function.bind(2 * min(count_tiles(problem, 2 * tokens), function.resident_clusters(2)), PARAMS)

    # All maps count in bytes, and swizzle by the width of their box.
    def by_token(address: int, row: int, pitch: int, box: tuple[int, int]) -> bytes:
        return driver.tensor_map(device.index, address, 1, (row, m), (pitch,), box, box[0]) if address else b""

    def by_slab(address: int, row: int, width: int) -> bytes:
        layout = (row, 8, 4, n // SLAB), (4 * row, row, SLAB * row), (width, 8, 4, BLOCK_FEATURES // 2 // SLAB)
        return driver.tensor_map(device.index, address, 1, *layout, width) if address else b""

    @lru_cache(maxsize=2048)
    def describe(a: int, b: int, t: int, up: int, meta: int, *outputs: tuple[int, int]) -> tuple[bytes, ...]:
        product = by_token(a, k, k, (128, tokens)), by_slab(b, k // 2, 64), by_slab(meta, k // 8, 32)
        side = by_token(t, 2 * rank, 2 * rank, (64, tokens)), by_slab(up, 2 * rank, 64)
        return *product, *side, *(by_token(at, size * n, size * stride, (128, 16)) for at, stride in outputs)

    return cuda_gemm(problem, start, describe, band(n))
