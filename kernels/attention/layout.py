"""What the pre-pass leaves for an attention kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.memory import allocator

TILE = 64  # keys that share four scales
BLOCK = 128  # queries and keys are padded with zeros to a multiple of this
WIDEST = 256  # beyond it a score could pass 2^22, and the kernels read integers as floats
DROPPED = -9000.0  # an additive mask below this drops its key. Models write -1e4, -finfo.max or -inf.
TINY = 1e-30  # a peak below this counts as zero, so that its inverse is finite
SAMPLE = 256  # tokens of q and of k, from which their factors come
LEAST_PEAK = 0.25  # of a head's mean peak. It bounds the gain of a channel whose large values the sample has missed.
LOG2E = math.log2(math.e)


class Quantized(NamedTuple):
    """All contiguous. The base-2 logit of a query and a key is `q . k * q_scale * k_scale + bias`."""

    q: Tensor  # int8 [batch, heads, padded queries, width]
    q_scale: Tensor  # float32 [batch, heads, padded queries]
    k: Tensor  # int8 [batch, kv heads, padded keys, width]; zeros for a dropped key
    k_scale: Tensor  # float32 [batch, kv heads, padded keys / TILE, 4]; a key has scale `key % 8 // 2` of its tile
    # [batch, kv heads, padded keys / BLOCK, width, BLOCK], with its rows in `channel_order`.
    v: Tensor  # int8 with its keys in `key_order`, or float16 with them in plain order
    v_scale: Tensor  # float32 [batch, kv heads, width]; a value is `v * v_scale + v_mean`
    v_mean: Tensor
    bias: Tensor | None  # from `key_bias`


def width_of(head_dim: int) -> int:
    """The channels of the codes: a power of two, for the rotation."""
    return max(1 << (head_dim - 1).bit_length(), 64)


def padded(tokens: int) -> int:
    return -(-tokens // BLOCK) * BLOCK


def key_order(keys: int, device: torch.device) -> Tensor:
    """The key at each place of an INT8 v. In this order a thread's scores are already an operand of the next MMA."""
    place = torch.arange(keys, device=device)
    return place & ~14 | (place & 2) << 2 | (place & 12) >> 1


def channel_order(width: int, device: torch.device) -> Tensor:
    """The channel in each row of v. In this order a thread ends with eight neighbouring channels of the output."""
    row = torch.arange(width, device=device)
    return row & ~30 | (row & 6) << 2 | (row & 24) >> 2


def sampled_tokens(tokens: int, device: torch.device) -> Tensor:
    """Evenly from the first to the last. In a group of heads of q, the nth is taken from head `n % group`."""
    return torch.arange(SAMPLE, device=device) * (tokens - 1) // (SAMPLE - 1)


def key_bias(mask: Tensor | None, batch: int) -> Tensor | None:
    """A boolean or additive mask as float32 [batch, padded keys], in base 2. A dropped or padded key has -inf."""
    if mask is None:
        return None
    if mask.dtype is torch.bool:
        bias = mask.float().log()
    else:
        bias = torch.threshold(mask.float(), DROPPED, -math.inf) * LOG2E
    return pad(bias.expand(batch, -1), (0, -mask.shape[1] % BLOCK), value=-math.inf).contiguous()


def quantized_allocator(
    sizes: Sequence[int], half_pv: bool, device: torch.device
) -> Callable[[Tensor | None], Quantized]:
    """Makes a Quantized with only its bias filled, from a mask. `sizes` are the first six fields of a problem."""
    batch, heads, kv_heads, queries, keys, head_dim = sizes
    queries, keys, width = padded(queries), padded(keys), width_of(head_dim)
    parts = (
        allocator((batch, heads, queries, width), torch.int8, device),
        allocator((batch, heads, queries), torch.float32, device),
        allocator((batch, kv_heads, keys, width), torch.int8, device),
        allocator((batch, kv_heads, keys // TILE, 4), torch.float32, device),
        allocator((batch, kv_heads, keys // BLOCK, width, BLOCK), torch.float16 if half_pv else torch.int8, device),
        *[allocator((batch, kv_heads, width), torch.float32, device)] * 2,
    )
    return lambda mask: Quantized._make([*(new() for new in parts), key_bias(mask, batch)])
