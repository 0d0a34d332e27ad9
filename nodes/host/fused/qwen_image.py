"""The block of Qwen-Image and Qwen-Image-Edit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from comfy.ldm.qwen_image import model
from torch import Tensor

from ....ops.feed import Feed, Sink
from . import steps
from .fusion import BATCH, Fusion, Samples
from .steps import modulated, project


def _finish_stream(x: Tensor, attended: Tensor, mod: Any, proj: Any, norm: Any, mlp: Any) -> Tensor:
    x = project(proj, Feed(attended), Sink(mod[2], x))
    up, _, down = mlp.net
    return steps.mlp(up.proj, "gelu_tanh", down, modulated(x, norm, mod[4], mod[3]), Sink(mod[5], x, x))


def _attention(attn: Any, img: Feed, txt: Feed, table: Tensor, text_mask: Any, options: Any) -> Tensor:
    (batch, text), tokens = txt.lead, table.shape[1]
    mask = None
    if text_mask is not None:
        mask = img.x.new_zeros((batch, 1, tokens))
        mask[:, 0, :text] = text_mask
    q, k, v = img.x.new_empty((3, batch, tokens, attn.heads, attn.dim_head))

    def fill(rows: slice, feed: Feed, layers: tuple[Any, ...], q_norm: Any, k_norm: Any) -> None:
        for layer, out in zip(layers, (q, k, v), strict=True):
            project(layer, feed, Sink(out=out[:, rows].flatten(2)))
        steps.norm_and_rotate(q[:, rows], q_norm, k[:, rows], k_norm, table[:, rows])

    fill(slice(text, None), img, (attn.to_q, attn.to_k, attn.to_v), attn.norm_q, attn.norm_k)
    fill(slice(text), txt, (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), attn.norm_added_q, attn.norm_added_k)
    return steps.grouped_attention(model.optimized_attention_masked, attn, q, k, v, mask, options)


def forward(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Any,
    temb: Tensor,
    image_rotary_emb: Any,
    transformer_options: Any,
) -> tuple[Tensor, Tensor]:
    img, txt, attn = hidden_states, encoder_hidden_states, block.attn
    steps.require_tokens(img, txt)
    steps.require_per_item(img, temb[:, None])
    text = txt.shape[1]
    table = steps.rotation_table(image_rotary_emb, img, text + img.shape[1], attn.dim_head)
    vector = Feed(temb, "silu")
    img_mod, txt_mod = (project(mod[1], vector).chunk(6, -1) for mod in (block.img_mod, block.txt_mod))
    attended = _attention(
        attn,
        modulated(img, block.img_norm1, img_mod[1], img_mod[0]),
        modulated(txt, block.txt_norm1, txt_mod[1], txt_mod[0]),
        table,
        encoder_hidden_states_mask,
        transformer_options,
    )
    img = _finish_stream(img, attended[:, text:], img_mod, attn.to_out[0], block.img_norm2, block.img_mlp)
    txt = _finish_stream(txt, attended[:, :text], txt_mod, attn.to_add_out, block.txt_norm2, block.txt_mlp)
    return txt, img


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    width = block.dim
    for mask in (None, samples.normal(BATCH, 8)):
        table = samples.rotations(24, block.attention_head_dim)
        yield samples.tokens(16, width), samples.tokens(8, width), mask, samples.normal(BATCH, width), table


FUSIONS = (Fusion("Qwen-Image blocks", "comfy.ldm.qwen_image.model.QwenImageTransformerBlock", forward, _examples),)
