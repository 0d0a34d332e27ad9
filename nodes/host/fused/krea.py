"""The block of Krea 2."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.krea2 import model
from torch import Tensor

from ....ops.feed import Feed, Sink
from ....ops.qk_rope import qk_rope
from . import steps
from .fusion import BATCH, Fusion, Samples
from .steps import project


def _gain(norm: Any, x: Tensor) -> Tensor:
    """Krea stores an RMSNorm's weight less one."""
    return comfy.model_management.cast_to(norm.scale, dtype=torch.float32, device=x.device) + 1


def _modulated(x: Tensor, norm: Any, scale: Tensor, shift: Tensor) -> Feed:
    gain = _gain(norm, x)
    return Feed(x, None, "rms", norm.eps, torch.addcmul(gain, gain, scale), shift.float())


def _attention(attn: Any, feed: Feed, table: Tensor | None, mask: Any, options: Any) -> Tensor:
    q, k, v = (project(layer, feed).unflatten(2, (-1, attn.headdim)) for layer in (attn.wq, attn.wk, attn.wv))
    q_norm, k_norm = attn.qknorm.qnorm, attn.qknorm.knorm
    qk_rope(q, _gain(q_norm, q), q_norm.eps, k, _gain(k_norm, k), k_norm.eps, table)
    attended = steps.grouped_attention(model.optimized_attention_masked, attn, q, k, v, mask, options)
    return project(attn.gate, feed).sigmoid_().mul_(attended)


def forward(block: Any, x: Tensor, vec: Tensor, freqs: Any, mask: Any, transformer_options: Any) -> Tensor:
    steps.require_tokens(x)
    steps.require_per_item(x, vec)
    attn, mlp = block.attn, block.mlp
    table = None if freqs is None else steps.rotation_table(freqs, x, x.shape[1], attn.headdim)
    scale1, shift1, gate1, scale2, shift2, gate2 = block.mod(vec)
    attended = _attention(attn, _modulated(x, block.prenorm, scale1, shift1), table, mask, transformer_options)
    x = project(attn.wo, Feed(attended), Sink(gate1, x))
    del attended
    feed = _modulated(x, block.postnorm, scale2, shift2)
    return steps.gated_mlp(mlp.gate, mlp.up, "swiglu", mlp.down, feed, Sink(gate2, x, x))


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    width = block.attn.wq.in_features
    for mask in (None, samples.normal(BATCH, 16, 16)):
        yield samples.tokens(16, width), samples.tokens(1, 6 * width), samples.rotations(16, block.attn.headdim), mask


FUSIONS = (Fusion("Krea 2 blocks", "comfy.ldm.krea2.model.SingleStreamBlock", forward, _examples),)
