"""The activation quantizer of the block-scaled schemes. No scale spans a whole row, so a program takes one tile."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantize.activations_triton import activate
from ..quantize.prologue import ACTIVATIONS, PLAIN, SCALE_FLOOR, Prologue
from ..runtime.triton_launch import Launcher
from .ref import TILE_FLOOR

_ROWS = 32


@triton.jit(do_not_specialize=["m"])
def _block_quant_kernel(
    x: tl.tensor,
    head: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    head_width: tl.tensor,
    x_stride: tl.tensor,
    head_stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACT: tl.constexpr,
    TILED: tl.constexpr,
    FLOOR: tl.constexpr,
) -> None:
    blocks = tl.cdiv(k, BLOCK)
    block = tl.program_id(0) % blocks
    rows = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (rows < m)[:, None] & (columns < k)

    own = inside & (columns >= head_width)
    x += rows[:, None] * x_stride + (columns - head_width)
    v = tl.load(x, own, 0.0).to(tl.float32)
    second = v
    if ACT >= 4:
        second = tl.load(x + (k - head_width), own, 0.0).to(tl.float32)
    v = activate(v, second, ACT)
    if head is not None:
        v += tl.load(head + rows[:, None] * head_stride + columns, inside & (columns < head_width), 0.0).to(tl.float32)

    # Magnitudes order as their bits do, and a NaN wins, so it reaches the output.
    peak = tl.max(v.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    if TILED:
        peak = tl.maximum(peak, tl.max(peak, 0))
    step = peak.to(tl.float32, bitcast=True) * (1 / 128 if TILED else 1 / 127)
    step = tl.where(step < FLOOR, FLOOR, step)
    v *= (1.0 / step)[:, None]
    if TILED:
        v = tl.minimum(v, 127.0)
    rounded = (v + 12582912.0).to(tl.int32, bitcast=True)  # 1.5 * 2^23: rounds to even, the integer in the low byte
    tl.store(codes + rows[:, None] * k + columns, rounded.to(tl.int8), inside)
    tl.store(scales + block.to(tl.int64) * m + rows, step, rows < m)


@cache
def _launcher(block: int, tiled: bool, act: str | None) -> Launcher:
    return Launcher(
        _block_quant_kernel,
        ROWS=block if tiled else _ROWS,
        BLOCK=block,
        ACT=ACTIVATIONS[act].code if act else 0,
        TILED=tiled,
        FLOOR=TILE_FLOOR / 128 if tiled else SCALE_FLOOR,
        num_warps=8 if tiled else 4,
    )


def block_quant(x: Tensor, block: int = 128, tiled: bool = False, prologue: Prologue = PLAIN) -> tuple[Tensor, Tensor]:
    """As `block_quant_ref`, with `tiled` for saturating square tiles. The prologue has no norm, scale or shift."""
    head = prologue.head
    m, k = x.shape[0], prologue.features(x.shape[1])
    blocks = -(-k // block)
    codes = torch.empty(m, k, dtype=torch.int8, device=x.device)
    scales = torch.empty(blocks, m, dtype=torch.float32, device=x.device)
    if m:
        head_width, head_stride = (0, 0) if head is None else (head.shape[1], head.stride(0))
        _launcher(block, tiled, prologue.act)(
            x.device,
            (-(-m // (block if tiled else _ROWS)) * blocks,),
            *(x, head, codes, scales, m, k, head_width, x.stride(0), head_stride),
        )
    return codes, scales
