"""The ways to run a layer. A new one is a module with an `ENGINE`, listed here."""

from __future__ import annotations

from . import block, bnb, dense, dequant, fp8, int_mm, sparse, weight_only
from .base import Engine

# Within one backend, the first engine that can run a format gets it.
ENGINES: tuple[Engine, ...] = (
    sparse.ENGINE,
    sparse.EXPANDED_ENGINE,
    weight_only.SPARSE_ENGINE,
    weight_only.ENGINE,
    dense.ENGINE,
    block.ENGINE,
    fp8.ENGINE,
    int_mm.ENGINE,
    bnb.ENGINE,
    dequant.ENGINE,
)
