"""A LoRA's down-projection for NVIDIA cards: `lora_down_cuda.cu`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime import driver, nvrtc
from ..runtime.device import Card
from ..runtime.memory import allocator, realigned
from ..runtime.nvrtc import HALF_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .table import LoraDown

PARAMS = Params(
    ("const u8*", "a"), ("const float*", "a_scale"), ("const u16*", "down"), ("u16*", "t"), ("int", "m k rank")
)
Shape = tuple[int, int, int]  # a block's tokens, ranks and warps
# Each block reads its own copy of `down`. The first tile makes one full wave of an image's 4,000 to 5,000 tokens on a
# large card; past eight waves the second, which reads less, is faster on an H100.
TILES = ((40, 32, 16), (48, 64, 8))


def _blocks(tile: Shape, problem: LoraDown) -> int:
    return -(-problem.m // tile[0]) * -(-problem.rank // tile[1])


def configs(problem: LoraDown, card: Card) -> list[Shape]:
    if problem.dtype not in HALF_NAMES or problem.k % 64 or (problem.dtype is torch.bfloat16 and card.sm < 80):
        return []
    return [TILES[problem.rank > 32 and _blocks(TILES[0], problem) > 8 * card.processors]]


def source(tile: Shape, problem: LoraDown) -> str:
    sizes = dict(zip(("TOKENS", "RANKS", "WARPS"), map(str, tile), strict=True))
    return nvrtc.source(PARAMS, "lora/lora_down_cuda.cu", TYPE=HALF_NAMES[problem.dtype], **sizes)


def build(tile: Shape, problem: LoraDown, device: torch.device) -> Launch:
    m, rank, k, dtype = problem
    driver.precompile((source(other, problem) for other in TILES), device)
    function = driver.Function(source(tile, problem), "w8a8_lora_down", device, 32 * tile[2], overlap=True)
    start, new_t = function.bind(_blocks(tile, problem), PARAMS), allocator((m, rank), dtype, device)

    def launch(a: Tensor, a_scale: Tensor, down: Tensor) -> Tensor:
        a_at, down_at = a.data_ptr(), down.data_ptr()
        if (a_at | down_at) & 15:
            return launch(realigned(a), a_scale, realigned(down))
        t = new_t()
        start(a_at, a_scale.data_ptr(), down_at, t.data_ptr(), m, k, rank)
        return t

    return launch
