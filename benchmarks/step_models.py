"""Full-size models with random weights, through ComfyUI's own loader, and the ways of quantizing them to compare."""

from __future__ import annotations

import importlib
import json
import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import comfy.memory_management
import comfy.model_detection
import comfy.model_management
import comfy.ops
import comfy.sd
import step_workflows
import torch
from comfy.patcher_extension import WrappersMP
from comfy.quant_ops import TensorWiseINT8Layout
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch import Tensor

from comfyui_w8a8.nodes.attention import W8A8Attention
from comfyui_w8a8.nodes.host.layer import quantized_layers
from comfyui_w8a8.nodes.patch import W8A8Patch

DTYPE = torch.bfloat16
_SLACK = 1 << 20


@dataclass(frozen=True)
class Architecture:
    network: str  # class under comfy.ldm
    config: dict[str, Any]
    latent: tuple[int, ...]
    context: tuple[int, int]  # text tokens and their width
    pooled: int = 0
    cfg: float = 1.0  # above 1, a step is a batch of two
    shallow: dict[str, Any] = field(default_factory=dict)  # the least depth that has every kind of layer
    seed: int = 0  # of the weights
    conditioning: dict[str, Any] = field(default_factory=dict)  # entries beside the text
    workflow: Callable[[Any], Any] = lambda model: model  # the nodes between the model and the sampler
    building: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered while its network is made

    def cut(self) -> Architecture:
        return replace(self, config=self.config | self.shallow)


# fmt: off
FLUX = Architecture(
    "flux.model.Flux",
    dict(hidden_size=3072, num_heads=24, depth=19, depth_single_blocks=38, context_in_dim=4096, vec_in_dim=768,
         in_channels=16, out_channels=16, patch_size=2, mlp_ratio=4.0, axes_dim=[16, 56, 56], theta=10000,
         qkv_bias=True, guidance_embed=True, txt_ids_dims=[]),
    (1, 16, 128, 128), (512, 4096), pooled=768, shallow=dict(depth=2, depth_single_blocks=2))
KLEIN = Architecture(  # Flux.2 Klein 4B
    "flux.model.Flux",
    dict(hidden_size=3072, num_heads=24, depth=5, depth_single_blocks=20, context_in_dim=7680, vec_in_dim=None,
         in_channels=128, out_channels=128, patch_size=1, mlp_ratio=3.0, axes_dim=[32, 32, 32, 32], theta=2000,
         qkv_bias=False, guidance_embed=False, txt_ids_dims=[3], global_modulation=True, mlp_silu_act=True,
         ops_bias=False),
    (1, 128, 64, 64), (512, 7680), shallow=dict(depth=1, depth_single_blocks=1))
Z_IMAGE = Architecture(
    "lumina.model.NextDiT",
    dict(dim=3840, n_layers=30, n_heads=30, n_kv_heads=30, in_channels=16, patch_size=2, cap_feat_dim=2560,
         qk_norm=True, axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], rope_theta=256.0, ffn_dim_multiplier=8 / 3,
         z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32),
    (1, 16, 128, 128), (128, 2560), shallow=dict(n_layers=2))
WAN = Architecture(  # 4 of the 14B model's 40 blocks; 480p and 81 frames
    "wan.model.WanModel", dict(dim=5120, num_heads=40, ffn_dim=13824, num_layers=4),
    (1, 16, 21, 60, 104), (512, 4096), shallow=dict(num_layers=1))
WAN_SMALL = replace(WAN, config=dict(dim=1536, num_heads=12, ffn_dim=8960, num_layers=30))  # all of the 1.3B model
SDXL = Architecture(
    "modules.diffusionmodules.openaimodel.UNetModel",
    dict(image_size=32, in_channels=4, out_channels=4, model_channels=320, channel_mult=[1, 2, 4],
         num_res_blocks=[2, 2, 2], transformer_depth=[0, 0, 2, 2, 10, 10], transformer_depth_middle=10,
         transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10], use_spatial_transformer=True, legacy=False,
         use_linear_in_transformer=True, context_dim=2048, num_head_channels=64, num_classes="sequential",
         adm_in_channels=2816),
    (1, 4, 128, 128), (77, 2048), pooled=1280, cfg=1.01)  # a usual scale would multiply the error too
