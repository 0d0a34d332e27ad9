"""The block of Wan 2.1 and 2.2, text-to-video and image-to-video."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import comfy.model_management
from comfy.ldm.wan import model
from torch import Tensor, nn

from ....ops.feed import Feed, Sink
from ....ops.qk_rope import qk_rope
from . import steps
from .fusion import BATCH, Fusion, Samples, require
from .steps import modulated, project


def _normed(attn: Any, layer: Any, norm: Any, feed: Feed, table: Tensor | None = None) -> Tensor:
    """A query or key projection. Wan's RMSNorm spans all heads."""
    x = project(layer, feed)
    qk_rope(x.unflatten(2, (attn.num_heads, -1)), steps.affine(norm, x)[0], steps.epsilon(norm), rotations=table)
    return x


def _attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, options: Any, **settings: Any) -> Tensor:
    settings |= steps.attention_choice(attn)
    return model.optimized_attention(q, k, v, heads=attn.num_heads, transformer_options=options, **settings)


def _self_attention(attn: Any, feed: Feed, table: Tensor | None, options: Any) -> Tensor:
    q, k = _normed(attn, attn.q, attn.norm_q, feed, table), _normed(attn, attn.k, attn.norm_k, feed, table)
    v = project(attn.v, feed)
    del feed  # its codes are a quarter of a gigabyte at video sizes
    return _attend(attn, q, k, v, options)


def _cross_attention(attn: Any, feed: Feed, context: Tensor, image_tokens: Any, options: Any) -> Tensor:
    q = _normed(attn, attn.q, attn.norm_q, feed)
    del feed
    from_image = None
    if "k_img" in attn._modules:
        image, context = Feed(context[:, :image_tokens]), context[:, image_tokens:]
        k, v = _normed(attn, attn.k_img, attn.norm_k_img, image), project(attn.v_img, image)
        from_image = _attend(attn, q, k, v, options, low_precision_attention=False)
    text = Feed(context)
    from_text = _attend(attn, q, _normed(attn, attn.k, attn.norm_k, text), project(attn.v, text), options)
    return from_text if from_image is None else from_text + from_image


def forward(
    block: Any, x: Tensor, e: Tensor, freqs: Any, context: Tensor, context_img_len: Any, transformer_options: Any
) -> Tensor:
    steps.require_tokens(x, context)
    batch, tokens, width = x.shape
    table = steps.rotation_table(freqs, x, tokens, width // block.num_heads, heads_axis=2)
    # One row for each frame, or one for the whole clip; a Feed gives each row an equal run of tokens.
    frames = e.shape[1] if e.dim() == 4 else 1
    require(e.shape[0] == batch and tokens % frames == 0 and e.dtype == x.dtype, "their modulation is unusual")
    own = comfy.model_management.cast_to(block.modulation, dtype=x.dtype, device=x.device)
    shift1, scale1, gate1, shift2, scale2, gate2 = (e.reshape(-1, 6, width) + own).unbind(1)

    x, attn = x.contiguous(), block.self_attn
    attended = _self_attention(attn, modulated(x, block.norm1, scale1, shift1), table, transformer_options)
    x = project(attn.o, Feed(attended), Sink(gate1, x))  # a new tensor, which the rest updates in place
    del attended

    attn, bare = block.cross_attn, isinstance(block.norm3, nn.Identity)
    attended = _cross_attention(
        attn, Feed(x) if bare else steps.layer_normed(x, block.norm3), context, context_img_len, transformer_options
    )
    project(attn.o, Feed(attended), Sink(None, x, x))
    del attended

    up, _, down = block.ffn
    return steps.mlp(up, "gelu_tanh", down, modulated(x, block.norm2, scale2, shift2), Sink(gate2, x, x))


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    width = block.dim
    for rows in ((6,), (2, 6)):
        freqs = samples.rotations(16, width // block.num_heads, batch=1).movedim(1, 2)
        yield samples.tokens(16, width), samples.normal(BATCH, *rows, width) * 0.3, freqs, samples.tokens(16, width), 8


FUSIONS = (Fusion("Wan blocks", "comfy.ldm.wan.model.WanAttentionBlock", forward, _examples),)
