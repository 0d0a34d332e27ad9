"""INT8 attention in Triton: the path of Radeon cards, and a candidate on others."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.memory import allocator
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .layout import Quantized
from .passes import TwoPasses
from .prepare_triton import BLOCK, INFINITY, MAGIC, TILE, build_prepare, channel_row, key_order, low_byte, whole_blocks
from .table import Attention

_FLOOR = tl.constexpr(-1e38)  # the peak of no keys at all. It is finite, so that differences are never NaN.


class Tile(NamedTuple):
    rows: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["heads", "group", "queries", "keys"])
def _attention_kernel(
    q: tl.tensor, q_scale: tl.tensor, k: tl.tensor, k_scale: tl.tensor, v: tl.tensor, v_scale: tl.tensor,
    v_mean: tl.tensor, bias: tl.tensor, v_sums: tl.tensor, out: tl.tensor,
    heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(queries, ROWS)
    index, top = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS
    q_row, k_row = index * whole_blocks(queries) + top, index // group * whole_blocks(keys)
    rows, places, channels = tl.arange(0, ROWS), tl.arange(0, TILE), tl.arange(0, WIDTH)
    q_tile = tl.load(q + q_row * WIDTH + (rows[:, None] * WIDTH + channels[None, :]))
    q_scales = tl.load(q_scale + q_row + rows)[:, None]
    order = places  # keys are read in the order that v has them
    if v_sums is not None:
        order = key_order(places)
        v_sums += k_row // TILE * WIDTH
    if bias is not None:
        bias += index // heads * whole_blocks(keys)
    k += k_row * WIDTH
    v += k_row * WIDTH
    k_scale += k_row // TILE * 4
    k_offsets = order[None, :] * WIDTH + channels[:, None]
    v_offsets = channel_row(channels)[None, :] * BLOCK + places[:, None]

    sums, total = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    level = tl.full((ROWS,), _FLOOR, tl.float32)
    for tile in range(tl.cdiv(keys, TILE)):
        scores = tl.dot(q_tile, tl.load(k + tile * (TILE * WIDTH) + k_offsets), out_dtype=tl.int32).to(tl.float32)
        if bias is not None:
            added = tl.load(bias + tile * TILE + order)
        else:
            added = tl.where(order + tile * TILE < keys, 0.0, -INFINITY)
        logits = tl.fma(scores * tl.load(k_scale + 4 * tile + order % 8 // 2)[None, :], q_scales, added[None, :])
        peak = tl.maximum(tl.max(logits, 1), _FLOOR)
        p = tl.exp2(logits - peak[:, None])
        raised = tl.maximum(level, peak)
        factor, weight = tl.exp2(level - raised), tl.exp2(peak - raised)
        level, total = raised, total * factor + tl.sum(p, 1) * weight
        v_tile = tl.load(v + (tile // 2 * (WIDTH * BLOCK) + tile % 2 * TILE) + v_offsets)
        if v_sums is not None:  # tl.dot has no unsigned bytes, so it gets p - 128, and the sums make up for that
            product = tl.broadcast_to(tl.load(v_sums + tile * WIDTH + channels)[None, :], (ROWS, WIDTH))
            product = tl.dot(low_byte(p * 255.0 + (MAGIC - 128.0)), v_tile, product, out_dtype=tl.int32)
            sums = sums * factor[:, None] + product.to(tl.float32) * weight[:, None]
        else:  # scaled up, so that small probabilities stay normal
            sums = tl.dot((p * (32768.0 * weight)[:, None]).to(tl.float16), v_tile, sums * factor[:, None])

    UNIT: tl.constexpr = 32768.0 if v_sums is None else 255.0
    y = sums / (tl.where(total == 0, 1.0, total) * UNIT)[:, None]
    own = index // group * WIDTH + channels[None, :]
    y = y * tl.load(v_scale + own) + tl.load(v_mean + own)
    out += ((index // heads * queries + top + rows[:, None]) * heads + index % heads) * HEAD_DIM + channels[None, :]
    tl.store(out, y.to(out.dtype.element_ty), (top + rows[:, None] < queries) & (channels[None, :] < HEAD_DIM))


# By width. None has been timed. They are the largest that Triton 3.8 keeps in registers: the last also with a mask.
_NVIDIA = {64: (Tile(128, 8, 2),), 128: (Tile(128, 8, 2),), 256: (Tile(32, 8, 1),)}
_RDNA3 = {64: (Tile(128, 8, 1), Tile(64, 4, 1)), 128: (Tile(32, 4, 1), Tile(32, 8, 1)), 256: (Tile(16, 8, 1),)}
_RDNA4 = _RDNA3 | {128: (Tile(128, 8, 1), Tile(64, 8, 1))}


def configs(problem: Attention, card: Card) -> tuple[Tile, ...]:
    tiles = _NVIDIA if card.sm else _RDNA3 if card.arch.startswith("gfx11") else _RDNA4
    spills = problem.masked and problem.width == 128 and not card.sm  # the first tile, with a mask's registers
    return tiles[problem.width][spills:] if problem.fits else ()


def build(tile: Tile, problem: Attention, device: torch.device) -> Launch:
    batch, heads, kv_heads, queries, keys, head_dim = problem[:6]
    prepare, grid = build_prepare(problem, device), (batch * heads * -(-queries // tile.rows),)
    options = {"ROWS": tile.rows, "num_warps": tile.warps, "num_stages": tile.stages}
    start = launcher(_attention_kernel, HEAD_DIM=head_dim, WIDTH=problem.width, **options)
    new_out = allocator((batch, queries, heads, head_dim), problem.dtype, device)

    def attend(prepared: tuple[Quantized, Tensor]) -> Tensor:
        (quantized, v_sums), out = prepared, new_out()
        start(device, grid, *quantized, v_sums, out, heads, heads // kv_heads, queries, keys)
        return out.transpose(1, 2)

    return TwoPasses(prepare, attend)
