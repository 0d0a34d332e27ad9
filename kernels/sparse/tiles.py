"""The tiles of the 2:4 kernels: their CUDA text, their shared memory, and which one suits a problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from ..gemm.epilogue import HALF_NAMES
from ..include.wgmma import sparse_wgmma_wrapper, wgmma_wrapper
from ..runtime import nvrtc
from ..runtime.device import Card

BLOCK_FEATURES = 256
SLAB = 32
STEP_K = 128
_BAND = 12  # feature tiles at which a wave of about 128 tiles is square


class Variant(NamedTuple):
    """What is compiled into a kernel's epilogue."""

    dtype: torch.dtype
    side: bool = False
    sink: bool = False

    def defines(self) -> dict[str, object]:
        half = self.dtype in HALF_NAMES
        return {
            "OUT": HALF_NAMES.get(self.dtype, "f32"),
            "HALF_OUT": half,
            "HAS_SIDE": self.side,
            "HAS_SINK": self.sink,
        }

    @property
    def half_name(self) -> str:
        return HALF_NAMES.get(self.dtype, "bf16")


@dataclass(frozen=True)
class MmaTile:
    """256 features by `tokens` tokens on `mma.sp`."""

    tokens: int
    stages: int

    @property
    def shared(self) -> int:
        return self.stages * STEP_K * (BLOCK_FEATURES * 5 // 8 + self.tokens)

    def count(self, m: int, n: int) -> int:
        """How many tiles cover an [M, N] output."""
        return -(-n // BLOCK_FEATURES) * -(-m // self.tokens)

    def cost(self, steps: int) -> int:
        """A tile's time, in what one token adds to a step. The weights take about as long as 32 tokens."""
        return steps * (self.tokens + 32)

    def source(self, variant: Variant) -> str:
        own = {"BLOCK_TOKENS": self.tokens, "STAGES": self.stages, "HALF": f'"{variant.half_name}"'}
        return nvrtc.source("sparse/slab.cuh", "sparse/gemm_mma.cu", defines={**variant.defines(), **own})


@dataclass(frozen=True)
class WgmmaTile:
    """256 features by `tokens` tokens on `wgmma.sp`, in clusters of two tiles."""

    tokens: int
    shared: ClassVar[int] = 227 << 10

    @property
    def stages(self) -> int:
        return 5 if self.tokens <= 192 else 4

    def source(self, variant: Variant) -> str:
        own = {"BLOCK_TOKENS": self.tokens, "STAGES": self.stages, "SHARED_BYTES": self.shared}
        prelude = sparse_wgmma_wrapper("wgmma_sparse", self.tokens)
        prelude += wgmma_wrapper("wgmma_half", self.tokens, variant.half_name)
        return nvrtc.source(
            "sparse/slab.cuh", "sparse/gemm_hopper.cu", defines={**variant.defines(), **own}, prelude=prelude
        )

    def count(self, m: int, n: int) -> int:
        """How many pairs of tiles cover an [M, N] output."""
        return -(-n // BLOCK_FEATURES) * -(-m // (2 * self.tokens))

    def cost(self, steps: int) -> int:
        """A tile's time, in what one token adds to a step, as fitted on an H100.

        Shared memory sets the pace, and the weights cross it as 60 tokens would. The widest tile has a stage fewer
        and is short of registers, which slows its epilogue.
        """
        return steps * (self.tokens + 60) + (6 if self.stages > 4 else 10) * self.tokens


Tile = MmaTile | WgmmaTile
WGMMA_TILES = tuple(WgmmaTile(tokens) for tokens in (208, 192, 176, 144, 128, 96, 64))


def mma_tiles(shared_memory: int) -> tuple[MmaTile, ...]:
    """The wide and the narrow tile, each with as many stages as the card has room for."""
    return tuple(MmaTile(tokens, min(shared_memory // MmaTile(tokens, 1).shared, 4)) for tokens in (128, 64))


def best_tile(card: Card, m: int, n: int, k: int) -> Tile:
    """The tile that should finish [M, K] x [N, K] first."""
    hopper = card.sm == 90
    at_once = card.processors // 2 if hopper else card.processors

    def cost(tile: Tile) -> int:
        return -(-tile.count(m, n) // at_once) * tile.cost(k // STEP_K)

    tiles: tuple[Tile, ...] = WGMMA_TILES if hopper else mma_tiles(card.shared_memory)
    return min(tiles, key=cost)


def band(n: int) -> int:
    """How many feature tiles to walk together, so that the bands come out even."""
    tiles = -(-n // BLOCK_FEATURES)
    return -(-tiles // max(round(tiles / _BAND), 1))
