"""INT8 attention on `mma.sync`, for every NVIDIA card from Turing on: `attention_mma.cu`, and its tiles."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..runtime import driver, nvrtc
from ..runtime.device import Card
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .layout import TILE
from .prepare_cuda import FIELDS, after_prepare
from .table import Attention

PARAMS = Params(("const u8*", "q k v"), *FIELDS)


class Tile(NamedTuple):
    warps: int
    warp_rows: int
    stages: int
    resident: int  # the blocks whose registers must fit on a multiprocessor
    hold_q: bool = True

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    def shared(self, problem: Attention) -> int:
        stage = TILE * problem.width * (2 + problem.half_pv) + 128
        return self.stages * stage + 32 + self.rows * (4 + (0 if self.hold_q else problem.width))


# By width. Warps of 32 rows read half as much shared memory for a score, and warps of 16 leave room for more warps.
TILES = {
    64: (Tile(4, 32, 3, 2), Tile(4, 16, 2, 4)),
    128: (Tile(4, 32, 2, 2, hold_q=False), Tile(4, 16, 2, 3)),
    256: (Tile(8, 16, 2, 1, hold_q=False),),
}
_COMPACT = {128: Tile(8, 16, 3, 1), 256: Tile(8, 16, 2, 1)}  # for a card that has room for none of those


def configs(problem: Attention, card: Card) -> list[Tile]:
    """Those whose shared memory leaves a multiprocessor eight warps. The driver takes 1 KiB from each block."""

    def fitting(*tiles: Tile | None) -> list[Tile]:
        return [t for t in tiles if t and 8 // t.warps * (t.shared(problem) + 1024) <= card.shared_memory + 1024]

    return fitting(*TILES[problem.width]) or fitting(_COMPACT.get(problem.width)) if problem.fits else []


def source(tile: Tile, problem: Attention) -> str:
    return nvrtc.source(
        PARAMS,
        *("attention/common.cuh", "attention/softmax.cuh", "attention/attention_mma.cu"),
        OUT=FLOAT_NAMES[problem.dtype],
        WIDTH=problem.width,
        MASKED=problem.masked,
        HALF_PV=problem.half_pv,
        **{name.upper(): value for name, value in tile._asdict().items()},
    )


def build(tile: Tile, problem: Attention, device: torch.device) -> Launch:
    text, blocks = source(tile, problem), problem.batch * problem.heads * -(-problem.queries // tile.rows)
    function = driver.Function(text, "w8a8_attention_mma", device, 32 * tile.warps, tile.shared(problem), overlap=True)
    return after_prepare(problem, device, function.bind(blocks, PARAMS))
