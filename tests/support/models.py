"""Tiny random-weight models in ComfyUI's real architectures, which its stock loader detects and samples."""

import importlib
import math
from dataclasses import dataclass, field

import comfy.nested_tensor
import comfy.ops
import comfy.sample
import comfy.sd
import torch

TEXT_TOKENS = 8


@dataclass(frozen=True)
class Family:
    network: str  # class under comfy.ldm
    config: dict  # its arguments; those that the loader cannot read from the weights must be the loader's own
    latents: tuple  # shapes; several make a nested latent
    context_width: int
    extras: dict = field(default_factory=dict)  # entries of the conditioning beside the text


_FLUX = dict(hidden_size=256, num_heads=2, depth=1, depth_single_blocks=2, context_in_dim=1024, guidance_embed=False)

# fmt: off
_FAMILIES = {
    "flux": Family(
        "flux.model.Flux",
        dict(_FLUX, in_channels=16, out_channels=16, patch_size=2, vec_in_dim=768, mlp_ratio=4.0,
             axes_dim=[16, 56, 56], theta=10000, qkv_bias=True, txt_ids_dims=[]),
        ((1, 16, 16, 16),), 1024),
    "flux2": Family(
        "flux.model.Flux",
        dict(_FLUX, in_channels=128, out_channels=128, patch_size=1, vec_in_dim=None, mlp_ratio=3.0,
             axes_dim=[32, 32, 32, 32], theta=2000, qkv_bias=False, txt_ids_dims=[3],
             global_modulation=True, mlp_silu_act=True, ops_bias=False),
        ((1, 128, 8, 8),), 1024),
    "wan": Family(
        "wan.model.WanModel",
        dict(dim=256, num_heads=2, ffn_dim=512, num_layers=2),
        ((1, 16, 2, 8, 12),), 4096),
    "hunyuan3d": Family(
        "hunyuan3d.model.Hunyuan3Dv2",
        dict(hidden_size=256, depth=1, depth_single_blocks=2, context_in_dim=1024),
        ((1, 64, 48),), 1024),
    "minimax": Family(
        "minimax.model.MiniMaxH3Model",
        dict(hidden_size=256, num_attention_heads=2, ffn_hidden_size=512, num_layers=2, token_refiner_num_layers=1,
             text_dim=1024, time_embed_hidden_size=256, time_embed_dim=128),
        ((1, 24, 2, 8, 8), (1, 32, 2, 8)), 1024),
    "ltx": Family(
        "lightricks.model.LTXVModel",
        dict(attention_head_dim=8, cross_attention_dim=256, num_layers=2),
        ((1, 128, 2, 4, 6),), 4096, {"attention_mask": torch.ones(1, TEXT_TOKENS, dtype=torch.int64)}),
    # Detected as Segmind Vega. The loader insists on 320 channels, which makes this one about 80M parameters.
    "sdxl": Family(
        "modules.diffusionmodules.openaimodel.UNetModel",
        dict(image_size=32, in_channels=4, out_channels=4, model_channels=320, channel_mult=[1, 1, 1],
             num_res_blocks=[2, 2, 2], transformer_depth=[0, 0, 1, 1, 2, 2], transformer_depth_middle=-1,
             transformer_depth_output=[0, 0, 0, 1, 1, 1, 2, 2, 2], use_spatial_transformer=True, legacy=False,
             use_linear_in_transformer=True, context_dim=2048, num_head_channels=64, num_classes="sequential",
             adm_in_channels=2816),
        ((1, 4, 8, 8),), 2048, {"pooled_output": torch.zeros(1, 1280)}),
}
# fmt: on
FAMILIES = tuple(_FAMILIES)


def state_dict(family, dtype=torch.bfloat16, seed=0, **config):
    """Random weights without a key prefix. `config` overrides the network's arguments, such as its depth."""
    spec = _FAMILIES[family]
    module, _, name = spec.network.rpartition(".")
    network_class = getattr(importlib.import_module(f"comfy.ldm.{module}"), name)
    network = network_class(**spec.config | config, dtype=dtype, device="meta", operations=comfy.ops.manual_cast)
    generator = torch.Generator().manual_seed(seed)
    return {key: _random(key, value.shape, generator).to(dtype) for key, value in network.state_dict().items()}


def load(family, dtype=torch.bfloat16, seed=0, **config):
    """A ModelPatcher from the stock loader."""
    weights = state_dict(family, dtype, seed, **config)
    return comfy.sd.load_diffusion_model_state_dict(weights, model_options={"dtype": dtype})


def conditioning(family, seed=0):
    spec = _FAMILIES[family]
    text = torch.randn(1, TEXT_TOKENS, spec.context_width, generator=torch.Generator().manual_seed(seed))
    return [[text, dict(spec.extras)]]


def latent(family):
    parts = [torch.zeros(shape) for shape in _FAMILIES[family].latents]
    return {"samples": parts[0] if len(parts) == 1 else comfy.nested_tensor.NestedTensor(parts)}


@torch.inference_mode()
def sample(patcher, family, steps=2, seed=0, cfg=1.0):
    """What KSampler gives with Euler steps, in fp32 on the CPU. A nested latent comes back flattened."""
    empty = latent(family)["samples"]
    noise = comfy.sample.prepare_noise(empty, seed)
    positive, negative = conditioning(family), conditioning(family, seed=1)
    result = comfy.sample.sample(
        patcher, noise, steps, cfg, "euler", "simple", positive, negative, empty, disable_pbar=True, seed=seed
    )
    if result.is_nested:
        result = torch.cat([part.flatten() for part in result.unbind()])
    return result.float().cpu()


def lora(patcher, rank=4, strength=0.2, seed=0):
    """A LoRA for every linear layer in a block, which moves each weight by about `strength` of its norm."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, layer in patcher.model.diffusion_model.named_modules():
        if "blocks." in name and hasattr(layer, "in_features"):
            down = _random("weight", (rank, layer.in_features), generator)
            up = _random("weight", (layer.out_features, rank), generator) * strength
            tensors[f"diffusion_model.{name}.lora_down.weight"] = down
            tensors[f"diffusion_model.{name}.lora_up.weight"] = up
    return tensors


def relative_error(value, reference):
    """||value - reference|| / ||reference||"""
    return ((value.float() - reference.float()).norm() / reference.float().norm()).item()


def _random(key, shape, generator):
    """Noise that keeps activations near unit size: 1/sqrt(fan-in) for matrices, about 1 for a norm's gain."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return noise / math.sqrt(math.prod(shape[1:]))
    return noise * 0.05 + (0.0 if key.endswith("bias") else 1.0)


if torch.cuda.is_available():
    # A process's first attention call sets torch's own order of backends over ComfyUI's, and so rounds differently.
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 64, dtype=torch.float16, device="cuda"))
