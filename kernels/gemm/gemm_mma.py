"""The dense GEMM on `mma.sync`, for every NVIDIA card from Turing on: `gemm_mma.cu`, and the choice of its tile."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from ..runtime import driver, nvrtc
from ..runtime.device import Card, card
from ..runtime.memory import allocator
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .epilogue_cuda import FIELDS, addresses, cuda_gemm, fits
from .table import Gemm

PARAMS = Params(
    ("uint4*", "partials"),  # with K split: the sums of each job,
    ("int*", "finished"),  # and for each tile the number of jobs that have left theirs
    ("int", "splits jobs"),
    ("const u8*", "a b"),
    ("const u16*", "t up"),
    *FIELDS,
)


class MmaTile(NamedTuple):
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    depth: int
    stages: int
    effort: float  # its time for a multiply-add, as measured on an H100
    splittable: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.rows * self.columns // (self.warp_rows * self.warp_columns)

    @property
    def shared(self) -> int:
        return self.stages * self.depth * (self.rows + self.columns)

    def count(self, problem: Gemm) -> int:
        return -(-problem.m // self.rows) * -(-problem.n // self.columns)


# Each fills the 99 KiB of a GeForce card's multiprocessor, or fits the 64 KiB of Turing's.
TILES = (
    MmaTile(128, 256, 64, 64, 64, 4, 1.0),
    MmaTile(192, 192, 48, 96, 64, 4, 1.0),
    MmaTile(128, 128, 64, 64, 128, 3, 1.1),
    MmaTile(64, 128, 64, 32, 128, 4, 1.4, splittable=True),
)
TURING_TILES = (
    MmaTile(128, 256, 64, 64, 64, 2, 1.0),
    MmaTile(128, 128, 64, 32, 128, 2, 1.1),
    MmaTile(64, 128, 32, 32, 128, 2, 1.4, splittable=True),
)
Config = tuple[MmaTile, int]  # and the number of parts that K is split in


def tiles(facts: Card) -> tuple[MmaTile, ...]:
    return TILES if facts.sm >= 80 else TURING_TILES


def _cost(problem: Gemm, processors: int, config: Config) -> float:
    """Waves times a job's time. An epilogue takes as long as 512 of K, and passing sums through memory longer."""
    tile, splits = config
    depth = -(-problem.k // (tile.depth * splits)) * tile.depth
    job = tile.rows * tile.columns * (tile.effort * depth + (512 if splits == 1 else 1536 + 128 * splits))
    return -(-tile.count(problem) * splits // processors) * job


def configs(problem: Gemm, facts: Card) -> list[Config]:
    """The two best by the estimate. A search on the card itself decides between them."""
    side_fits = not (problem.rank and problem.dtype is torch.bfloat16 and facts.sm < 80)
    if not (fits(problem) and side_fits and (problem.codes is torch.int8 or facts.e4m3_units)):
        return []
    cost = partial(_cost, problem, facts.processors)
    options = [
        min(((tile, splits) for splits in range(1, 9 if tile.splittable else 2)), key=cost) for tile in tiles(facts)
    ]
    return sorted(options, key=cost)[:2]


def source(config: Config, problem: Gemm) -> str:
    tile = config[0]
    return nvrtc.source(
        PARAMS,
        *("include/epilogue.cuh", "gemm/gemm_mma.cu"),
        OUT=FLOAT_NAMES[problem.dtype],
        FP8=problem.codes.is_floating_point,
        HAS_SIDE=problem.rank > 0,
        HAS_SINK=problem.sink,
        **{name.upper(): value for name, value in tile._asdict().items() if name != "effort"},
    )


def build(config: Config, problem: Gemm, device: torch.device) -> Launch:
    (tile, splits), facts = config, card(device)
    driver.precompile((source((other, 1), problem) for other in tiles(facts)), device)
    function = driver.Function(
        source(config, problem), "w8a8_gemm_mma", device, tile.threads, tile.shared, overlap=True
    )
    jobs = tile.count(problem) * splits
    start = function.bind(min(jobs, facts.processors), PARAMS)
    # A wave of tiles that is square reads the least. Blocks keep step along K, so a small L2 is enough to share it.
    down = -(-problem.m // tile.rows)
    band = -(-down // max(round(down / (facts.processors * tile.columns / tile.rows) ** 0.5), 1))
    if splits == 1:
        return cuda_gemm(problem, partial(start, 0, 0, 1, jobs), addresses, band)
    new_partials = allocator((jobs, tile.rows * tile.columns), torch.int32, device)

    def start_split(*fields: object) -> None:
        partials, finished = new_partials(), torch.zeros(jobs // splits, dtype=torch.int32, device=device)
        start(partials.data_ptr(), finished.data_ptr(), splits, jobs, *fields)

    return cuda_gemm(problem, start_split, addresses, band)
