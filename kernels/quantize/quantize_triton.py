"""The per-token quantizer in Triton, for any card, dtype and width: one program for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Card
from ..runtime.table import Launch
from ..runtime.triton_launch import launcher
from .activations_triton import activate
from .prologue import ACTIVATIONS, CODE_LIMITS, NORMS, Prologue, headroom
from .table import Quantize

# A row up to this wide stays in registers. A wider one is read again, from cache, for each statistic it needs.
ONE_PASS_FEATURES = 16384
_LOOP_BLOCK = 4096  # also the largest rotation


@triton.jit
def _mix(v: tl.tensor, BLOCK: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Apply the 4x4 Hadamard matrix to values STEP apart."""
    v = tl.permute(tl.reshape(v, (BLOCK // (4 * STEP), 2, 2, STEP)), (0, 3, 1, 2))
    even, odd = tl.split(v)
    a, c = tl.split(even)
    b, d = tl.split(odd)
    half = 0.5 * ((a + b) + (c + d))
    v = tl.join(tl.join(half - d, half - b), tl.join(half - c, half - a))
    return tl.reshape(tl.permute(v, (0, 2, 3, 1)), (BLOCK,))


@triton.jit
def _read(
    x: tl.tensor, head: tl.tensor, columns: tl.tensor, K: tl.constexpr, HEAD: tl.constexpr, ACT: tl.constexpr
) -> tl.tensor:
    own = (columns >= HEAD) & (columns < K)
    v = tl.load(x + (columns - HEAD), own, 0.0).to(tl.float32)
    second = v
    if ACT >= 4:
        second = tl.load(x + (columns + K - 2 * HEAD), own, 0.0).to(tl.float32)
    v = activate(v, second, ACT)
    if HEAD:
        v = tl.where(own, v, tl.load(head + columns, columns < HEAD, 0.0).to(tl.float32))
    return v


@triton.jit
def _prepare(
    v: tl.tensor,
    columns: tl.tensor,
    mean: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    offset: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    ROTATION: tl.constexpr,
) -> tl.tensor:
    if NORM:
        v = tl.where(columns < K, (v - mean) * factor, 0.0)
    if scale is not None:
        v *= tl.load(scale + columns, columns < K, 0.0).to(tl.float32) + offset
    if shift is not None:
        v += tl.load(shift + columns, columns < K, 0.0).to(tl.float32)
    for digit in tl.static_range(6):
        if ROTATION >> (2 * digit) >= 4:
            v = _mix(v, BLOCK, 1 << (2 * digit))
    return v


@triton.jit
def _largest(v: tl.tensor) -> tl.tensor:
    """The bits of the largest magnitude. They order as the floats do, and a NaN wins, so it reaches the output."""
    return tl.max(v.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)


@triton.jit
def _write(
    codes: tl.tensor, v: tl.tensor, columns: tl.tensor, step: tl.tensor, K: tl.constexpr, LIMIT: tl.constexpr
) -> None:
    v *= 1.0 / step
    if LIMIT:
        v = tl.where(v > LIMIT, LIMIT, tl.where(v < -LIMIT, -LIMIT, v))
    if LIMIT == 127:
        v = (v + 12582912.0).to(tl.int32, bitcast=True)  # 1.5 * 2^23: rounds to even, the integer in the low byte
    tl.store(codes + columns, v.to(codes.dtype.element_ty), columns < K)


@triton.jit(do_not_specialize=["tokens_per_scale", "tokens_per_shift"])
def _quantize_kernel(
    x: tl.tensor,
    head: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    static_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    head_stride: tl.tensor,
    scale_stride: tl.tensor,
    shift_stride: tl.tensor,
    tokens_per_scale: tl.tensor,
    tokens_per_shift: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    K: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ACT: tl.constexpr,
    NORM: tl.constexpr,
    ROTATION: tl.constexpr,
    LIMIT: tl.constexpr,
    HEADROOM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    x += token * x_stride
    codes += token * K
    if HEAD:
        head += token * head_stride
    if scale is not None:
        scale += token // tokens_per_scale * scale_stride
    if shift is not None:
        shift += token // tokens_per_shift * shift_stride
    columns = tl.arange(0, BLOCK)
    first = _read(x, head, columns, K, HEAD, ACT)

    mean = 0.0
    factor = 1.0
    if NORM == 1:
        total = first
        for start in range(BLOCK, K, BLOCK):
            total += _read(x, head, start + columns, K, HEAD, ACT)
        mean = tl.sum(total, 0) / K
    if NORM:
        squares = tl.where(columns < K, (first - mean) * (first - mean), 0.0)
        for start in range(BLOCK, K, BLOCK):
            v = tl.where(start + columns < K, _read(x, head, start + columns, K, HEAD, ACT) - mean, 0.0)
            squares += v * v
        factor = tl.rsqrt(tl.sum(squares, 0) / K + eps)
    first = _prepare(first, columns, mean, factor, scale, shift, offset, K, BLOCK, NORM, ROTATION)

    step = HEADROOM
    if static_scale is not None:
        step = tl.load(static_scale)
    elif LIMIT:
        largest = _largest(first)
        for start in range(BLOCK, K, BLOCK):
            v = _read(x, head, start + columns, K, HEAD, ACT)
            v = _prepare(v, start + columns, mean, factor, scale, shift, offset, K, BLOCK, NORM, ROTATION)
            largest = tl.maximum(largest, _largest(v))
        step = largest.to(tl.float32, bitcast=True) / LIMIT
        step = tl.where(step < 1e-30, 1e-30, step)
    if LIMIT:
        tl.store(scales + token, step)

    _write(codes, first, columns, step, K, LIMIT)
    for start in range(BLOCK, K, BLOCK):
        v = _read(x, head, start + columns, K, HEAD, ACT)
        v = _prepare(v, start + columns, mean, factor, scale, shift, offset, K, BLOCK, NORM, ROTATION)
        _write(codes, v, start + columns, step, K, LIMIT)


def configs(problem: Quantize, card: Card) -> list[int]:
    """The features that a program holds at once."""
    k = problem.features
    if problem.rotation > _LOOP_BLOCK or (problem.codes is torch.float8_e4m3fn and not card.e4m3_units):
        return []
    return [max(triton.next_power_of_2(k), 16) if k <= ONE_PASS_FEATURES else _LOOP_BLOCK]


def build(block: int, problem: Quantize, device: torch.device) -> Launch:
    m, k = problem.tokens, problem.features
    start = launcher(
        _quantize_kernel,
        K=k,
        HEAD=problem.head,
        BLOCK=block,
        ACT=ACTIVATIONS[problem.act].code if problem.act else 0,
        NORM=NORMS[problem.norm],
        ROTATION=problem.rotation,
        LIMIT=int(CODE_LIMITS.get(problem.codes, 0)),
        HEADROOM=float(headroom(problem.rotation, problem.codes)),
        num_warps=min(max(block // 1024, 1), 16),
        num_stages=1,
    )

    def launch(x: Tensor, prologue: Prologue, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        _, _, eps, scale, shift, offset, head = prologue
        scale, shift = (None if rows is None else torch.atleast_2d(rows) for rows in (scale, shift))
        codes, scales = x.new_empty((m, k), dtype=problem.codes), x.new_empty(m, dtype=torch.float32)
        start(
            device,
            (m,),
            *(x, head, scale, shift, static_scale, codes, scales),
            *(0 if rows is None else rows.stride(0) for rows in (x, head, scale, shift)),
            *(m if rows is None else m // rows.shape[0] for rows in (scale, shift)),
            float(eps),
            float(offset),
        )
        return codes, scales

    return launch
