"""The few-token matmul for NVIDIA cards: `weight_only_cuda.cu`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime import driver, nvrtc
from ..runtime.device import Card
from ..runtime.memory import allocator, realigned
from ..runtime.nvrtc import HALF_NAMES
from ..runtime.obstacles import compiles_sparse
from ..runtime.params import Params
from ..runtime.table import Launch
from .packing import Layout
from .table import Matmul

TOKENS, CHANNELS, STEP = 16, 32, 128  # of a block, and the columns that one of its warps takes at a time
_RESIDENT_WARPS = 20  # on a multiprocessor, at 96 registers a thread
PARAMS = Params(
    ("const u8*", "x codes"),
    ("const void*", "scale"),
    ("const u8*", "zero meta"),
    ("const u16*", "bias"),
    ("u16*", "out"),
    ("i64", "x_stride"),  # in bytes
    ("int", "m n per_channel"),
)


def split_warps(layout: Layout, processors: int) -> int:
    """The warps of a block, which split K between them: as many as leave all blocks resident at once.

    Measured on an H100 only, where odd counts and a second wave of blocks were both slower.
    """
    blocks_each = -(-layout.n // (CHANNELS * processors))
    return min(max(_RESIDENT_WARPS // blocks_each // 2 * 2, 4), 16, -(-layout.k // STEP))


def configs(problem: Matmul, card: Card) -> list[int]:
    """It needs 16-bit input, a block's worth of channels, and rows that are whole loads."""
    layout = problem.layout
    shaped = layout.n >= CHANNELS and not layout.k % (STEP if layout.sparse else 32) and not layout.fp8
    has_mma = (
        (card.sm >= 80 and compiles_sparse()) if layout.sparse else card.sm >= 80 or problem.dtype is torch.float16
    )
    return [split_warps(layout, card.processors)] if shaped and has_mma and problem.dtype in HALF_NAMES else []


def source(warps: int, problem: Matmul) -> str:
    layout = problem.layout
    return nvrtc.source(
        PARAMS,
        "weight_only/weight_only_cuda.cu",
        HALF=HALF_NAMES[problem.dtype],
        BITS=layout.bits,
        GROUP=layout.group,
        SPARSE=layout.sparse,
        K=layout.k,
        ROW_BYTES=layout.row_bytes,
        GROUPS=layout.groups,
        GAIN=problem.gain,
        WARPS=warps,
        MIN_BLOCKS=_RESIDENT_WARPS // max(warps, 4),
    )


def build(warps: int, problem: Matmul, device: torch.device) -> Launch:
    m, n = problem.m, problem.layout.n
    function = driver.Function(
        source(warps, problem), "w8a8_weight_only", device, 32 * warps, warps * TOKENS * STEP * 2
    )
    start = function.bind(-(-m // TOKENS) * -(-n // CHANNELS), PARAMS)
    new_out = allocator((m, n), problem.dtype, device)

    def launch(
        x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        x_at, pitch, codes_at, meta_at = (
            x.data_ptr(),
            2 * x.stride(0),
            codes.data_ptr(),
            0 if meta is None else meta.data_ptr(),
        )
        if (x_at | pitch | codes_at | meta_at) & 15:
            return launch(realigned(x), realigned(codes), scale, zero, realigned(meta), bias)
        out = new_out()
        zero_at, bias_at = 0 if zero is None else zero.data_ptr(), 0 if bias is None else bias.data_ptr()
        start(
            x_at, codes_at, scale.data_ptr(), zero_at, meta_at, bias_at, out.data_ptr(), pitch, m, n, scale.numel() > 1
        )
        return out

    return launch
