"""The block of Z-Image and Lumina 2. It normalizes each branch's result, so the residual cannot join an epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from comfy.ldm.lumina import model
from torch import Tensor

from ....ops.feed import Feed
from . import steps
from .fusion import BATCH, Fusion, Samples, require
from .steps import project


def _normed(x: Tensor, norm: Any, scale: Tensor | None) -> Feed:
    gain = steps.affine(norm, x)[0]
    if gain is not None and scale is not None:
        gain = torch.addcmul(gain, gain, scale)
    return Feed(x, None, "rms", steps.epsilon(norm), gain)


def _added(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return x + branch if gate is None else torch.addcmul(x, branch, gate[:, None].tanh())


def _attention(attn: Any, feed: Feed, table: Tensor | None, mask: Any, options: Any) -> Tensor:
    counts = attn.n_local_heads, attn.n_local_kv_heads, attn.n_local_kv_heads
    q, k, v = project(attn.qkv, feed).unflatten(2, (-1, attn.head_dim)).split(counts, 2)
    steps.norm_and_rotate(q, attn.q_norm, k, attn.k_norm, table)
    attended = steps.grouped_attention(model.optimized_attention_masked, attn, q, k, v, mask, options)
    return project(attn.out, Feed(attended))


def forward(block: Any, x: Tensor, x_mask: Any, freqs_cis: Any, adaln_input: Any, transformer_options: Any) -> Tensor:
    steps.require_tokens(x)
    require(x.dtype != torch.float16, "in float16 they clamp inside their MLP")
    table = steps.rotation_table(freqs_cis, x, x.shape[1], block.head_dim, heads_axis=2)
    scale1 = gate1 = scale2 = gate2 = None
    if block.modulation:
        steps.require_per_item(x, adaln_input[:, None])
        scale1, gate1, scale2, gate2 = block.adaLN_modulation(adaln_input).chunk(4, 1)
    branch = _attention(block.attention, _normed(x, block.attention_norm1, scale1), table, x_mask, transformer_options)
    x = _added(x, block.attention_norm2(branch), gate1)
    mlp = block.feed_forward
    branch = steps.gated_mlp(mlp.w1, mlp.w3, "swiglu", mlp.w2, _normed(x, block.ffn_norm1, scale2))
    return _added(x, block.ffn_norm2(branch), gate2)


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    for mask in (None, samples.normal(BATCH, 16, 16)):
        vec = samples.normal(BATCH, block.adaLN_modulation[-1].in_features) if block.modulation else None
        yield samples.tokens(16, block.dim), mask, samples.rotations(16, block.head_dim).movedim(1, 2), vec


FUSIONS = (Fusion("Z-Image and Lumina blocks", "comfy.ldm.lumina.model.JointTransformerBlock", forward, _examples),)
