"""The dense INT8 GEMM for Hopper: `gemm_hopper.cu`, and the choice of its tile width."""

from __future__ import annotations

from functools import lru_cache

import torch

from ..include.wgmma import wgmma_wrapper
from ..runtime import driver, nvrtc
from ..runtime.device import HOPPER_SHARED, Card
from ..runtime.nvrtc import HALF_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .epilogue_cuda import FIELDS, cuda_gemm, fits
from .table import Gemm

WIDTHS = (256, 224, 192, 160, 128, 64)
PARAMS = Params(("TensorMap", "a b t up"), *FIELDS)
BAND = 8  # row tiles; a wave of 66 clusters then covers a near square, which reads the least
_EPILOGUE_BYTES = 128 * 80 + 128  # staging and barriers


def configs(problem: Gemm, card: Card) -> list[int]:
    def cost(width: int) -> int:
        waves = -(-_tiles(problem, width) // (card.processors // 2))
        # A narrow tile loads the same activations for less work, which costs about as much as 32 more columns.
        return waves * (width + 32)

    return [min(WIDTHS, key=cost)] if ring_fits(problem) else []


def source(width: int, problem: Gemm) -> str:
    stages = min((HOPPER_SHARED - _EPILOGUE_BYTES - 16 * width) // (128 * (128 + width)), 8)
    return ring_source("gemm/gemm_hopper.cu", width, stages, problem)


def build(width: int, problem: Gemm, device: torch.device) -> Launch:
    driver.precompile((source(other, problem) for other in WIDTHS), device)
    return ring_launch(source(width, problem), "w8a8_gemm_hopper", width, problem, device)


# The rest serves every kernel that is built on `hopper_ring.cuh`.


def ring_fits(problem: Gemm) -> bool:
    return fits(problem) and problem.codes is torch.int8 and problem.dtype in HALF_NAMES


def _tiles(problem: Gemm, width: int) -> int:
    return -(-problem.m // 256) * -(-problem.n // width)


def ring_source(file: str, width: int, stages: int, problem: Gemm) -> str:
    out = HALF_NAMES[problem.dtype]
    return nvrtc.source(
        PARAMS,
        *("include/epilogue.cuh", "include/hopper_ring.cuh", file),
        prelude=wgmma_wrapper("wgmma_int8", width, "s8") + wgmma_wrapper("wgmma_half", width, out),
        OUT=out,
        WIDTH=width,
        STAGES=stages,
        RANK_STEPS=4 if problem.rank > 32 else 2 if problem.rank else 0,
        SHARED_BYTES=HOPPER_SHARED,
    )


def ring_launch(text: str, name: str, width: int, problem: Gemm, device: torch.device) -> Launch:
    function = driver.Function(text, name, device, 384, HOPPER_SHARED, overlap=True)
    start = function.bind(2 * min(_tiles(problem, width), function.resident_clusters(2)), PARAMS)

    def pair(left: int, right: int, size: int, depth: int) -> tuple[bytes, ...]:
        return tuple(
            driver.tensor_map(device.index, at, size, (depth, rows), (depth * size,), (128 // size, box)) if at else b""
            for at, rows, box in ((left, problem.m, 128), (right, problem.n, width // 2))
        )

    @lru_cache(maxsize=2048)
    def describe(a: int, b: int, t: int, up: int) -> tuple[bytes, ...]:
        return pair(a, b, 1, problem.k) + pair(t, up, 2, problem.rank)

    down = -(-problem.m // 256)
    return cuda_gemm(problem, start, describe, band=-(-down // max(round(down / BAND), 1)))
