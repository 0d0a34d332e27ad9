"""The ways to run a layer. A new one is a module with an `ENGINE`, listed here."""

from __future__ import annotations

from . import bnb, dequant, int_mm
from .base import Engine

# Within one backend, the first engine that can run a format gets it.
ENGINES: tuple[Engine, ...] = (
    int_mm.ENGINE,
    bnb.ENGINE,
    dequant.ENGINE,
)
