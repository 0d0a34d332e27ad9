"""The 2:4 GEMM on `mma.sp`, for NVIDIA cards from Ampere on: `sparse_mma.cu`."""

from __future__ import annotations

import torch

from ..gemm.epilogue_cuda import FIELDS, cuda_gemm
from ..gemm.table import Gemm
from ..runtime import driver, nvrtc
from ..runtime.device import Card
from ..runtime.params import Params
from ..runtime.table import Launch
from .slab import BLOCK_FEATURES, STEP_K, band, count_tiles, slab_fits, slab_macros

TOKENS = (128, 64)  # in a tile
PARAMS = Params(("const u8*", "a b"), ("const u16*", "t up"), ("const u8*", "meta"), *FIELDS)
Config = tuple[int, int]  # a tile's tokens, and the stages


def stage_bytes(tokens: int) -> int:
    return STEP_K * (BLOCK_FEATURES * 5 // 8 + tokens)


def configs(problem: Gemm, card: Card) -> list[Config]:
    def cost(tokens: int) -> int:
        return -(-count_tiles(problem, tokens) // card.processors) * (tokens + 32)  # the weights cost as 32 tokens

    tokens = min(TOKENS, key=cost)
    return [(tokens, min(card.shared_memory // stage_bytes(tokens), 4))] if slab_fits(problem) else []


def source(config: Config, problem: Gemm) -> str:
    files = "include/epilogue.cuh", "sparse/slab.cuh", "sparse/sparse_mma.cu"
    return nvrtc.source(PARAMS, *files, BLOCK_TOKENS=config[0], STAGES=config[1], **slab_macros(problem))


def build(config: Config, problem: Gemm, device: torch.device) -> Launch:
    tokens, stages = config
    function = driver.Function(source(config, problem), "w8a8_sparse_mma", device, 256, stages * stage_bytes(tokens))
    start = function.bind(count_tiles(problem, tokens), PARAMS)
    return cuda_gemm(problem, start, lambda *operands: operands[:5], band(problem.n))