SD15 = Architecture(  # 512x512
    SDXL.network,
    SDXL.config | dict(channel_mult=[1, 2, 4, 4], num_res_blocks=[2, 2, 2, 2], transformer_depth_middle=1,
                       transformer_depth=[1, 1, 1, 1, 1, 1, 0, 0], transformer_depth_output=[1] * 9 + [0] * 3,
                       use_linear_in_transformer=False, context_dim=768, num_head_channels=-1, num_heads=8,
                       num_classes=None, adm_in_channels=None),
    (1, 4, 64, 64), (77, 768), cfg=1.01)
QWEN = Architecture(  # 20 of Qwen-Image's 60 blocks
    "qwen_image.model.QwenImageTransformer2DModel", dict(num_layers=20),
    (1, 16, 1, 128, 128), (128, 3584), shallow=dict(num_layers=2))
LTX = Architecture(  # 24 blocks of the 13B model's 48; 4,992 tokens
    "lightricks.model.LTXVModel", dict(num_layers=24, attention_head_dim=128, cross_attention_dim=4096),
    (1, 128, 13, 16, 24), (128, 4096), shallow=dict(num_layers=2),
    conditioning=dict(attention_mask=torch.ones(1, 128, dtype=torch.int64)))
ANIMA = Architecture(
    "anima.model.Anima",
    dict(max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16, patch_spatial=2,
         patch_temporal=1, model_channels=2048, num_blocks=28, num_heads=16, pos_emb_cls="rope3d",
         use_adaln_lora=True),
    (1, 16, 1, 128, 128), (512, 1024), cfg=1.01, shallow=dict(num_blocks=2))
# 21 blocks that do what MOSS-Image's do, at its widths, in a Flux.2 with one double block to take the inputs.
MOSS = replace(KLEIN, config=KLEIN.config | dict(depth=1, depth_single_blocks=21), building=step_workflows.moss_blocks)
FLUX_512 = replace(FLUX, latent=(1, 16, 64, 64))
FLUX_PATCHED = replace(FLUX, workflow=step_workflows.idle_attention_patch)
SDXL_IP_ADAPTER = replace(SDXL, workflow=step_workflows.ip_adapter_patches)
QWEN_REFERENCE = replace(QWEN, conditioning=dict(
    reference_latents=[torch.randn(QWEN.latent, generator=torch.Generator().manual_seed(0))],
    reference_latents_method="index_timestep_zero"))
# fmt: on


def _windows(
    shapes: dict[str, torch.Size], device: torch.device, gain: float = 1.0, seed: int = 0
) -> dict[str, Tensor]:
    """Weights that keep activations near unit size. Each is a window on a pool of noise, so 24 GB cost no time."""

    def spread(key: str) -> tuple[float, float]:
        if len(shapes[key]) > 1:
            return 0.0, gain / math.sqrt(math.prod(shapes[key][1:]))
        return 0.0 if key.endswith("bias") else 1.0, 0.05

    sizes: dict[tuple[float, float], int] = {}
    for key, shape in shapes.items():
        sizes[spread(key)] = max(sizes.get(spread(key), 0), shape.numel() + _SLACK)
    source = comfy.model_management.get_torch_device()
    generator, starts = torch.Generator(source).manual_seed(seed), random.Random(seed)
    pools = {
        moments: torch.empty(size, dtype=DTYPE, device=source).normal_(*moments, generator=generator).to(device)
        for moments, size in sizes.items()
    }
    return {
        key: pools[spread(key)].narrow(0, starts.randrange(0, _SLACK, 64), shape.numel()).view(shape)
        for key, shape in shapes.items()
    }


def _state_dict(architecture: Architecture, device: torch.device) -> dict[str, Tensor]:
    module, _, name = architecture.network.rpartition(".")
    cls = getattr(importlib.import_module(f"comfy.ldm.{module}"), name)
    # With dynamic VRAM on, its layers would have no weights.
    with mock.patch.object(comfy.memory_management, "aimdo_enabled", False), architecture.building():
        network = cls(**architecture.config, dtype=DTYPE, device="meta", operations=comfy.ops.manual_cast)
    return _windows({key: value.shape for key, value in network.state_dict().items()}, device, seed=architecture.seed)


