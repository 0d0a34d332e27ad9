"""Triton device code that turns a tile of any weight-only format (see `packing.py`) into floats, in registers.

Packed codes become fp16 by having their bits moved into place, two to a 32-bit register. Nothing here is specific to
one maker's cards.
"""

import triton
import triton.language as tl


@triton.jit
def _load(
    rows: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, TOTAL: tl.constexpr, PAST: tl.constexpr = 0
) -> tl.tensor:
    """Items [start, start + COUNT) of rows that hold TOTAL, and PAST past their end."""
    at = (start + tl.arange(0, COUNT))[None, :]
    if TOTAL % COUNT == 0:
        return tl.load(rows + at)
    else:
        return tl.load(rows + at, mask=at < TOTAL, other=PAST)


@triton.jit
def _fields(words: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    """Uint32 [R, W] -> [R, W * COUNT]: each word's COUNT fields, STRIDE bits apart, moved to bit AT and not masked."""
    shift = (tl.arange(0, COUNT) * STRIDE - AT)[None, None, :]
    moved = (words[:, :, None] >> tl.maximum(shift, 0)) << tl.maximum(-shift, 0)
    return tl.reshape(moved, (words.shape[0], words.shape[1] * COUNT))


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    """Uint32 [R, C / 2] -> the [R, C] fp16 values in its halves."""
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return tl.reshape(halves, (pairs.shape[0], pairs.shape[1] * 2)).to(tl.float16, bitcast=True)


@triton.jit
def _per_column(
    table: tl.tensor, channels: tl.tensor, step: tl.tensor, GROUP: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Float32 [R, BLOCK_K] from a table that has one entry for each GROUP columns."""
    R: tl.constexpr = channels.shape[0]
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    RUN: tl.constexpr = GROUP if GROUP < BLOCK_K else BLOCK_K  # before Triton 3.6, `min` gives no constexpr
    entries = _load(table + channels * GROUPS, step * BLOCK_K // GROUP, BLOCK_K // RUN, GROUPS).to(tl.float32)
    return tl.reshape(tl.broadcast_to(entries[:, :, None], (R, BLOCK_K // RUN, RUN)), (R, BLOCK_K))


@triton.jit
def _values(
    codes: tl.tensor, channels: tl.tensor, step: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """The numbers that a step's COUNT codes stand for, exactly, as fp16 [R, COUNT]. INT4 has its zero at 8 here."""
    if BITS == 8:
        return _load(codes + channels * WIDTH, step * COUNT, COUNT, WIDTH).to(tl.float16)
    else:
        OCTETS: tl.constexpr = (WIDTH + 127) // 128 * 16
        start = step * (COUNT // 8)
        words = codes.to(tl.pointer_type(tl.uint32)) + channels * (OCTETS * BITS // 4)
        nibbles = _load(words, start, COUNT // 8, OCTETS)
        if BITS == 4:
            # The last place of 1024 is worth 1, so an integer written into its mantissa is added to it.
            return _halves(_fields(nibbles, 4, 4, 0) & 0x000F000F | 0x64006400) - 1032
        else:
            # The fields go where fp16 has its own, which leaves only the exponent's bias to put right.
            pairs = _fields(nibbles, 4, 4, 8) & 0x0F000F00
            for plane in tl.static_range(BITS - 4):
                bits = _load(codes + channels * (OCTETS * BITS) + (4 + plane) * OCTETS, start, COUNT // 8, OCTETS)
                # The product repeats the odd columns' bits 16 places above the even columns'.
                pairs |= _fields(bits.to(tl.uint32) * 0x8001, 4, 2, 15 - 3 * plane) & (0x80008000 >> 3 * plane)
            return _halves(pairs) * (2**12 if BITS == 6 else 2**14)


@triton.jit
def _expand(kept: tl.tensor, meta: tl.tensor) -> tl.tensor:
    """The kept half of a 2:4 tile, fp16 [R, C / 2], and its positions [R, C / 8] -> [R, C]."""
    R: tl.constexpr = kept.shape[0]
    QUADS: tl.constexpr = kept.shape[1] // 2
    first, second = tl.split(tl.reshape(kept.to(tl.uint16, bitcast=True), (R, QUADS, 2)))
    positions = _fields(meta.to(tl.uint32), 2, 4, 0)
    quads = first.to(tl.uint64) << (positions << 4 & 48) | second.to(tl.uint64) << (positions << 2 & 48)
    return _halves(tl.reshape(tl.join(quads.to(tl.uint32), (quads >> 32).to(tl.uint32)), (R, QUADS * 2)))


@triton.jit
def weight_tile(
    codes: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    meta: tl.tensor,
    channels: tl.tensor,
    step: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Columns [step * BLOCK_K, (step + 1) * BLOCK_K) of the rows `channels`, int64 [R, 1], without any rounding.

    A group's scale is applied; a channel's is left to the caller. Columns past K are finite.
    """
    if meta is None:
        tile = _values(codes, channels, step, BITS, K, BLOCK_K)
    else:
        positions = _load(meta + channels * (K // 8), step * (BLOCK_K // 8), BLOCK_K // 8, K // 8, 0x44)
        tile = _expand(_values(codes, channels, step, BITS, K // 2, BLOCK_K // 2), positions)
    if zero is not None:
        if GROUP:
            tile -= _per_column(zero, channels, step, GROUP, K, BLOCK_K) - 8
        else:
            tile -= tl.load(zero + channels).to(tl.float16) - 8
    if GROUP:
        tile *= _per_column(scale, channels, step, GROUP, K, BLOCK_K)
    return tile
