"""What the launchers of the two 2:4 kernels share, as `slab.cuh` does for the kernels."""

from __future__ import annotations

import torch

from ..gemm.epilogue_cuda import fits
from ..gemm.table import Gemm
from ..runtime.nvrtc import FLOAT_NAMES, HALF_NAMES
from .compressed import shape_obstacle

BLOCK_FEATURES = 256
SLAB = 32
STEP_K = 128
_BAND = 12  # feature tiles at which a wave of about 128 tiles is square


def slab_fits(problem: Gemm) -> bool:
    return fits(problem) and problem.codes is torch.int8 and shape_obstacle(problem.n, problem.k) is None


def slab_macros(problem: Gemm) -> dict[str, str]:
    return {
        "OUT": FLOAT_NAMES[problem.dtype],
        "HALF": HALF_NAMES.get(problem.dtype, "bf16"),
        "HALF_OUT": f"{problem.dtype in HALF_NAMES:d}",
        "HAS_SIDE": f"{problem.rank > 0:d}",
        "HAS_SINK": f"{problem.sink:d}",
    }


def count_tiles(problem: Gemm, tokens: int) -> int:
    return -(-problem.n // BLOCK_FEATURES) * -(-problem.m // tokens)


def band(n: int) -> int:
    """How many feature tiles to walk together, so that the bands come out even."""
    tiles = -(-n // BLOCK_FEATURES)
    return -(-tiles // max(round(tiles / _BAND), 1))
