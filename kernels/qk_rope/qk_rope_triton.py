"""RMSNorm and RoPE on queries and keys, in one pass over memory."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .ref import Operand
from .table import QkRope


@triton.jit(do_not_specialize=["tokens"])
def _qk_rope_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    x_item: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    out_item: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.tensor,
    table_ptr: tl.tensor,
    table_item: tl.tensor,
    table_token: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    HALVES: tl.constexpr,
    TABLE_BY_HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # One program takes all heads of one token, so that its rotations are read once for all of them.
    item, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    head, place = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    if HALVES:  # each half of the head fills half of the tile
        column, inside = place // (COLUMNS // 2) * (D // 2) + place % (COLUMNS // 2), place % (COLUMNS // 2) < D // 2
    else:
        column, inside = place, place < D
    inside &= head < HEADS
    x = tl.load(x_ptr + item * x_item + token * x_token + head.to(tl.int64) * x_head + column, inside, 0.0)
    x = x.to(tl.float32)
    if table_ptr is not None:
        table_ptr += item * table_item + token * table_token
        entry = tl.arange(0, 2 * COLUMNS)[None, :]
        if TABLE_BY_HEAD:
            entries = tl.load(table_ptr + head * 2 * D + entry, (entry < 2 * D) & (head < HEADS), 0.0)
        else:
            entries = tl.load(table_ptr + entry, entry < 2 * D, 0.0)

    if weight_ptr is not None:
        # The weight is loaded in x's shape either way; as one row it would get another register layout.
        offsets = head * D + column if ACROSS_HEADS else tl.broadcast_to(column, x.shape)
        weight = tl.load(weight_ptr + offsets, inside, 0.0)
        if ACROSS_HEADS:
            x *= tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / (HEADS * D) + eps)
        else:
            x *= tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        x *= weight.to(tl.float32)

    if table_ptr is not None:
        if HALVES:
            x = tl.permute(tl.reshape(x, (ROWS, 2, COLUMNS // 2)), (0, 2, 1))
        first, second = tl.split(tl.reshape(x, (ROWS, COLUMNS // 2, 1, 2)))
        matrices = tl.reshape(entries.to(tl.float32), (ROWS if TABLE_BY_HEAD else 1, COLUMNS // 2, 2, 2))
        on_first, on_second = tl.split(matrices)
        turned = on_first * first + on_second * second
        if HALVES:
            turned = tl.permute(turned, (0, 2, 1))
        x = tl.reshape(turned, (ROWS, COLUMNS))
    out_ptr += item * out_item + token * out_token
    tl.store(out_ptr + head.to(tl.int64) * out_head + column, x.to(out_ptr.dtype.element_ty), inside)


def configs(problem: QkRope, card: Card) -> list[int]:
    """The columns of the tile that holds a token."""
    return [triton.next_power_of_2(problem.head_dim)]


def build(columns: int, problem: QkRope, device: torch.device) -> Launch:
    def for_heads(heads: int) -> Launch:
        rows = triton.next_power_of_2(heads)
        return launcher(
            _qk_rope_kernel,
            HEADS=heads,
            D=problem.head_dim,
            ACROSS_HEADS=problem.across_heads,
            HALVES=problem.halves,
            TABLE_BY_HEAD=problem.table_by_head,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=min(max(rows * columns // 1024, 1), 8),
        )

    starts = [for_heads(heads) for heads in (problem.q_heads, problem.k_heads) if heads]
    grid = (problem.batch * problem.tokens,)

    def launch(q: Operand, k: Operand | None, rotations: Tensor | None) -> tuple[Tensor, Tensor | None]:
        steps = (0, 0) if rotations is None else (rotations.stride(0) * (len(rotations) > 1), rotations.stride(1))
        for start, own in zip(starts, (q,) if k is None else (q, k), strict=True):
            start(device, grid, *own, *own[0].stride()[:3], *own[3].stride()[:3], rotations, *steps, problem.tokens)
        return q[3], k and k[3]

    return launch
