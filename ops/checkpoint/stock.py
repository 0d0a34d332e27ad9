"""What ComfyUI's own loaders make of a file. Only some of them read quantized layers, so it depends on the model."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .contents import Checkpoint, Stock
from .names import network_prefix, stock_finds, stock_renames


class ModelKind(NamedTuple):
    name: str
    quantized: Stock  # what its stock loader does with layers in ComfyUI's own layout
    remedy: str = "Use the float file"


DIFFUSION = ModelKind("a diffusion model", Stock.OPENS, "Use W8A8 Load Diffusion Model or w8a8 convert")
LARGE_ENCODER = ModelKind("a T5-XXL or language-model text encoder", Stock.OPENS, "Use w8a8 convert")
UNKNOWN = ModelKind("a model of unknown kind", Stock.UNKNOWN, DIFFUSION.remedy)
_UNLISTED = ModelKind("a diffusion model under names that ComfyUI may not know", Stock.UNKNOWN, DIFFUSION.remedy)
_SMALL_ENCODER = ModelKind(
    "a CLIP, BERT or small T5 text encoder",
    Stock.MISREADS,
    "Load the float file and pass it through W8A8 Patch Text Encoder",
)
_CONTROL = ModelKind("a ControlNet or model patch", Stock.MISREADS)

_LANGUAGE_MODEL = r"^model\.(language_model\.)?layers\.0\.(self_attn\.k_proj|linear_attn\.in_proj_a)\.weight"
_T5_LAST_MLP = "encoder.block.23.layer.1.DenseReluDense."
_T5_XXL_WIDTH = 10240
_CLIP = r"text_model\.encoder\.|transformer\.resblocks\."
_CONTROL_KEYS = (
    r"controlnet|control_model\.|input_hint_block|after_proj_list|lllite|^control_(blocks|layers|all_x_embedder)\."
    r"|^audio_proj\.proj1\.|^feature_embedder\."
)
_OUTPUT_HEAD = r"^((all_)?final_layer\.|head\.|out\.|conv_out\.|proj_out\.weight)"  # which a ControlNet lacks
# How a key starts by which ComfyUI detects an architecture, under its own names or those that it converts.
_DETECTED = (
    "joint_blocks.0.context_block.", "clf.1.", "transformer.rotary_pos_emb.", "double_layers.0.attn.w1q.", "mlp_t5.0.",
    "txt_in.individual_token_refiner.", "double_blocks.0.img_attn.norm.", "t5_yproj.", "video_patch_proj.",
    "adaln_single.emb.", "genre_embedder.", "t_block.1.", "blocks.block0.blocks.", "core.pixel_embedder.",
    "lq_proj.latent_proj.", "noise_refiner.0.attention.", "blocks.0.norm1.linear.", "head.modulation", "latent_in.",
    "blocks.0.attn1.k_norm.", "t_embedder1.", "caption_projection.0.linear.", "blocks.0.mlp.layer1.", "txt_norm.",
    "embed_image_indicator.", "txtfusion.projector.", "visual_transformer_blocks.0.cross_attention.",
    "encoder.lyric_encoder.", "layers.0.mlp.linear_fc2.", "input_blocks.0.0.", "time_caption_embed.timestep_embedder.",
    "joint_transformer_blocks.0.attn.", "x_embedder.weight", "down_blocks.0.resnets.0.time_emb_proj.",
)  # fmt: skip
# The first that matches any key decides.
_SIGNS = (
    (r"^decoder\.transformer_blocks\.0\.scale1", UNKNOWN),  # MiniMax H3's VAE, which only later versions read quantized
    (r"^(decoder\.(conv_in|conv1|mid|up)|post_quant_conv\.)", ModelKind("a VAE", Stock.MISREADS)),
    (r"time(step)?_?(text_|caption_)?(emb|in\.|mlp|proj)|(^|\.)t_(embedder|block)|ada[lL][nN]|modulation", DIFFUSION),
    (r"^(img_in|x_embedder|txt_norm|clf|txtfusion)\.", DIFFUSION),
    (r"vision_model\.|^visual\.|^(encoder\.)?layer\.0\.(mlp|norm1)", ModelKind("an image encoder", Stock.MISREADS)),
    (_CLIP + r"|^(bert\.)?encoder\.(block|layer)\.|^encoder\.layers\.0\.(mixer|pre_self_attn)", _SMALL_ENCODER),
    (r"feature_extractor\.conv_layers\.|^encoder\.conv1\.", ModelKind("an audio encoder", Stock.MISREADS)),
    (r"^(redux_down|style_embedding|position_net|conv_first)\b", ModelKind("an adapter or upscaler", Stock.MISREADS)),
)


def model_kind(shapes: Mapping[str, tuple[int, ...]]) -> ModelKind:
    """From the shape of each of a file's tensors, by key. For an all-in-one file, the kind of its network."""
    prefix = network_prefix(shapes)
    names = [key.removeprefix(prefix) for key in shapes if key.startswith(prefix)]
    t5_xxl = (
        shapes.get(f"{_T5_LAST_MLP}wi_1.weight", ())[:1] == (_T5_XXL_WIDTH,) or f"{_T5_LAST_MLP}wi.weight" in shapes
    )
    if _any(_CONTROL_KEYS, names) and not _any(_OUTPUT_HEAD, names):
        return _CONTROL
    kind = next((kind for pattern, kind in _SIGNS if _any(pattern, names)), UNKNOWN)
    if kind == DIFFUSION and not (any(name.startswith(_DETECTED) for name in names) or _is_diffusers_sd3(names)):
        return _UNLISTED
    return LARGE_ENCODER if kind != DIFFUSION and (t5_xxl or _any(_LANGUAGE_MODEL, shapes)) else kind


def verdict(checkpoint: Checkpoint) -> Stock:
    """For an all-in-one file, on its network."""
    prefix = network_prefix(checkpoint.names)
    network = checkpoint.under(prefix)
    if not checkpoint.stock_opens or not stock_finds(prefix):
        return Stock.REFUSES
    if network.decoded:
        return Stock.MISREADS
    kind = model_kind(checkpoint.shapes)
    if not network.quantized:
        return Stock.UNKNOWN if kind == _UNLISTED else Stock.OPENS
    if kind.quantized == Stock.MISREADS or stock_renames(network.names):  # no config is looked at
        return Stock.MISREADS
    return max([kind.quantized, *(layer.stock for layer in network.layers.values())])


def encoders_verdict(checkpoint: Checkpoint) -> Stock:
    """On the text encoders of an all-in-one file."""
    prefix = network_prefix(checkpoint.names)
    beside = {key: layer.stock for key, layer in checkpoint.layers.items() if not key.startswith(prefix)}
    return Stock.MISREADS if _any(_CLIP, beside) else max(beside.values(), default=Stock.OPENS)


def _is_diffusers_sd3(names: Collection[str]) -> bool:
    return "pos_embed.proj.weight" in names and "transformer_blocks.0.attn.add_q_proj.weight" in names


def _any(pattern: str, names: Collection[str]) -> bool:
    return any(map(re.compile(pattern).search, names))
