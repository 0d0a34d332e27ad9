"""The tiles of the 2:4 kernels: their CUDA text, their shared memory, and which one suits a problem."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from . import nvrtc
from .epilogue import HALF_NAMES
from .wgmma import wgmma_wrapper

STEP_K = 128
SLAB = 32
_WEIGHT_ROW = STEP_K // 2 + STEP_K // 8  # bytes of values and metadata in a stage
_HOPPER_SHARED = 227 << 10
_BARRIER_BYTES = 128
_CHUNK_BYTES = 16 * SLAB * 2
_BAND_FEATURES = 3072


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
        return self.stages * (256 * _WEIGHT_ROW + self.tokens * STEP_K)

    def source(self, variant: Variant) -> str:
        own = {"BLOCK_TOKENS": self.tokens, "STAGES": self.stages, "HALF": f'"{variant.half_name}"'}
        return nvrtc.source("sparse_slab.cuh", "sparse_mma.cu", defines={**variant.defines(), **own})


@dataclass(frozen=True)
class WgmmaTile:
    """128 features for each consumer by `tokens` tokens on `wgmma.sp`, in clusters of (features, tokens) tiles."""

    tokens: int
    cluster: tuple[int, int] = (1, 2)
    consumers: int = 2
    staged: bool = True
    prefetch: bool = True
    probe: int = 0
    watchdog: bool = False

    @property
    def features(self) -> int:
        return 128 * self.consumers

    def source(self, variant: Variant) -> str:
        stage = self.features * _WEIGHT_ROW + self.tokens * STEP_K
        room, chunk = _HOPPER_SHARED - _BARRIER_BYTES, 4 * self.consumers * _CHUNK_BYTES
        staged = self.staged and variant.dtype in HALF_NAMES
        stages = min((room - 4 * chunk * staged) // stage, 8)
        own = {
            "BLOCK_TOKENS": self.tokens,
            "CONSUMERS": self.consumers,
            "STAGES": stages,
            "CHUNKS": min((room - stages * stage) // chunk, self.tokens // 16) if staged else 0,
            "CLUSTER_FEATURES": self.cluster[0],
            "CLUSTER_TOKENS": self.cluster[1],
            "PREFETCH": self.prefetch,
            "PROBE": self.probe,
            **({"WATCHDOG": 1} if self.watchdog else {}),
        }
        prelude = _sparse_wrapper(self.tokens) + wgmma_wrapper("wgmma_half", self.tokens, variant.half_name)
        return nvrtc.source("sparse_slab.cuh", "sparse_wgmma.cu", defines={**variant.defines(), **own}, prelude=prelude)

    @property
    def shared(self) -> int:
        return _HOPPER_SHARED

    def counts(self, m: int, n: int) -> tuple[int, int]:
        """Cluster tiles along the features and along the tokens."""
        return -(-n // (self.features * self.cluster[0])), -(-m // (self.tokens * self.cluster[1]))


def _sparse_wrapper(width: int) -> str:
    count = width // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+r"(d[{i}])' for i in range(count))
    return f"""
DEVICE void wgmma_sparse(u32 (&d)[{count}], u64 a, u64 b, u32 meta, bool add) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 3}, 0;"
                 " wgmma.mma_async.sp.sync.aligned.m64n{width}k64.s32.s8.s8"
                 " {{{sums}}}, %{count}, %{count + 1}, %{count + 2}, 0, p; }}"
                 : {outputs} : "l"(a), "l"(b), "r"(meta), "r"((u32)add));
}}"""


WGMMA_TILES = (WgmmaTile(192), WgmmaTile(160), WgmmaTile(128), WgmmaTile(64))


@lru_cache(maxsize=4096)
def wgmma_tile(m: int, n: int, processors: int) -> WgmmaTile:
    """The tile that should finish first."""

    def cost(tile: WgmmaTile) -> int:
        across, down = tile.counts(m, n)
        return -(-across * down // (processors // 2)) * (tile.tokens + 96)

    return min(WGMMA_TILES, key=cost)


def mma_tiles(shared_memory: int) -> tuple[MmaTile, ...]:
    """The wide and the narrow tile, each with as many stages as the card has room for."""
    return tuple(MmaTile(tokens, min(shared_memory // MmaTile(tokens, 1).shared, 4)) for tokens in (128, 64))


@lru_cache(maxsize=4096)
def mma_tile(m: int, n: int, processors: int, shared_memory: int) -> MmaTile:
    """The tile that should finish first."""

    def cost(tile: MmaTile) -> int:
        return -(-(-(-n // 256) * -(-m // tile.tokens)) // processors) * (tile.tokens + 32)

    return min(mma_tiles(shared_memory), key=cost)


def band(feature_tiles: int, tile_features: int) -> int:
    """Feature tiles to walk together: even bands, of about the width at which a wave of tiles is square."""
    bands = max(round(feature_tiles * tile_features / _BAND_FEATURES), 1)
    return -(-feature_tiles // bands)
