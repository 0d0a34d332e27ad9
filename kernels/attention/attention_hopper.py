"""INT8 attention for Hopper: `attention_hopper.cu`. It has one config, its number of multiplying warpgroups."""

from __future__ import annotations

import torch

from ..include.wgmma import uint8_wgmma_wrapper, wgmma_wrapper
from ..runtime import driver, nvrtc
from ..runtime.device import Card, card
from ..runtime.memory import allocator
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .layout import BLOCK, padded
from .prepare_cuda import FIELDS, after_prepare
from .table import Attention

PARAMS = Params(("TensorMap", "q k v"), *FIELDS, ("float*", "handed"), ("int", "whole_jobs share longer_shares"))
STAGES = 4


def configs(problem: Attention, facts: Card) -> tuple[int, ...]:
    return (3,) if problem.fits and problem.width <= 128 and not problem.half_pv else ()


def _shared(groups: int, problem: Attention) -> int:
    return 2 * (STAGES * BLOCK + 64 * groups) * problem.width + 8192  # the codes, then the notes and barriers


def source(groups: int, problem: Attention) -> str:
    return nvrtc.source(
        PARAMS,
        *("attention/common.cuh", "attention/softmax.cuh", "attention/attention_hopper.cu"),
        prelude=wgmma_wrapper("wgmma_scores", BLOCK, "s8") + uint8_wgmma_wrapper("wgmma_values", problem.width),
        OUT=FLOAT_NAMES[problem.dtype],
        WIDTH=problem.width,
        MASKED=problem.masked,
        GROUPS=groups,
        STAGES=STAGES,
        SHARED_BYTES=_shared(groups, problem),
    )


def build(groups: int, problem: Attention, device: torch.device) -> Launch:
    batch, heads, kv_heads, queries, keys, _ = problem[:6]
    text, width, rows, consumers = source(groups, problem), problem.width, 64 * groups, 128 * groups
    jobs = batch * heads * -(-queries // rows)
    blocks = min(jobs, card(device).processors)
    cut = blocks + jobs % blocks if jobs % blocks else 0  # a share is at least a job, so no job has three parts
    schedule = jobs - cut, *divmod(cut * padded(keys) // BLOCK, blocks)
    function = driver.Function(
        text, "w8a8_attention_hopper", device, consumers + 128, _shared(groups, problem), overlap=True
    )
    start = function.bind(blocks, PARAMS)
    new_handed = allocator((blocks if cut else 1, width // 2 + 6, consumers), torch.float32, device)
    q_rows, k_rows = batch * heads * padded(queries), batch * kv_heads * padded(keys)

    def describe(address: int, pitch: int, count: int, box: int) -> bytes:
        return driver.tensor_map(device.index, address, 1, (pitch, count), (pitch,), (pitch, box), pitch)

    def start_with_maps(q: int, k: int, v: int, *fields: object) -> None:
        maps, handed = (describe(q, width, q_rows, rows), describe(k, width, k_rows, BLOCK)), new_handed()
        start(*maps, describe(v, BLOCK, k_rows // BLOCK * width, width), *fields, handed.data_ptr(), *schedule)

    return after_prepare(problem, device, start_with_maps, flags=blocks * consumers // 32, unsigned_v=True)
