"""What fuses in each network of ComfyUI's `supported_models`, built tiny, and whether it equals the unfused network.

It needs no GPU. `python benchmarks/fusion_sweep.py` prints the table of docs/fusion.md.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

WIDTH, TEXT_TOKENS, CALLS = 256, 8, 3  # the fusion tests itself at one call, and records at the next


class Tiny(NamedTuple):
    config: dict[str, Any]  # beside the model's own `unet_config`
    latent: tuple[int, ...]
    text: int = WIDTH  # the width of the conditioning
    extras: dict[str, Any] = {}  # further arguments of the network; a tuple is a shape  # noqa: RUF012


# fmt: off
_IMAGE, _VIDEO = (2, 16, 8, 8), (2, 16, 2, 4, 8)
_STREAMS = dict(hidden_size=WIDTH, num_heads=2, depth=1, depth_single_blocks=1, mlp_ratio=2.0, axes_dim=[16, 56, 56],
             theta=10000, qkv_bias=True, context_in_dim=WIDTH, vec_in_dim=None, in_channels=16, out_channels=16)
_FLUX = dict(_STREAMS, guidance_embed=False, patch_size=2, txt_ids_dims=[])
_CHROMA = dict(_STREAMS, in_channels=64, out_channels=64, in_dim=64, out_dim=WIDTH, hidden_dim=128, n_layers=1,
               patch_size=2, txt_ids_dims=[])
_WAN = dict(dim=WIDTH, num_heads=2, ffn_dim=512, num_layers=2, text_dim=WIDTH, in_dim=16)
_COSMOS = dict(max_img_h=16, max_img_w=16, max_frames=4, in_channels=16, out_channels=16, patch_spatial=2,
               patch_temporal=1, model_channels=WIDTH, num_blocks=2, num_heads=2, crossattn_emb_channels=WIDTH,
               pos_emb_cls="rope3d", use_adaln_lora=True, adaln_lora_dim=64, concat_padding_mask=True)
_LUMINA = dict(in_channels=16, dim=WIDTH, n_layers=1, n_refiner_layers=1, n_heads=2, qk_norm=True, cap_feat_dim=WIDTH,
               ffn_dim_multiplier=2.0)
_OMNIGEN = dict(hidden_size=WIDTH, num_layers=2, num_refiner_layers=1, num_attention_heads=2, num_kv_heads=1,
                axes_dim_rope=(32, 48, 48))
_UNET = dict(image_size=8, in_channels=4, out_channels=4, model_channels=64, channel_mult=[1], num_res_blocks=[1],
             transformer_depth=[1], transformer_depth_middle=1, transformer_depth_output=[1, 1], context_dim=WIDTH,
             use_spatial_transformer=True, legacy=False, adm_in_channels=None)
_LTX = dict(attention_head_dim=64, num_attention_heads=4, cross_attention_dim=WIDTH, caption_channels=WIDTH,
            num_layers=2)
_PIXEL = dict(num_groups=2, hidden_size=WIDTH, pixel_attn_hidden_size=128, pixel_num_groups=2, patch_depth=1,
              pixel_depth=1, patch_size=4, txt_embed_dim=WIDTH, txt_max_length=TEXT_TOKENS)
TINY = {  # by the class in `supported_models`. The others that share its network need no row.
    "SD15": Tiny(_UNET, (2, 4, 4, 4)),
    "SDXL": Tiny(_UNET, (2, 4, 4, 4)),
    "Stable_Cascade_C": Tiny(dict(c_cond=WIDTH, c_hidden=[64, 64], nhead=[2, 2], blocks=[[1, 1], [1, 1]],
                                  c_clip_text=WIDTH), _IMAGE, 0,
                             dict(clip_text=(2, 8, WIDTH), clip_text_pooled=(2, 1, 1280), clip_img=(2, 1, 768))),
    "SD3": Tiny(dict(depth=4, num_blocks=2, pos_embed_max_size=8, num_patches=64, context_embedder_config={
        "target": "torch.nn.Linear", "params": dict(in_features=WIDTH, out_features=WIDTH)}), _IMAGE),
    "AuraFlow": Tiny(dict(dim=WIDTH, n_layers=2, n_double_layers=1, n_heads=2, global_conddim=WIDTH,
                          cond_seq_dim=WIDTH), (2, 4, 8, 8)),
    "PixArtSigma": Tiny(dict(hidden_size=WIDTH, depth=2, num_heads=4, caption_channels=WIDTH, pe_interpolation=1,
                             micro_condition=False, input_size=8), (2, 4, 48, 48)),
    "HunyuanDiT": Tiny(dict(hidden_size=176, depth=4, num_heads=2, text_states_dim=WIDTH, text_states_dim_t5=WIDTH,
                            text_len=8, text_len_t5=8), (2, 4, 8, 8),
                       extras=dict(encoder_hidden_states_t5=(2, 8, WIDTH), text_embedding_mask=torch.ones(2, 8),
                                   text_embedding_mask_t5=torch.ones(2, 8))),
    "Flux": Tiny(_FLUX, _IMAGE),
    "Flux2": Tiny(dict(_FLUX, global_modulation=True, mlp_silu_act=True, ops_bias=False, qkv_bias=False), _IMAGE),
    "LTXV": Tiny(_LTX, (2, 128, 2, 2, 4), extras=dict(attention_mask=None)),
    "LTXAV": Tiny(dict(_LTX, audio_cross_attention_dim=128, audio_attention_head_dim=32, audio_num_attention_heads=4,
                       connector_num_layers=0), (2, 128, 2, 2, 4), 2 * WIDTH,
                  dict(attention_mask=None, audio=(2, 8, 8, 16))),
    "MiniMaxH3": Tiny(dict(hidden_size=WIDTH, num_attention_heads=2, ffn_hidden_size=512, num_layers=2, text_dim=WIDTH,
                           token_refiner_num_layers=1, time_embed_hidden_size=WIDTH, time_embed_dim=128),
                      (1, 24, 2, 8, 8), extras=dict(audio=(1, 32, 2, 8))),
    "HunyuanVideo": Tiny(dict(_STREAMS, patch_size=[1, 2, 2], byt5=False, meanflow=False, guidance_embed=False,
                              use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False), _VIDEO),
    "CosmosT2V": Tiny(dict(_COSMOS, block_config="FA-CA-MLP", block_x_format="THWBD",
                           extra_per_block_abs_pos_emb=True, extra_per_block_abs_pos_emb_type="learnable"), _VIDEO),
    "CosmosT2IPredict2": Tiny(_COSMOS, _VIDEO),
    "Anima": Tiny(_COSMOS, _VIDEO),
    "Lumina2": Tiny(_LUMINA, _IMAGE, extras=dict(num_tokens=8)),
    "ZImage": Tiny(dict(_LUMINA, z_image_modulation=True), _IMAGE, extras=dict(num_tokens=8)),
    "ZImagePixelSpace": Tiny(dict(_LUMINA, z_image_modulation=True, in_channels=3, decoder_hidden_size=WIDTH,
                                  decoder_num_res_blocks=1), (2, 3, 8, 8), extras=dict(num_tokens=8)),
    "PixelDiTT2I": Tiny(_PIXEL, (2, 3, 16, 16)),
    "WAN21_T2V": Tiny(_WAN, _VIDEO),
    "WAN21_CausalAR_T2V": Tiny(_WAN, _VIDEO),
    "WAN21_Vace": Tiny(dict(_WAN, vace_layers=1, vace_in_dim=16), _VIDEO,
                       extras=dict(vace_context=(2, 1, 16, 2, 4, 8), vace_strength=[1.0])),
    "WAN21_Camera": Tiny(_WAN, _VIDEO),
    "WAN22_S2V": Tiny(dict(_WAN, audio_inject_layers=[0]), _VIDEO),
    "WAN21_HuMo": Tiny(_WAN, _VIDEO),
    "WAN22_Animate": Tiny(_WAN, _VIDEO),
    "WAN_Animate2": Tiny(_WAN, _VIDEO),
    "WAN21_SCAIL": Tiny(_WAN, _VIDEO),
    "WAN21_SCAIL2": Tiny(_WAN, _VIDEO),
    "WAN22_WanDancer": Tiny(dict(_WAN, audio_inject_layers=[0]), _VIDEO),
    "Hunyuan3Dv2": Tiny(dict(hidden_size=WIDTH, depth=1, depth_single_blocks=1, context_in_dim=WIDTH), (2, 64, 16)),
    "Hunyuan3Dv2_1": Tiny(dict(hidden_size=WIDTH, context_dim=WIDTH, depth=3, num_heads=2, num_moe_layers=1,
                               num_experts=2), (2, 64, 16)),
    "HiDream": Tiny(dict(patch_size=2, in_channels=16, num_layers=1, num_single_layers=1, num_attention_heads=2,
                         caption_channels=[WIDTH, WIDTH], text_emb_dim=WIDTH, axes_dims_rope=[64, 32, 32],
                         llama_layers=[0, 1]), _IMAGE,
                    extras=dict(y=(2, WIDTH), encoder_hidden_states_llama3=(2, 2, 8, WIDTH))),
    "Chroma": Tiny(_CHROMA, _IMAGE, extras=dict(guidance=torch.zeros(2))),
    "ChromaRadiance": Tiny(dict(_CHROMA, in_channels=3, out_channels=3, nerf_hidden_size=16, nerf_mlp_ratio=2,
                                nerf_depth=1, nerf_max_freqs=4, nerf_tile_size=0, nerf_final_head_type="linear",
                                nerf_embedder_dtype=None, use_x0=False, use_sequential_txt_ids=False), (2, 3, 8, 8),
                           extras=dict(guidance=torch.zeros(2))),
    "StableAudio3": Tiny(dict(io_channels=64, embed_dim=WIDTH, cond_token_dim=WIDTH, global_cond_dim=WIDTH, depth=2,
                              num_heads=4, timestep_features_type="learned"), (2, 64, 16),
                         extras=dict(global_embed=(2, WIDTH))),
    "Stable_Cascade_B": Tiny(dict(c_cond=WIDTH, c_hidden=[64, 64], nhead=[-1, 2], blocks=[[1, 1], [1, 1]],
                                  block_repeat=[[1, 1], [1, 1]], level_config=["CT", "CTA"], dropout=[0, 0]),
                             (2, 4, 16, 16), 0, dict(effnet=(2, 16, 2, 2), clip=(2, 1, 1280))),
    "ACEStep": Tiny(dict(num_layers=2, attention_head_dim=64, num_attention_heads=4, inner_dim=WIDTH,
                         text_embedding_dim=WIDTH, ssl_latent_dims=[], ssl_names=[]), (2, 8, 16, 8),
                    extras=dict(speaker_embeds=(2, 512), lyric_token_idx=torch.ones(2, 4, dtype=torch.int64))),
    "TripoSplat": Tiny(dict(q_token_length=16, model_channels=WIDTH, cond_channels=WIDTH, num_blocks=2,
                            num_refiner_blocks=1), (2, 16, 16), extras=dict(audio=(2, 1, 5))),
    "SeedVR2": Tiny(dict(num_layers=2, mlp_type="swiglu", vid_dim=WIDTH, txt_in_dim=WIDTH, heads=2, mm_layers=1,
                         norm_eps=1e-5), (2, 16, 1, 8, 8), extras=dict(condition=(2, 17, 1, 8, 8))),
    "SVD_img2vid": Tiny(dict(_UNET, use_temporal_resblock=True, use_temporal_attention=True,
                             time_context_dim=WIDTH, video_kernel_size=[3, 1, 1], merge_strategy="learned",
                             use_linear_in_transformer=True, use_spatial_context=True), (2, 4, 4, 4),
                        extras=dict(num_video_frames=2, image_only_indicator=torch.zeros(1, 2))),
    "Omnigen2": Tiny(dict(_OMNIGEN, text_feat_dim=WIDTH), _IMAGE, extras=dict(num_tokens=8)),
    "Boogu": Tiny(dict(_OMNIGEN, instruction_feat_dim=WIDTH, num_double_stream_layers=1), _IMAGE,
                  extras=dict(num_tokens=8)),
    "MageFlow": Tiny(dict(num_layers=2, num_attention_heads=2, joint_attention_dim=WIDTH), (2, 128, 4, 4)),
    "QwenImage": Tiny(dict(num_layers=2, num_attention_heads=2, joint_attention_dim=WIDTH), (2, 16, 1, 8, 8)),
    "JoyImage": Tiny(dict(hidden_size=WIDTH, num_attention_heads=2, text_dim=WIDTH, num_layers=2), (2, 16, 1, 8, 8)),
    "Ideogram4": Tiny(dict(num_layers=2, num_attention_heads=1, intermediate_size=512, adaln_dim=128,
                           llm_features_dim=WIDTH), (2, 128, 4, 4)),
    "Krea2": Tiny(dict(features=WIDTH, txtdim=128, heads=2, kvheads=1, layers=2, txtlayers=2, txtheads=1, txtkvheads=1),
                  _IMAGE),
    "Lens": Tiny(dict(num_layers=2, num_attention_heads=4, enc_hidden_dim=64), (2, 128, 4, 4)),
    "Kandinsky5": Tiny(dict(in_text_dim=WIDTH, time_dim=128, model_dim=WIDTH, ff_dim=512, visual_embed_dim=64,
                            num_text_blocks=1, num_visual_blocks=2), _VIDEO, extras=dict(y=(2, 768))),
    "ErnieImage": Tiny(dict(hidden_size=WIDTH, num_attention_heads=2, num_layers=2, ffn_hidden_size=512,
                            text_in_dim=128), (2, 128, 4, 4), 128),
    "CogVideoX_T2V": Tiny(dict(num_attention_heads=4, time_embed_dim=128, text_embed_dim=WIDTH, num_layers=2,
                               use_rotary_positional_embeddings=True), _VIDEO),
}
# fmt: on


def _model_configs() -> dict[str, Any]:
    return {cls.__name__: cls for cls in importlib.import_module("comfy.supported_models").models}


def _network(name: str) -> torch.nn.Module:
    """With its blocks' layers in weight-only INT8, which leaves fused and unfused no rounding to differ by."""
    from comfy.ops import manual_cast

    from support import blocks

    cls = _model_configs()[name]
    config = cls({**cls.unet_config, **cls.unet_extra_config, **TINY[name].config})
    config.unet_config |= TINY[name].config | {"dtype": torch.float32}
    config.custom_operations = manual_cast
    with mock.patch.object(torch.nn.Module, "load_state_dict"):  # Stable Audio reads its conditioners from the file
        network = config.get_model({}, device="meta").diffusion_model
    for part in ("llm_adapter", "motion_encoder", "face_encoder", "audio_proj", "control_adapter"):  # large, and unused
        if getattr(network, part, None) is not None:
            setattr(network, part, None)
    if any(weight.is_meta for weight in network.parameters()):
        buffers = {path: buffer for path, buffer in network.named_buffers() if not buffer.is_meta}
        network.to_empty(device="cpu")
        for path, buffer in network.named_buffers():
            buffer.copy_(buffers.get(path, 0.5))
    for path, buffer in network.named_buffers():
        if path.endswith("inv_freq"):  # MiniMax loads it from its file
            buffer.fill_(0.5)
    layers = ((path, layer) for path, layer in network.named_modules() if isinstance(layer, torch.nn.Linear))
    keep = [
        path for path, layer in layers if min(layer.weight.shape) < 64 or layer.in_features % 8 or path.count(".") < 2
    ]
    return blocks.quantized(network, keep=keep)  # type: ignore[no-any-return]


