"""The double and single blocks of Flux.1, Flux.2, Chroma, HunyuanVideo and Hunyuan3D."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from comfy.ldm.flux import layers
from torch import Tensor, nn

from ....ops.feed import Feed, Sink
from . import steps
from .fusion import BATCH, Fusion, Samples, require
from .steps import modulated, project

_RANGES = "they modulate ranges of tokens"


def _require_whole(x: Tensor, options: Any) -> None:
    """Newer hosts save memory by taking a sequence in chunks, when the model asks for that and it is long enough."""
    asked = [options.get(key) for key in ("chunk_tokens", "chunked_attention_override")]
    require(not any(asked) or x.shape[1] <= getattr(layers, "CHUNK_TOKENS", 0), "they take long sequences in chunks")


def _vector(vec: Tensor, x: Tensor) -> Feed:
    steps.require_per_item(x, vec[:, None] if vec.dim() == 2 else vec)
    return Feed(vec, "silu")


def _shared(x: Tensor, *mods: Any) -> list[Tensor]:
    """Modulation that the model has computed for all its blocks."""
    vectors = [vector for mod in mods for vector in (mod.shift, mod.scale, mod.gate)]
    steps.require_per_item(x, *vectors)
    return vectors


def _heads(qkv: Tensor, heads: int, norm: Any, rotations: Tensor | None) -> None:
    q, k, _ = qkv.unflatten(2, (3, heads, -1)).unbind(2)
    steps.norm_and_rotate(q, norm.query_norm, k, norm.key_norm, rotations)


def _attend(block: Any, qkv: Tensor, mask: Any, options: Any) -> Tensor:
    # Views of the projection, so tokens stay outermost and attention's result needs no transposing copy.
    q, k, v = qkv.unflatten(2, (3, block.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    return layers.attention(q, k, v, pe=None, mask=mask, transformer_options=options, **steps.attention_choice(block))


def _finish_stream(x: Tensor, attended: Tensor, mod: Any, proj: Any, norm: Any, mlp: Any) -> None:
    project(proj, Feed(attended), Sink(mod[2], x, x))
    feed, sink = modulated(x, norm, mod[4], mod[3]), Sink(mod[5], x, x)
    if isinstance(mlp, nn.Sequential):
        up, act, down = mlp
        steps.mlp(up, "gelu_tanh" if isinstance(act, nn.GELU) else "swiglu", down, feed, sink)
    else:
        steps.gated_mlp(mlp.gate_proj, mlp.up_proj, "swiglu", mlp.down_proj, feed, sink)


def double(
    block: Any,
    img: Tensor,
    txt: Tensor,
    vec: Any,
    pe: Any,
    attn_mask: Any,
    modulation_dims_img: Any,
    modulation_dims_txt: Any,
    transformer_options: Any,
) -> tuple[Tensor, Tensor]:
    require(modulation_dims_img is None and modulation_dims_txt is None, _RANGES)
    steps.require_tokens(img, txt)
    _require_whole(img, transformer_options)
    batch, text, width = txt.shape
    tokens, heads = text + img.shape[1], block.num_heads
    table = None if pe is None else steps.rotation_table(pe, img, tokens, width // heads)
    if block.modulation:
        feed = _vector(vec, img)
        img_mod, txt_mod = (project(mod.lin, feed).chunk(6, -1) for mod in (block.img_mod, block.txt_mod))
    else:
        img_mod, txt_mod = (tuple(_shared(img, *mods)) for mods in vec)

    qkv = img.new_empty((batch, tokens, 3 * width))
    for x, mod, norm, attn, rows in (
        (img, img_mod, block.img_norm1, block.img_attn, slice(text, None)),
        (txt, txt_mod, block.txt_norm1, block.txt_attn, slice(text)),
    ):
        part = project(attn.qkv, modulated(x, norm, mod[1], mod[0]), Sink(out=qkv[:, rows]))
        _heads(part, heads, attn.norm, None if table is None else table[:, rows])
    attended = _attend(block, qkv, attn_mask, transformer_options)
    del qkv, part

    _finish_stream(img, attended[:, text:], img_mod, block.img_attn.proj, block.img_norm2, block.img_mlp)
    _finish_stream(txt, attended[:, :text], txt_mod, block.txt_attn.proj, block.txt_norm2, block.txt_mlp)
    return img, steps.saturated(txt)


def single(
    block: Any, x: Tensor, vec: Any, pe: Any, attn_mask: Any, modulation_dims: Any, transformer_options: Any
) -> Tensor:
    require(modulation_dims is None, _RANGES)
    steps.require_tokens(x)
    _require_whole(x, transformer_options)
    _, tokens, width = x.shape
    table = None if pe is None else steps.rotation_table(pe, x, tokens, width // block.num_heads)
    own = block.modulation
    shift, scale, gate = project(own.lin, _vector(vec, x)).chunk(3, -1) if own else _shared(x, vec)

    both = project(block.linear1, modulated(x, block.pre_norm, scale, shift))
    qkv, hidden = both[..., : 3 * width], both[..., 3 * width :]
    _heads(qkv, block.num_heads, block.norm, table)
    attended = _attend(block, qkv, attn_mask, transformer_options)

    if block.yak_mlp:  # its gate is the second half, which no quantizer activation has
        up, opener = hidden.chunk(2, -1)
        feed = Feed(torch.nn.functional.silu(opener).mul_(up), head=attended)
    else:
        feed = Feed(hidden, "gelu_tanh" if isinstance(block.mlp_act, nn.GELU) else "swiglu", head=attended)
    return steps.saturated(project(block.linear2, feed, Sink(gate, x, x)))


def _modulation(samples: Samples, width: int) -> Any:
    return layers.ModulationOut(*(samples.tokens(1, width) for _ in range(3)))


def _contexts(block: Any, samples: Samples, tokens: int) -> Iterator[tuple[Any, Any]]:
    yield samples.rotations(tokens, block.hidden_size // block.num_heads), None
    yield None, samples.normal(BATCH, tokens, tokens)


def _double_examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    width = block.hidden_size
    for pe, mask in _contexts(block, samples, 24):
        pairs = [(_modulation(samples, width), _modulation(samples, width)) for _ in range(2)]
        vec = samples.normal(BATCH, width) if block.modulation else pairs
        yield samples.tokens(16, width), samples.tokens(8, width), vec, pe, mask


def _single_examples(block: Any, samples: Samples) -> Iterator[tuple[Any, ...]]:
    width = block.hidden_size
    for pe, mask in _contexts(block, samples, 16):
        vec = samples.normal(BATCH, width) if block.modulation else _modulation(samples, width)
        yield samples.tokens(16, width), vec, pe, mask


FUSIONS = (
    Fusion("Flux double blocks", "comfy.ldm.flux.layers.DoubleStreamBlock", double, _double_examples),
    Fusion("Flux single blocks", "comfy.ldm.flux.layers.SingleStreamBlock", single, _single_examples),
)
