"""RMSNorm and RoPE on queries and keys, in place and in one pass over memory."""

from __future__ import annotations

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launcher


@triton.jit
def _load_heads(
    x_ptr: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, inside = head * D + column, (head < HEADS) & (column < D)
    return tl.load(x_ptr + offsets, inside, 0.0), offsets, inside


@triton.jit
def _normalize(
    x: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
) -> tl.tensor:
    x = x.to(tl.float32)
    if ACROSS_HEADS:
        weight = tl.load(weight_ptr + offsets, inside, 0.0)
        factor = tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / (HEADS * D) + eps)
    else:
        column = tl.arange(0, x.shape[1])[None, :]
        weight = tl.load(weight_ptr + column, column < D, 0.0)
        factor = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
    return x * factor * weight.to(tl.float32)


@triton.jit
def _rotate(x: tl.tensor, matrices: tl.tensor) -> tl.tensor:
    """x [heads, D] and matrices [D / 2, 2, 2]: each adjacent pair of x is multiplied by its matrix."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    on_even, on_odd = tl.split(matrices)
    return tl.reshape(on_even[None] * even[:, :, None] + on_odd[None] * odd[:, :, None], x.shape)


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
    Q_ROWS: tl.constexpr,
    K_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # One program a token, so that its rotations are read once for all heads. Every load precedes the first store.
    item, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    q_ptr += item * q_item_stride + token * q_token_stride
    q, q_offsets, q_inside = _load_heads(q_ptr, Q_HEADS, D, Q_ROWS, COLUMNS)
    if K_HEADS:
        k_ptr += item * k_item_stride + token * k_token_stride
        k, k_offsets, k_inside = _load_heads(k_ptr, K_HEADS, D, K_ROWS, COLUMNS)
    if table_ptr is not None:
        entry = tl.arange(0, 2 * COLUMNS)
        entries = tl.load(table_ptr + item * table_item_stride + token * table_token_stride + entry, entry < 2 * D, 0.0)
        matrices = tl.reshape(entries.to(tl.float32), (COLUMNS // 2, 2, 2))

    q = _normalize(q, q_weight_ptr, q_eps, q_offsets, q_inside, Q_HEADS, D, ACROSS_HEADS)
    if table_ptr is not None:
        q = _rotate(q, matrices)
    tl.store(q_ptr + q_offsets, q.to(q_ptr.dtype.element_ty), q_inside)
    if K_HEADS:
        k = _normalize(k, k_weight_ptr, k_eps, k_offsets, k_inside, K_HEADS, D, ACROSS_HEADS)
        if table_ptr is not None:
            k = _rotate(k, matrices)
        tl.store(k_ptr + k_offsets, k.to(k_ptr.dtype.element_ty), k_inside)


def constants(q_heads: int, k_heads: int, head_dim: int, across_heads: bool) -> dict[str, int]:
    q_rows, k_rows, columns = (triton.next_power_of_2(max(size, 1)) for size in (q_heads, k_heads, head_dim))
    sizes = {"Q_HEADS": q_heads, "K_HEADS": k_heads, "D": head_dim, "Q_ROWS": q_rows, "K_ROWS": k_rows}
    warps = min(max(max(q_rows, k_rows) * columns // 1024, 1), 8)
    return sizes | {"COLUMNS": columns, "ACROSS_HEADS": across_heads, "num_warps": warps}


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
        (batch * tokens,),
        *(q, q_weight, q_eps, *q.stride()[:2]),
        *(k, k_weight, k_eps, *k_strides),
        *(rotations, *table_strides, tokens),
    )
