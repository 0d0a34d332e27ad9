"""The block of MiniMax H3. Text, audio and video are ranges of one sequence, each with its own modulation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import comfy.quant_ops
from comfy.ldm.minimax import model
from torch import Tensor

from ....ops.feed import Feed, Sink
from . import steps
from .fusion import Fusion, Samples, require

_Ranges = list[tuple[slice, int]]  # tokens, and their row of the modulation
_MOST_RANGES = 16  # each costs a launch and a read of the weights for every layer


def _ranges(segments: Any, tokens: int) -> _Ranges:
    require(all(type(value) is int for segment in segments for value in segment), "they modulate token by token")
    starts, stops = [segment[0] for segment in segments], [segment[1] for segment in segments]
    require([*starts, tokens] == [0, *stops] and len(segments) <= _MOST_RANGES, "their ranges of tokens are unusual")
    return [(slice(start, stop), row) for start, stop, row in segments]


def _project_modulated(layer: Any, x: Tensor, norm: Any, scale: Tensor, shift: Tensor, ranges: _Ranges) -> Tensor:
    gain, _ = steps.affine(norm, x)
    scale, shift = (1 + scale.float()) * (1 if gain is None else gain), shift.float()
    out, eps = x.new_empty((len(x), layer.out_features)), steps.epsilon(norm)
    steps.project_all(layer, [(Feed(x[r], None, "rms", eps, scale[i], shift[i]), Sink(out=out[r])) for r, i in ranges])
    return out


def _project_onto(layer: Any, source: Tensor, act: str | None, gate: Tensor, x: Tensor, ranges: _Ranges) -> None:
    gate = gate.to(x.dtype)
    steps.project_all(layer, [(Feed(source[r], act), Sink(gate[i], x[r], x[r])) for r, i in ranges])


def _attend(attn: Any, qkv: Tensor, table: Tensor, options: Any) -> Tensor:
    q, k, v = qkv.view(1, len(qkv), 3, attn.heads, attn.head_dim).unbind(2)
    gains = (steps.affine(norm, qkv)[0] for norm in (attn.q_norm, attn.k_norm))
    # Its RoPE pairs the halves of part of a head, and the host already has one kernel for that and the norm.
    comfy.quant_ops.ck.rms_rope_split_half_(q, k, table, *gains, epsilon=attn.q_norm.eps, rot_dim=2 * table.shape[3])
    return steps.grouped_attention(model.optimized_attention, attn, q, k, v, None, options)[0]


def forward(
    block: Any, x: Tensor, t_emb: Tensor, mod_segments: Any, rope_freqs: Any, transformer_options: Any
) -> Tensor:
    require(x.dim() == 2 and isinstance(rope_freqs, Tensor) and rope_freqs.dim() == 6, "their inputs are unusual")
    ranges, attn, mlp = _ranges(mod_segments, len(x)), block.attn, block.mlp
    shift1, scale1, gate1, shift2, scale2, gate2 = block.adaln_proj(t_emb)
    qkv = _project_modulated(attn.qkv_proj, x, block.norm1, scale1, shift1, ranges)
    attended = _attend(attn, qkv, rope_freqs, transformer_options)
    del qkv
    _project_onto(attn.out_proj, attended, None, gate1, x, ranges)
    del attended
    hidden = _project_modulated(mlp.fc1, x, block.norm2, scale2, shift2, ranges)
    _project_onto(mlp.fc2, hidden, "swiglu", gate2, x, ranges)
    return x


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    table = samples.rotations(32, block.attn.head_dim * 3 // 4, batch=1).movedim(1, 2).to(samples.dtype)
    x, t_emb = samples.tokens(32, block.mlp.fc1.in_features)[0], samples.normal(2, block.adaln_proj.linear.in_features)
    yield x, t_emb, [(0, 3, 1), (3, 12, 5), (12, 32, 0)], table


FUSIONS = (Fusion("MiniMax blocks", "comfy.ldm.minimax.model.DiTBlock", forward, _examples),)
