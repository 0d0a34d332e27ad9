"""The transformers of SDXL, SD 1.5 and the other U-Nets.

Their layers are small, so a fast card waits for Python. Hence the work is done on rows, which need no reshaping,
children are taken from `_modules`, and a transformer runs its blocks itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from comfy.ldm.modules import attention
from torch import Tensor

from ....ops.feed import Feed, Sink, as_rows
from . import steps
from .fusion import BATCH, Fusion, Samples, require
from .steps import layer_normed, project


def _attend(attn: Any, batch: int, queries: Feed, sources: Feed, options: Any, sink: Sink) -> Tensor:
    state = vars(attn)
    parts = state["_modules"]
    q, k, v = project(parts["to_q"], queries), project(parts["to_k"], sources), project(parts["to_v"], sources)
    width = q.shape[1]
    attended = attention.optimized_attention(
        q.view(batch, -1, width),
        k.view(batch, -1, width),
        v.view(batch, -1, width),
        state["heads"],
        attn_precision=state["attn_precision"],
        transformer_options=options,
        **steps.attention_choice(attn),
    )
    return project(parts["to_out"]._modules["0"], Feed(attended.reshape(-1, width)), sink)


def _block_on_rows(block: Any, batch: int, x: Tensor, text: Feed, options: Any) -> Tensor:
    parts = block._modules
    feed = layer_normed(x, parts["norm1"])
    x = _attend(parts["attn1"], batch, feed, feed, options, Sink(None, x))
    onto_x = Sink(None, x, x)  # x is no longer the caller's tensor
    _attend(parts["attn2"], batch, layer_normed(x, parts["norm2"]), text, options, onto_x)
    net = parts["ff"]._modules["net"]._modules
    hidden = project(net["0"]._modules["proj"], layer_normed(x, parts["norm3"]))
    return project(net["2"], Feed(hidden, "geglu"), onto_x)


def block_forward(block: Any, x: Tensor, context: Tensor, transformer_options: Any) -> Tensor:
    steps.require_tokens(x, context)
    return _block_on_rows(block, len(x), as_rows(x), Feed(as_rows(context)), transformer_options).view(x.shape)


def transformer_forward(transformer: Any, x: Tensor, context: Tensor, transformer_options: Any) -> Tensor:
    """All blocks share one quantization of the text."""
    require(x.dim() == 4, "their inputs are unusual")
    steps.require_tokens(x[:, 0], context)
    batch, channels, height, width = x.shape
    transformer_options["activations_shape"] = [batch, channels, height, width]
    rows = project(transformer.proj_in, Feed(as_rows(transformer.norm(x).permute(0, 2, 3, 1))))
    text = Feed(as_rows(context))
    for index, block in enumerate(transformer.transformer_blocks):
        transformer_options["block_index"] = index
        rows = _block_on_rows(block, batch, rows, text, transformer_options)
    return x + project(transformer.proj_out, Feed(rows)).view(batch, height, width, channels).permute(0, 3, 1, 2)


def _text(block: Any, samples: Samples) -> Tensor:
    return samples.tokens(8, block.attn2.to_k.in_features)


def _block_examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    yield samples.tokens(16, block.attn1.to_q.in_features), _text(block, samples)


def _transformer_examples(transformer: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    yield samples.normal(BATCH, transformer.in_channels, 2, 4), _text(transformer.transformer_blocks[0], samples)


FUSIONS = (
    Fusion("U-Net transformer blocks", f"{attention.__name__}.BasicTransformerBlock", block_forward, _block_examples),
    Fusion(
        "U-Net transformers",
        f"{attention.__name__}.SpatialTransformer",
        transformer_forward,
        _transformer_examples,
        suits=lambda transformer: transformer.use_linear,  # SD 1.5 projects with convolutions
    ),
)
