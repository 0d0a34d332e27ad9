"""RMSNorm and RoPE on queries and keys, in place and in one pass over memory."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .table import QkRope


@triton.jit
def _one_token(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    table_ptr: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, inside = head * D + column, (head < HEADS) & (column < D)
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    if table_ptr is not None:
        entry = tl.arange(0, 2 * COLUMNS)
        entries = tl.load(table_ptr + entry, entry < 2 * D, 0.0)

    # The weight is loaded in x's shape either way; as one row it would get another register layout.
    weight = tl.load(weight_ptr + (offsets if ACROSS_HEADS else tl.broadcast_to(column, x.shape)), inside, 0.0)
    if ACROSS_HEADS:
        x *= tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / (HEADS * D) + eps)
    else:
        x *= tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
    x *= weight.to(tl.float32)

    if table_ptr is not None:
        on_even, on_odd = tl.split(tl.reshape(entries.to(tl.float32), (1, COLUMNS // 2, 2, 2)))
        even, odd = tl.split(tl.reshape(x, (ROWS, COLUMNS // 2, 1, 2)))
        x = tl.reshape(on_even * even + on_odd * odd, (ROWS, COLUMNS))
    tl.store(x_ptr + offsets, x.to(x_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def _qk_rope_kernel(
    q_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    q_eps: tl.tensor,
    q_item_stride: tl.tensor,
    q_token_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    k_eps: tl.tensor,
    k_item_stride: tl.tensor,
    k_token_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_item_stride: tl.tensor,
    table_token_stride: tl.tensor,
    tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    D: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # One program takes all heads of one token of q or of k, so that its rotations are read once for all of them.
    position = tl.program_id(0) // 2 if K_HEADS else tl.program_id(0)
    item, token = (position // tokens).to(tl.int64), (position % tokens).to(tl.int64)
    if table_ptr is not None:
        table_ptr += item * table_item_stride + token * table_token_stride
    # Two calls, because Triton 3.6 cannot compile a choice between two pointers for AMD cards.
    if K_HEADS:
        if tl.program_id(0) % 2 == 1:
            k_row = k_ptr + item * k_item_stride + token * k_token_stride
            _one_token(k_row, k_weight_ptr, k_eps, table_ptr, K_HEADS, D, ACROSS_HEADS, ROWS, COLUMNS)
            return
    q_row = q_ptr + item * q_item_stride + token * q_token_stride
    _one_token(q_row, q_weight_ptr, q_eps, table_ptr, Q_HEADS, D, ACROSS_HEADS, ROWS, COLUMNS)


def configs(problem: QkRope, card: Card) -> list[tuple[int, int]]:
    """The rows and columns of the tile that holds a token."""
    return [(triton.next_power_of_2(max(problem.q_heads, problem.k_heads)), triton.next_power_of_2(problem.head_dim))]


def build(tile: tuple[int, int], problem: QkRope, device: torch.device) -> Launch:
    start = launcher(
        _qk_rope_kernel,
        Q_HEADS=problem.q_heads,
        K_HEADS=problem.k_heads,
        D=problem.head_dim,
        ACROSS_HEADS=problem.across_heads,
        ROWS=tile[0],
        COLUMNS=tile[1],
        num_warps=min(max(tile[0] * tile[1] // 1024, 1), 8),
    )
    grid = (problem.batch * problem.tokens * (2 if problem.k_heads else 1),)

    def launch(
        q: Tensor,
        q_weight: Tensor,
        q_eps: float,
        k: Tensor | None,
        k_weight: Tensor | None,
        k_eps: float,
        rotations: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        k_strides = (0, 0) if k is None else k.stride()[:2]
        table_strides = (
            (0, 0) if rotations is None else (rotations.stride(0) * (len(rotations) > 1), rotations.stride(1))
        )
        start(
            device,
            grid,
            q,
            q_weight,
            q_eps,
            *q.stride()[:2],
            k,
            k_weight,
            k_eps,
            *k_strides,
            rotations,
            *table_strides,
            problem.tokens,
        )
        return q, k

    return launch