def _output(network: torch.nn.Module, tiny: Tiny, seed: int) -> Tensor:
    from support import blocks, unseen

    generator = torch.Generator().manual_seed(seed)

    def made(value: Any) -> Any:
        value = torch.randn(value, generator=generator) if isinstance(value, tuple) else value
        return value.to(blocks.DEVICE, copy=True) if isinstance(value, Tensor) else value

    batch, extras = tiny.latent[0], {name: made(value) for name, value in tiny.extras.items()}
    x = [made(tiny.latent), extras.pop("audio")] if "audio" in extras else made(tiny.latent)
    text = {"context": made((batch, TEXT_TOKENS, tiny.text))} if tiny.text else {}
    timestep = made(torch.tensor([0.3, 0.8][:batch]) / (1 + seed))
    return torch.cat(unseen.flat(network(x, timestep, **text, transformer_options={}, **extras)))


@torch.inference_mode()
def sweep(name: str) -> dict[str, Any]:
    from comfyui_w8a8.nodes.host import fused
    from comfyui_w8a8.nodes.host.fused import account
    from comfyui_w8a8.nodes.host.input_act import route_input_act

    route_input_act()
    network = _network(name)
    expected = [_output(network, TINY[name], seed) for seed in range(CALLS)]
    fused.apply(network)
    fused.journal.start_run()
    errors = [(_output(network, TINY[name], seed) - want).norm() / want.norm() for seed, want in enumerate(expected)]
    return {"model": name, "error": float(torch.stack(errors).max()), "blocks": Counter(account.blocks(network))}


