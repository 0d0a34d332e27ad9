"""The block of Qwen-Image and Qwen-Image-Edit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from comfy.ldm.qwen_image import model
from torch import Tensor

from ....ops.feed import Feed, Sink
from . import steps
from .fusion import BATCH, Fusion, Samples, require
from .steps import modulated, project


def _finish_stream(x: Tensor, attended: Tensor, mod: Any, proj: Any, norm: Any, mlp: Any) -> Tensor:
    x = project(proj, Feed(attended), Sink(mod[2], x))
    up, _, down = mlp.net
    return steps.mlp(up.proj, "gelu_tanh", down, modulated(x, norm, mod[4], mod[3]), Sink(mod[5], x, x))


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
    batch, text, _ = txt.shape
    tokens = text + img.shape[1]
    table = steps.rotation_table(image_rotary_emb, img, tokens, attn.dim_head)
    require(table is not None, "they get no RoPE")
    mask = None
    if encoder_hidden_states_mask is not None:
        mask = img.new_zeros((batch, 1, tokens))
        mask[:, 0, :text] = encoder_hidden_states_mask
    vector = Feed(temb, "silu")
    img_mod, txt_mod = (project(mod[1], vector).chunk(6, -1) for mod in (block.img_mod, block.txt_mod))

    qkv = img.new_empty((3, batch, tokens, attn.inner_dim))
    heads = qkv.unflatten(3, (attn.heads, -1))
    for feed, layers, q_norm, k_norm, rows in (
        (
            modulated(img, block.img_norm1, img_mod[1], img_mod[0]),
            (attn.to_q, attn.to_k, attn.to_v),
            *(attn.norm_q, attn.norm_k, slice(text, None)),
        ),
        (
            modulated(txt, block.txt_norm1, txt_mod[1], txt_mod[0]),
            (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj),
            *(attn.norm_added_q, attn.norm_added_k, slice(text)),
        ),
    ):
        for layer, out in zip(layers, qkv[:, :, rows], strict=True):
            project(layer, feed, Sink(out=out))
        steps.norm_and_rotate(heads[0, :, rows], q_norm, heads[1, :, rows], k_norm, table[:, rows])
    attended = steps.grouped_attention(model.optimized_attention_masked, attn, *heads, mask, transformer_options)
    del qkv, heads, out

    img = _finish_stream(img, attended[:, text:], img_mod, attn.to_out[0], block.img_norm2, block.img_mlp)
    txt = _finish_stream(txt, attended[:, :text], txt_mod, attn.to_add_out, block.txt_norm2, block.txt_mlp)
    return txt, img


def _examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    width = block.dim
    for mask in (None, samples.normal(BATCH, 8)):
        table = samples.rotations(24, block.attention_head_dim)
        yield samples.tokens(16, width), samples.tokens(8, width), mask, samples.normal(BATCH, width), table


FUSIONS = (Fusion("Qwen-Image blocks", "comfy.ldm.qwen_image.model.QwenImageTransformerBlock", forward, _examples),)