def _load(architecture: Architecture, weights: dict[str, Tensor], home: torch.device, **options: Any) -> Any:
    detect, depth = comfy.model_detection.detect_unet_config, {k: architecture.config[k] for k in architecture.shallow}
    # ComfyUI takes Anima's depth from its width, and would leave a shorter model's other blocks without weights.
    detection = mock.patch.object(comfy.model_detection, "detect_unet_config", lambda *a, **k: detect(*a, **k) | depth)
    with home, architecture.building(), detection:
        return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": DTYPE, "offload_device": home} | options)


def load_float(architecture: Architecture, home: torch.device) -> Any:
    """`home` is where the weights rest: the GPU, as under --highvram, or the CPU."""
    return _load(architecture, _state_dict(architecture, home), home)


def load_stock_fp8(architecture: Architecture, home: torch.device) -> Any:
    """What the stock loader's `fp8_e4m3fn_fast` gives."""
    return _load(architecture, _state_dict(architecture, home), home, dtype=torch.float8_e4m3fn, fp8_optimizations=True)


def load_stock_int8(architecture: Architecture, home: torch.device, layers: dict[str, int]) -> Any:
    """ComfyUI's own INT8 ConvRot, made by its own quantizer, on `layers` with these rotation sizes."""
    weights = _state_dict(architecture, comfy.model_management.get_torch_device())
    for name, group in layers.items():
        rotation = {"convrot": True, "convrot_groupsize": group} if group else {}
        codes, params = TensorWiseINT8Layout.quantize(weights[f"{name}.weight"], per_channel=True, **rotation)
        marker = json.dumps({"format": "int8_tensorwise"} | rotation).encode()
        weights[f"{name}.weight"], weights[f"{name}.weight_scale"] = codes.to(home), params.scale.to(home)
        weights[f"{name}.comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
    return _load(
        architecture, {key: w if key.endswith("comfy_quant") else w.to(home) for key, w in weights.items()}, home
    )


def patched(model: Any, **options: Any) -> Any:
    """Through the real node."""
    return W8A8Patch.execute(model, **options).result[0]


def with_attention(model: Any, precision: str) -> Any:
    return W8A8Attention.execute(model, precision=precision).result[0]


def with_cudnn(model: Any) -> Any:
    """ComfyUI's own attention, with cuDNN first in its order of backends."""

    def preferring(executor: Any, *args: Any, **kwargs: Any) -> Any:
        order = sorted(comfy.ops.SDPA_BACKEND_PRIORITY, key=lambda backend: backend.name != "CUDNN_ATTENTION")
        with mock.patch.object(comfy.ops, "SDPA_BACKEND_PRIORITY", order):
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "cudnn", preferring)
    return model


def rotations(model: Any) -> dict[str, int]:
    """The layers that the node has quantized, for `load_stock_int8`."""
    return {name: layer.format.rotation for name, layer in quantized_layers(model.model.diffusion_model).items()}


def with_lora(model: Any, rank: int) -> Any:
    """A LoRA on every linear layer of every block, through the stock LoRA loader's function."""
    shapes = {}
    for name, layer in model.model.named_modules():
        if "blocks." in name and hasattr(layer, "in_features"):
            shapes[f"{name}.lora_down.weight"] = torch.Size((rank, layer.in_features))
            shapes[f"{name}.lora_up.weight"] = torch.Size((layer.out_features, rank))
    return comfy.sd.load_lora_for_models(model, None, _windows(shapes, model.offload_device, gain=0.3), 1.0, 0.0)[0]


def compiled(model: Any) -> Any:
    """Inductor on each block, with the stock compile node's wrapper and guard filter."""
    torch._dynamo.config.recompile_limit = 64  # all variants share the blocks' code, and past the limit it runs eagerly
    model = model.clone()
    blocks = [name for name, _ in model.model.named_modules() if name.rpartition(".")[0].endswith("blocks")]
    options = {"guard_filter_fn": lambda guards: ["transformer_options" not in guard.name for guard in guards]}
    set_torch_compile_wrapper(model, "inductor", options, keys=blocks)
    return model
