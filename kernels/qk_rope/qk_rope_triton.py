"""RMSNorm and RoPE on queries and keys, in place and in one pass over memory."""

from __future__ import annotations

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.triton_launch import Launcher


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


def constants(q_heads: int, k_heads: int, head_dim: int, across_heads: bool) -> dict[str, int]:
    rows, columns = triton.next_power_of_2(max(q_heads, k_heads)), triton.next_power_of_2(head_dim)
    sizes = {"Q_HEADS": q_heads, "K_HEADS": k_heads, "D": head_dim, "ROWS": rows, "COLUMNS": columns}
    return sizes | {"ACROSS_HEADS": across_heads, "num_warps": min(max(rows * columns // 1024, 1), 8)}


@cache
def _launcher(q_heads: int, k_heads: int, head_dim: int, across_heads: bool) -> Launcher:
    return Launcher(_qk_rope_kernel, **constants(q_heads, k_heads, head_dim, across_heads))


def qk_rope(
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k: Tensor | None,
    k_weight: Tensor | None,
    k_eps: float,
    rotations: Tensor | None,
) -> None:
    """As `ops.qk_rope.qk_rope_ref`, for q and k whose heads are adjacent, and contiguous weights and matrices."""
    batch, tokens, heads, head_dim = q.shape
    k_strides = (0, 0) if k is None else k.stride()[:2]
    table_strides = (0, 0) if rotations is None else (rotations.stride(0) * (len(rotations) > 1), rotations.stride(1))
    _launcher(heads, 0 if k is None else k.shape[2], head_dim, q_weight.numel() != head_dim)(
        q.device,
        (batch * tokens * (1 if k is None else 2),),
        *(q, q_weight, q_eps, *q.stride()[:2]),
        *(k, k_weight, k_eps, *k_strides),
        *(rotations, *table_strides, tokens),
    )