def available() -> list[str]:
    return [name for name in TINY if name in _model_configs()]


def table(rows: list[dict[str, Any]]) -> str:
    """Models that fuse alike share a line."""
    lines: dict[str, list[str]] = {}
    for row in rows:
        briefs = sorted({block.brief for block in row["blocks"] if block.is_fused or block.unfused}, reverse=True)
        lines.setdefault(", ".join(briefs) or "nothing", []).append(row["model"])
    body = (f"| {', '.join(models)} | {cell} |" for cell, models in lines.items())
    return "\n".join(["| Models | Blocks |", "|---|---|", *body])


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    bootstrap = importlib.import_module("support.bootstrap")
    bootstrap.load_pack()
    bootstrap.use_comfyui(cpu=not torch.cuda.is_available())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="classes of supported_models; all that can be built by default")
    chosen = parser.parse_args()
    if unknown := set(chosen.models) - set(available()):
        parser.error(f"no tiny model for {', '.join(sorted(unknown))}. There are: {', '.join(available())}")
    results = [sweep(name) for name in chosen.models or available()]
    print(table(results))
    worst = torch.tensor([row["error"] for row in results]).max()
    print(f"\n{len(results)} models. The largest relative difference from the unfused network is {worst:.0e}.")
    sys.exit(not worst < (1e-2 if torch.cuda.is_available() else 1e-4))
