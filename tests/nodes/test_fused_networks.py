"""Models that the stock loader cannot detect at a small size call their blocks in ways that stay fused."""

import pytest
import torch
from comfy.ldm.chroma.model import Chroma
from comfy.ldm.hunyuan_video.model import HunyuanVideo
from comfy.ldm.krea2.model import SingleStreamDiT
from comfy.ldm.lumina.model import NextDiT
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host import fused
from support import blocks, models

# fmt: off
_FLUX = dict(hidden_size=256, num_heads=2, depth=1, depth_single_blocks=1, mlp_ratio=2.0, axes_dim=[16, 56, 56],
             theta=10000, qkv_bias=True, context_in_dim=128, vec_in_dim=None)
NETWORKS = {  # the class, its arguments, the latent, the forward's extra arguments, what is fused
    "chroma": (
        Chroma, dict(_FLUX, in_channels=64, out_channels=64, patch_size=2, in_dim=64, out_dim=256, hidden_dim=128,
                     n_layers=1, txt_ids_dims=[]),
        (2, 16, 8, 8), lambda: {"guidance": torch.zeros(2, device=blocks.DEVICE)}, "SingleStreamBlock (1)"),
    "hunyuan_video": (
        HunyuanVideo, dict(_FLUX, in_channels=16, out_channels=16, patch_size=[1, 2, 2], guidance_embed=False,
                           byt5=False, meanflow=False, use_cond_type_embedding=False, vision_in_dim=None,
                           meanflow_sum=False),
        (2, 16, 2, 4, 8), dict, "DoubleStreamBlock (1)"),
    "qwen_image": (
        QwenImageTransformer2DModel, dict(num_layers=2, num_attention_heads=2, joint_attention_dim=128),
        (2, 16, 1, 8, 8), dict, "QwenImageTransformerBlock (2)"),
    "krea": (
        SingleStreamDiT, dict(features=256, txtdim=64, heads=2, kvheads=1, layers=2, txtlayers=2, txtheads=1,
                              txtkvheads=1),
        (2, 16, 8, 8), dict, "SingleStreamBlock (2)"),
    "z_image": (
        NextDiT, dict(in_channels=16, dim=256, n_layers=1, n_refiner_layers=1, n_heads=2, qk_norm=True,
                      cap_feat_dim=128, z_image_modulation=True, ffn_dim_multiplier=2.0),
        (2, 16, 8, 8), lambda: {"num_tokens": 8}, "JointTransformerBlock (3)"),
}
# fmt: on


@pytest.mark.parametrize("name", NETWORKS)
def test_stays_fused_and_matches(name):
    cls, config, latent, extras, title = NETWORKS[name]
    network = cls(**config, dtype=torch.float32, **blocks.OPS)
    outside = [
        path for path, _ in network.named_modules() if not any(w in path for w in ("blocks", "layers", "refiner"))
    ]
    blocks.quantized(network, keep=outside)
    assert title in fused.apply(network)[0]
    arguments = tuple(x.to(blocks.DEVICE) for x in (noise(*latent), torch.tensor([0.3, 0.8]), noise(2, 8, 128, seed=1)))
    result, absorbed = blocks.call(network, arguments, transformer_options={}, **extras())
    assert absorbed
    expected = blocks.call_stock(network, arguments, transformer_options={}, **extras())
    assert models.relative_error(result, expected) < (2e-3 if result.is_cuda else 1e-5)
