"""The pre-pass in Triton: the statistics of v, the factors, the codes, and the mending of v's mean."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.memory import allocator
from ..runtime.triton_launch import launcher
from . import layout
from .layout import LOG2E, Quantized, padded, quantized_allocator
from .table import Attention

TILE, BLOCK, TINY = tl.constexpr(layout.TILE), tl.constexpr(layout.BLOCK), tl.constexpr(layout.TINY)
SAMPLE, LEAST_PEAK = tl.constexpr(layout.SAMPLE), tl.constexpr(layout.LEAST_PEAK)
MAGIC = tl.constexpr(12582912.0)  # 1.5 * 2^23: adding it rounds to even, and leaves the integer in the low byte
INFINITY = tl.constexpr(float("inf"))
PARTS = tl.constexpr(32)  # the most programs that share a head of v


@triton.jit
def key_order(place: tl.tensor) -> tl.tensor:
    return (place & -15) | ((place & 2) << 2) | ((place & 12) >> 1)


@triton.jit
def channel_row(channel: tl.tensor) -> tl.tensor:
    """The row of v that holds a channel: the inverse of `channel_order`."""
    return (channel & -31) | ((channel & 6) << 2) | ((channel & 24) >> 2)


@triton.jit
def low_byte(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def whole_blocks(tokens: tl.tensor) -> tl.tensor:
    return (tokens + BLOCK - 1) // BLOCK * BLOCK


@triton.jit
def _inverse(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak > TINY, 1.0 / tl.maximum(peak, TINY), 0.0)


@triton.jit
def _read(
    x: tl.tensor, bias: tl.tensor, item: tl.tensor, rows: tl.tensor, tokens: tl.tensor, token_stride: tl.tensor,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some tokens of a head, and which of them are kept. The others read as zeros."""
    kept = rows < tokens
    if bias is not None:
        kept &= tl.load(bias + item * whole_blocks(tokens) + rows, kept, 0.0) != -INFINITY
    channels = tl.arange(0, WIDTH)[None, :]
    x += rows.to(tl.int64)[:, None] * token_stride + channels
    return tl.load(x, kept[:, None] & (channels < HEAD_DIM), 0.0).to(tl.float32), kept[:, None]


