"""The transformer block of SDXL, SD 1.5 and the other U-Nets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from comfy.ldm.modules import attention
from torch import Tensor

from ....ops.feed import Feed, Sink
from . import steps
from .fusion import Fusion, Samples
from .steps import layer_normed, project


def _attend(attn: Any, queries: Feed, sources: Feed, options: Any, sink: Sink) -> Tensor:
    q, k, v = project(attn.to_q, queries), project(attn.to_k, sources), project(attn.to_v, sources)
    settings = steps.attention_choice(attn)
    attended = attention.optimized_attention(
        q, k, v, attn.heads, attn_precision=attn.attn_precision, transformer_options=options, **settings
    )
    out, _ = attn.to_out
    return project(out, Feed(attended), sink)


def forward(block: Any, x: Tensor, context: Tensor, transformer_options: Any) -> Tensor:
    steps.require_tokens(x, context)
    feed = layer_normed(x, block.norm1)
    x = _attend(block.attn1, feed, feed, transformer_options, Sink(None, x))  # a new tensor, updated in place below
    onto_x = Sink(None, x, x)
    _attend(block.attn2, layer_normed(x, block.norm2), Feed(context), transformer_options, onto_x)
    up, _, down = block.ff.net
    return steps.mlp(up.proj, "geglu", down, layer_normed(x, block.norm3), onto_x)


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    yield samples.tokens(16, block.attn1.to_q.in_features), samples.tokens(8, block.attn2.to_k.in_features)


FUSIONS = (Fusion("U-Net transformer blocks", "comfy.ldm.modules.attention.BasicTransformerBlock", forward, _examples),)
