"""INT8 attention in plain torch, with the kernels' own rounding.

1. The means of k and v over the keys are subtracted. Softmax ignores the first, and the second is added back.
2. Each channel of q and k is balanced to equal peaks, and both are rotated by a signed Hadamard matrix. Any mean of k
   and any balance leave the true result as it is, so they come from a sample of the tokens.
3. q is rounded with a scale for each token, k with four for each tile, and v with one for each channel.
4. The mean of v's rounding errors is taken out. Inputs of 16 bits lie on a grid of their own, so it is not zero, and
   it does not average away over many keys as the rest of the error does.
5. Probabilities are rounded to uint8 relative to the largest in their tile. The denominator sums them unrounded.
"""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.memory import row_chunks
from .layout import (
    BLOCK,
    LEAST_PEAK,
    LOG2E,
    SAMPLE,
    TILE,
    TINY,
    Quantized,
    channel_order,
    key_order,
    quantized_allocator,
    sampled_tokens,
    width_of,
)


def rotation(width: int, device: torch.device) -> Tensor:
    """Sylvester's matrix of ones and minus ones. Its rows take the Rudin-Shapiro signs, which spread a constant."""
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    signs = torch.tensor([(-1) ** (channel & channel >> 1).bit_count() for channel in range(width)])
    return (signs[:, None] * matrix).to(device)


def _inverse(peak: Tensor) -> Tensor:
    return torch.where(peak > TINY, 1 / peak, 0)


def _codes(x: Tensor, peak: Tensor) -> Tensor:
    return (x * (127 * _inverse(peak))).round().nan_to_num(0).to(torch.int8)


def _padded(x: Tensor) -> Tensor:
    return pad(x.float(), (0, width_of(x.shape[1]) - x.shape[1], 0, -len(x) % BLOCK))


def _centred(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One head less its mean, with each channel's mean and remaining peak. Dropped keys count for nothing."""
    x = torch.where(kept, _padded(x), 0)
    mean = x.sum(0) / kept.sum().clamp(min=1)
    x = torch.where(kept, x - mean, 0)
    return x, mean, x.abs().amax(0)


def _mean_and_gain(q: Tensor, k: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """From one head of k and its group of q: what is taken off k, and what k is divided and q multiplied by."""
    heads, keys = torch.arange(SAMPLE, device=q.device) % len(q), sampled_tokens(len(k), q.device)
    _, mean, k_peak = _centred(k[keys], kept[keys, None])
    q_peak = _padded(q[heads, sampled_tokens(q.shape[1], q.device)]).abs().nan_to_num(0, math.inf).amax(0)
    peaks = torch.stack([q_peak, k_peak])
    least = peaks.sum(1, keepdim=True) * (LEAST_PEAK / k.shape[1])
    of_q, of_k = peaks.maximum(least).sqrt()
    return mean, torch.where(least.min() > TINY, of_k / of_q, 1)


def prepare_ref(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, half_pv: bool = False) -> Quantized:
    """The pre-pass, a head at a time."""
    to = quantized_allocator((*q.shape[:2], k.shape[1], q.shape[2], *k.shape[2:]), half_pv, q.device)(mask)
    (batch, kv_heads, keys, width), group = to.k.shape, q.shape[1] // k.shape[1]
    turn = rotation(width, q.device)
    for item, kv_head in product(range(batch), range(kv_heads)):
        at, heads = (item, kv_head), range(kv_head * group, (kv_head + 1) * group)
        kept = torch.arange(keys, device=q.device) < k.shape[2] if to.bias is None else to.bias[item] != -math.inf

        x, to.v_mean[at], peak = _centred(v[at], kept[:, None])
        to.v_scale[at] = peak / 127
        if half_pv:
            x = x * (127 * _inverse(peak))
        else:
            x = _codes(x, peak)[key_order(keys, q.device)]
            to.v_mean[at] -= x.sum(0, dtype=torch.int32) * (to.v_scale[at] / kept.sum().clamp(min=1))
        to.v[at] = x[:, channel_order(width, q.device)].view(-1, BLOCK, width).mT

        mean, gain = _mean_and_gain(q[item, heads.start : heads.stop], k[at], kept)
        x = (torch.where(kept[:, None], _padded(k[at]) - mean, 0) * (1 / gain) @ turn).view(-1, TILE // 8, 4, 2, width)
        peak = x.abs().amax((1, 3, 4), keepdim=True)
        to.k[at], to.k_scale[at] = _codes(x, peak).view(keys, width), peak.view(-1, 4) / 127

        for head in heads:
            x = _padded(q[item, head]) * (gain * (scale * LOG2E / width)) @ turn
            peak = x.abs().amax(1, keepdim=True)
            to.q[item, head], to.q_scale[item, head] = _codes(x, peak), peak[:, 0] / 127
    return to


def attend_ref(x: Quantized, keys: int, out: Tensor, tile: int = TILE) -> Tensor:
    """Fills `out`, [batch, heads, queries, head dim]. `tile` keys share the scale of their probabilities."""
    (batch, heads, queries, head_dim), (_, kv_heads, length, width) = out.shape, x.k.shape
    places = torch.arange(length, device=out.device)
    for item, head in product(range(batch), range(heads)):
        at = item, head // (heads // kv_heads)
        k, k_scale = x.k[at].float(), x.k_scale[at][places // TILE, places % 8 // 2]
        v = x.v[at].mT.reshape(length, width)[:, channel_order(width, out.device).argsort()[:head_dim]].float()
        if x.v.dtype is torch.int8:
            v = v[key_order(length, out.device).argsort()]
        bias = (places < keys).float().log() if x.bias is None else x.bias[item]
        for rows in row_chunks(queries, 4 * length):
            logits = (x.q[item, head, rows].float() @ k.T).mul_(x.q_scale[item, head, rows, None] * k_scale).add_(bias)
            logits = logits.view(len(logits), -1, tile)
            peaks = logits.amax(2, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
            weights = (peaks - peaks.amax(1, keepdim=True)).exp2()
            p = logits.sub_(peaks).exp2_().mul_(255)
            total = (p.sum(2, keepdim=True) * weights).sum(1)
            p = p.round_() if x.v.dtype is torch.int8 else p.half().float()
            y = p.mul_(weights).flatten(1) @ v / torch.where(total == 0, 1, total)
            out[item, head, rows] = y * x.v_scale[at][:head_dim] + x.v_mean[at][:head_dim]
    return out


def empty_output(q: Tensor) -> Tensor:
    """Shaped as q, with a token's heads adjacent in memory."""
    batch, heads, queries, head_dim = q.shape
    return q.new_empty(batch, queries, heads, head_dim).transpose(1, 2)


def attention_ref(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, half_pv: bool = False, tile: int = TILE
) -> Tensor:
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        return attend_ref(prepare_ref(q, k, v, mask, scale, half_pv), k.shape[2], empty_output(q), tile)