@triton.jit
def _no_range(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Sums, least and greatest values, and counts."""
    zeros = tl.zeros((ROWS, WIDTH), tl.float32)
    return zeros, zeros + INFINITY, zeros - INFINITY, tl.zeros((ROWS, 1), tl.float32)


@triton.jit
def _add(
    total: tl.tensor, least: tl.tensor, greatest: tl.tensor, count: tl.tensor, y: tl.tensor, kept: tl.tensor
) -> tl.tensor:
    least, greatest = tl.where(kept & (y < least), y, least), tl.where(kept & (y > greatest), y, greatest)
    return total + y, least, greatest, count + kept.to(tl.float32)  # only the sum takes a NaN


@triton.jit
def _mean_and_peak(total: tl.tensor, least: tl.tensor, greatest: tl.tensor, count: tl.tensor) -> tl.tensor:
    mean = tl.sum(total, 0) / tl.maximum(tl.sum(count), 1.0)
    return mean, tl.maximum(tl.maximum(tl.max(greatest, 0) - mean, mean - tl.min(least, 0)), 0.0)


@triton.jit(do_not_specialize=["heads", "tokens", "parts"])
def _attention_statistics_kernel(
    v: tl.tensor, bias: tl.tensor, statistics: tl.tensor,
    item_stride: tl.tensor, head_stride: tl.tensor, token_stride: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor, parts: tl.tensor,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """[head, part, 4, WIDTH]: a range for each part of the keys, so that no result depends on timing."""
    index = tl.program_id(0).to(tl.int64)
    item, head = index // parts // heads, index // parts % heads
    v += item * item_stride + head * head_stride
    total, least, greatest, count = _no_range(ROWS, WIDTH)
    for start in range(tl.program_id(0) % parts * ROWS, tokens, parts * ROWS):
        y, kept = _read(v, bias, item, start + tl.arange(0, ROWS), tokens, token_stride, HEAD_DIM, WIDTH)
        total, least, greatest, count = _add(total, least, greatest, count, y, kept)
    statistics += index * 4 * WIDTH + tl.arange(0, WIDTH)
    tl.store(statistics, tl.sum(total, 0))
    tl.store(statistics + WIDTH, tl.min(least, 0))
    tl.store(statistics + 2 * WIDTH, tl.max(greatest, 0))
    tl.store(statistics + 3 * WIDTH, tl.sum(count) + tl.zeros((WIDTH,), tl.float32))


@triton.jit(do_not_specialize=["kv_heads", "group", "queries", "keys", "parts"])
def _attention_factors_kernel(
    q: tl.tensor, k: tl.tensor, bias: tl.tensor, statistics: tl.tensor,
    factors: tl.tensor, v_scale: tl.tensor, v_mean: tl.tensor,
    q_item_stride: tl.tensor, q_head_stride: tl.tensor, q_token_stride: tl.tensor,
    k_item_stride: tl.tensor, k_head_stride: tl.tensor, k_token_stride: tl.tensor,
    scale: tl.tensor, kv_heads: tl.tensor, group: tl.tensor, queries: tl.tensor, keys: tl.tensor, parts: tl.tensor,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """[kv head, 7, WIDTH]: what to subtract from and to multiply q, k and v by, and a code's share of v's mean."""
    index, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    item, head = index // kv_heads, index % kv_heads
    q += item * q_item_stride + head * group * q_head_stride
    k += item * k_item_stride + head * k_head_stride
    total, least, greatest, count = _no_range(ROWS, WIDTH)
    q_peaks = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, SAMPLE, ROWS):
        n = start + tl.arange(0, ROWS).to(tl.int64)
        own, rows = q + (n % group * q_head_stride)[:, None], n * (queries - 1) // (SAMPLE - 1)
        y, kept = _read(own, None, item, rows, queries, q_token_stride, HEAD_DIM, WIDTH)
        q_peaks = tl.where(tl.abs(y) > q_peaks, tl.abs(y), q_peaks)
        y, kept = _read(k, bias, item, n * (keys - 1) // (SAMPLE - 1), keys, k_token_stride, HEAD_DIM, WIDTH)
        total, least, greatest, count = _add(total, least, greatest, count, y, kept)
    k_mean, k_peak = _mean_and_peak(total, least, greatest, count)
    q_peak = tl.max(q_peaks, 0)
    q_least, k_least = tl.sum(q_peak) * (LEAST_PEAK / HEAD_DIM), tl.sum(k_peak) * (LEAST_PEAK / HEAD_DIM)
    gain = tl.sqrt(tl.maximum(k_peak, k_least)) / tl.sqrt(tl.maximum(q_peak, q_least))
    odd = channels & (channels >> 1)
    for shift in tl.static_range(3):
        odd ^= odd >> (4 >> shift)
    gain = tl.where(tl.minimum(q_least, k_least) > TINY, gain, 1.0) * (1 - 2 * (odd & 1))  # with the rotation's sign

    part = tl.arange(0, PARTS)[:, None]
    statistics += (index * parts + part) * 4 * WIDTH
    counts = tl.load(statistics + 3 * WIDTH, part < parts, 0.0)
    statistics += channels[None, :]
    mean, v_peak = _mean_and_peak(
        tl.load(statistics, part < parts, 0.0),
        tl.load(statistics + WIDTH, part < parts, INFINITY),
        tl.load(statistics + 2 * WIDTH, part < parts, -INFINITY),
        counts,
    )
    factors += index * 7 * WIDTH + channels
    tl.store(factors, tl.zeros((WIDTH,), tl.float32))
    tl.store(factors + WIDTH, gain * scale)
    tl.store(factors + 2 * WIDTH, k_mean)
    tl.store(factors + 3 * WIDTH, 1.0 / gain)
    tl.store(factors + 4 * WIDTH, mean)
    tl.store(factors + 5 * WIDTH, 127.0 * _inverse(v_peak))
    tl.store(factors + 6 * WIDTH, v_peak / 127.0 / tl.maximum(tl.sum(counts), 1.0))
    tl.store(v_scale + index * WIDTH + channels, v_peak / 127.0)
    tl.store(v_mean + index * WIDTH + channels, mean)


@triton.jit
def _butterfly(x: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    first, second = tl.split(tl.permute(tl.reshape(x, (ROWS * WIDTH // (2 * STEP), 2, STEP)), (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(first + second, first - second), (0, 2, 1)), (ROWS, WIDTH))


@triton.jit(do_not_specialize=["heads", "tokens", "group"])
def _attention_codes_kernel(
    x: tl.tensor, bias: tl.tensor, factors: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    item_stride: tl.tensor, head_stride: tl.tensor, token_stride: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor, group: tl.tensor,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KIND: tl.constexpr,
) -> None:  # fmt: skip
    """For q, k or v as KIND is 0, 1 or 2. A program takes a tile of v, or sets of the 16 keys that share a scale."""
    programs = whole_blocks(tokens) // ROWS
    index, own = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    places, channels = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    if KIND < 2:
        sets = own * (ROWS // 16) + places // 16
        rows = sets // 4 * TILE + sets % 4 * 2 + places % 16 // 2 * 8 + places % 2
    elif codes.dtype.element_ty == tl.int8:
        rows = own * TILE + key_order(places)
    else:
        rows = own * TILE + places
    x += index // heads * item_stride + index % heads * head_stride
    y, kept = _read(x, bias, index // heads, rows, tokens, token_stride, HEAD_DIM, WIDTH)
    factors += (index // group * 7 + 2 * KIND) * WIDTH + channels
    y = tl.where(kept, y - tl.load(factors), 0.0) * tl.load(factors + WIDTH)
    codes += index * whole_blocks(tokens) * WIDTH
    if KIND == 2:
        codes += own // 2 * (WIDTH * BLOCK) + own % 2 * TILE + channel_row(channels) * BLOCK + places[:, None]
        if codes.dtype.element_ty == tl.int8:
            rounded = low_byte(y + MAGIC)
            tl.store(codes, rounded)
            tl.store(
                scales + (index * programs + own) * WIDTH + channels, 128 * tl.sum(rounded.to(tl.int32), 0)[None, :]
            )
        else:
            tl.store(codes, y.to(tl.float16))
    else:
        for bit in tl.static_range(8):
            if (1 << bit) < WIDTH:
                y = _butterfly(y, ROWS, WIDTH, 1 << bit)
        peak = tl.max(y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # as bits, so that a NaN wins
        if KIND == 1:
            peak = tl.max(tl.reshape(peak, (ROWS // 16, 16)), 1)
            peak = tl.reshape(tl.broadcast_to(peak[:, None], (ROWS // 16, 16)), (ROWS,)).to(tl.float32, bitcast=True)
            tl.store(scales + index * whole_blocks(tokens) // 16 + sets, peak / 127.0, places % 16 == 0)
        else:
            peak = peak.to(tl.float32, bitcast=True)
            tl.store(scales + index * whole_blocks(tokens) + rows, peak / 127.0)
        y *= (127.0 * _inverse(peak))[:, None]
        tl.store(codes + rows.to(tl.int64)[:, None] * WIDTH + channels, low_byte(y + MAGIC))


@triton.jit(do_not_specialize=["tiles"])
def _attention_means_kernel(
    v_sums: tl.tensor, factors: tl.tensor, v_mean: tl.tensor, tiles: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Takes the mean of v's codes off the mean of v."""
    index, rows, channels = tl.program_id(0).to(tl.int64), tl.arange(0, 16)[:, None], tl.arange(0, WIDTH)
    v_sums += (index * tiles + rows) * WIDTH + channels[None, :]
    sums = tl.zeros((16, WIDTH), tl.int32)
    for start in range(0, tiles, 16):
        sums += tl.load(v_sums + start * WIDTH, rows + start < tiles, 0) >> 7
    factors += index * 7 * WIDTH + channels
    mean = tl.load(factors + 4 * WIDTH) - tl.sum(sums, 0) * tl.load(factors + 6 * WIDTH)
    tl.store(v_mean + index * WIDTH + channels, mean)


def build_prepare(problem: Attention, device: torch.device) -> Callable[..., tuple[Quantized, Tensor | None]]:
    """As `prepare_ref`. For an INT8 v it also gives 128 times each tile's sums: [batch, kv heads, tiles, width]."""
    batch, heads, kv_heads, queries, keys, head_dim = sizes = problem[:6]
    width, parts, group = problem.width, min(-(-keys // 256), PARTS.value), heads // kv_heads
    shape, rows = {"HEAD_DIM": head_dim, "WIDTH": width, "num_warps": 8}, (4096 // width, 4096 // width, layout.TILE)
    gather = launcher(_attention_statistics_kernel, ROWS=rows[0], **shape)
    balance = launcher(_attention_factors_kernel, ROWS=rows[0], **shape)
    mend = launcher(_attention_means_kernel, WIDTH=width, num_warps=4)
    rounders = [launcher(_attention_codes_kernel, ROWS=rows[kind], KIND=kind, **shape) for kind in range(3)]
    new_quantized = quantized_allocator(sizes, problem.half_pv, device)
    new_statistics = allocator((batch, kv_heads, parts, 4, width), torch.float32, device)
    new_factors = allocator((batch, kv_heads, 7, width), torch.float32, device)
    new_sums = allocator((batch, kv_heads, padded(keys) // layout.TILE, width), torch.int32, device)

    def prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Quantized, Tensor | None]:
        q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
        to, factors, v_sums = new_quantized(mask), new_factors(), None if problem.half_pv else new_sums()
        inputs, statistics = ((q, None), (k, to.bias), (v, to.bias)), new_statistics()
        gather(device, (batch * kv_heads * parts,), v, to.bias, statistics, *v.stride()[:3], kv_heads, keys, parts)
        tensors = q, k, to.bias, statistics, factors, to.v_scale, to.v_mean
        numbers = *q.stride()[:3], *k.stride()[:3], scale * LOG2E / width, kv_heads, group, queries, keys, parts
        balance(device, (batch * kv_heads,), *tensors, *numbers)
        outputs = (to.q, to.q_scale, group), (to.k, to.k_scale, 1), (to.v, v_sums, 1)
        for start, (x, bias), step, (codes, scales, sharing) in zip(rounders, inputs, rows, outputs, strict=True):
            grid = (batch * x.shape[1] * padded(x.shape[2]) // step,)
            start(device, grid, x, bias, factors, codes, scales, *x.stride()[:3], *x.shape[1:3], sharing)
        if v_sums is not None:
            mend(device, (batch * kv_heads,), v_sums, factors, to.v_mean, v_sums.shape[2])
        return to, v_sums

    return prepare
