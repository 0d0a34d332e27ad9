"""The activation quantizer of the block-scaled schemes. No scale spans a whole row, so a program takes one tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantize.activations_triton import activate
from ..quantize.prologue import ACTIVATIONS, SCALE_FLOOR, Prologue
from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .ref import TILE_FLOOR
from .table import BLOCKS, BlockQuantize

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


def configs(problem: BlockQuantize, card: Card) -> list[int]:
    """The rows that a program takes."""
    return [problem.block if problem.tiled else _ROWS] if problem.block in BLOCKS else []


def build(rows: int, problem: BlockQuantize, device: torch.device) -> Launch:
    m, width, _, act, head_width, block, tiled = problem
    k = Prologue(act).features(width) + head_width
    blocks = -(-k // block)
    start = launcher(
        _block_quant_kernel,
        ROWS=rows,
        BLOCK=block,
        ACT=ACTIVATIONS[act].code if act else 0,
        TILED=tiled,
        FLOOR=TILE_FLOOR / 128 if tiled else SCALE_FLOOR,
        num_warps=8 if tiled else 4,
    )

    def launch(x: Tensor, prologue: Prologue, _: None) -> tuple[Tensor, Tensor]:
        head = prologue.head
        codes, scales = x.new_empty((m, k), dtype=torch.int8), x.new_empty((blocks, m), dtype=torch.float32)
        strides = x.stride(0), 0 if head is None else head.stride(0)
        start(device, (-(-m // rows) * blocks,), x, head, codes, scales, m, k, head_width, *strides)
        return codes, scales

    return launch
