"""Tiles for the portable GEMM: a short list for each kind of card, and a search that runs once for a card."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.device import Card, card, is_capturing, is_out_of_memory
from ..runtime.disk_cache import read_entry, write_entry
from .epilogue import Epilogue

SEARCH_SECONDS = 10.0  # no further candidate is started after this
BUCKETS = (128, 1024, 4096)  # token counts up to each of these share a tile; so do all above the last but one
_TRIAL_FEATURES = 3072


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


Gemm = Callable[[Tensor, Tensor, Tensor, Tensor, Epilogue, Tensor, Tile], Tensor]

# One list for each bucket, the likeliest first. NVIDIA's fit GeForce's 99 KiB of shared memory, AMD's 64 KiB.
_NVIDIA = (
    (Tile(64, 64, 128, 4, 4), Tile(32, 64, 256, 4, 3), Tile(64, 128, 128, 4, 3)),
    (Tile(128, 128, 128, 4, 3), Tile(64, 128, 128, 4, 3), Tile(128, 128, 64, 4, 4)),
    (Tile(128, 128, 128, 4, 3), Tile(128, 128, 64, 4, 4), Tile(256, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
)
_AMD = (  # never timed
    (Tile(64, 64, 64, 4, 2), Tile(32, 64, 128, 4, 2)),
    (Tile(128, 128, 64, 8, 2), Tile(64, 128, 64, 4, 2), Tile(64, 64, 64, 4, 2)),
    (Tile(128, 128, 64, 8, 2), Tile(128, 256, 64, 8, 2), Tile(128, 128, 32, 4, 2), Tile(64, 128, 64, 4, 2)),
)
_chosen: dict[tuple[torch.device, int], Tile] = {}


def candidates(facts: Card, bucket: int) -> tuple[Tile, ...]:
    return (_NVIDIA if facts.sm else _AMD)[bucket]


def choose_tile(gemm: Gemm, device: torch.device, tokens: int) -> Tile:
    """The tile for this token count. With W8A8_AUTOTUNE=0 it is the first candidate, and nothing is timed."""
    bucket = (tokens > BUCKETS[0]) + (tokens > BUCKETS[1])
    tile = _chosen.get((device, bucket))
    if tile is None:
        options = candidates(card(device), bucket)
        if device.type != "cuda" or is_capturing(device) or os.environ.get("W8A8_AUTOTUNE") == "0":
            return options[0]
        tile = remembered(card(device), bucket, lambda tile: _time(gemm, tile, device, BUCKETS[bucket]))
        _chosen[device, bucket] = tile
    return tile


def remembered(facts: Card, bucket: int, measure: Callable[[Tile], float]) -> Tile:
    """The candidate that `measure` finds fastest, from the disk cache if this card has been searched before."""
    import triton

    options = candidates(facts, bucket)
    name = f"tile-{hashlib.sha256(repr((facts, options, bucket, triton.__version__)).encode()).hexdigest()[:24]}"
    known = {json.dumps(tile).encode(): tile for tile in options}.get(read_entry(name) or b"")
    if known is not None:
        return known
    deadline, times = time.monotonic() + SEARCH_SECONDS, {}
    for tile in options:
        try:
            times[tile] = measure(tile)
        except Exception as error:  # one tile may be too large for this card or trip its compiler
            if is_out_of_memory(error):
                return options[0]  # and the next start searches again
            if tile == options[-1] and not times:
                raise
            logging.getLogger("comfyui_w8a8").info("W8A8: %s does not run here: %s", tile, error)
        if times and time.monotonic() > deadline:
            break
    best = min(times, key=times.__getitem__)
    write_entry(name, json.dumps(best).encode())
    return best


def _time(gemm: Gemm, tile: Tile, device: torch.device, tokens: int) -> float:
    generator = torch.Generator(device).manual_seed(0)
    a, b = (
        torch.randint(-127, 128, (rows, _TRIAL_FEATURES), dtype=torch.int8, device=device, generator=generator)
        for rows in (tokens, _TRIAL_FEATURES)
    )
    ones = torch.ones(max(tokens, _TRIAL_FEATURES), dtype=torch.float32, device=device)
    out = torch.empty(tokens, _TRIAL_FEATURES, dtype=torch.float16, device=device)
    step = ones[:1] / 4096

    def run() -> None:
        gemm(a, ones, b, step, Epilogue(), out, tile)

    run()
    expected = (a[-8:].cpu().float() @ b[-64:].cpu().float().T) / 4096
    if not torch.allclose(out[-8:, -64:].cpu().float(), expected, rtol=2e-3, atol=1e-2):
        raise ArithmeticError("its result is wrong")
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for repeat in range(24):
        if repeat == 8:  # by now the clocks are up and the host is ahead
            start.record(stream)
        run()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)
