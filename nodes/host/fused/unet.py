"""The transformer block of SDXL, SD 1.5 and the other U-Nets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from comfy.ldm.modules import attention
from torch import Tensor

from ....ops.feed import Feed, Sink, as_rows
from . import steps
from .fusion import Fusion, Samples
from .steps import layer_normed, project


def _attend(attn: Any, batch: int, queries: Feed, sources: Feed, options: Any, sink: Sink) -> Tensor:
    parts = attn._modules
    q, k, v = project(parts["to_q"], queries), project(parts["to_k"], sources), project(parts["to_v"], sources)
    shape, settings = (batch, -1, q.shape[1]), steps.attention_choice(attn)
    attended = attention.optimized_attention(
        *(q.view(shape), k.view(shape), v.view(shape), attn.heads),
        attn_precision=attn.attn_precision,
        transformer_options=options,
        **settings,
    )
    out, _ = parts["to_out"]
    return project(out, Feed(as_rows(attended)), sink)


def forward(block: Any, x: Tensor, context: Tensor, transformer_options: Any) -> Tensor:
    # These blocks wait for the host, not the GPU. Hence rows, which need no reshaping, and no attribute lookups.
    steps.require_tokens(x, context)
    parts, shape, x, text = block._modules, x.shape, as_rows(x), Feed(as_rows(context))
    feed = layer_normed(x, parts["norm1"])
    x = _attend(parts["attn1"], shape[0], feed, feed, transformer_options, Sink(None, x))
    onto_x = Sink(None, x, x)  # x is no longer the caller's tensor
    _attend(parts["attn2"], shape[0], layer_normed(x, parts["norm2"]), text, transformer_options, onto_x)
    up, _, down = parts["ff"].net
    return steps.mlp(up.proj, "geglu", down, layer_normed(x, parts["norm3"]), onto_x).view(shape)


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    yield samples.tokens(16, block.attn1.to_q.in_features), samples.tokens(8, block.attn2.to_k.in_features)


FUSIONS = (Fusion("U-Net transformer blocks", "comfy.ldm.modules.attention.BasicTransformerBlock", forward, _examples),)
