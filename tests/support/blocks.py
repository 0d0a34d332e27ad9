"""Single blocks of ComfyUI's models with quantized layers, and ways to run them fused and unfused."""

import contextlib
import copy
import functools

import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.flux import layers as flux
from comfy.ldm.krea2 import model as krea
from comfy.ldm.lumina import model as lumina
from comfy.ldm.minimax import model as minimax
from comfy.ldm.modules import attention
from comfy.ldm.qwen_image import model as qwen
from comfy.ldm.wan import model as wan

from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.fused.fusion import Samples
from comfyui_w8a8.nodes.host.layer import QLinear
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import plan_format, quantize
from support import patching

DEVICE = comfy.model_management.get_torch_device()
OPS = {"operations": comfy.ops.manual_cast}
SETTINGS = {"operation_settings": OPS}
_FLUX2 = dict(modulation=False, mlp_silu_act=True)

BUILDERS = {
    "flux_double": lambda: flux.DoubleStreamBlock(256, 2, 2.0, qkv_bias=True, **OPS),
    "flux_single": lambda: flux.SingleStreamBlock(256, 2, 2.0, **OPS),
    "flux2_double": lambda: flux.DoubleStreamBlock(256, 2, 2.0, proj_bias=False, **_FLUX2, **OPS),
    "flux2_single": lambda: flux.SingleStreamBlock(256, 2, 2.0, bias=False, **_FLUX2, **OPS),
    "ovis_double": lambda: flux.DoubleStreamBlock(256, 2, 2.0, yak_mlp=True, **OPS),
    "ovis_single": lambda: flux.SingleStreamBlock(256, 2, 2.0, yak_mlp=True, **OPS),
    "wan_t2v": lambda: wan.WanAttentionBlock("t2v_cross_attn", 256, 512, 2, **SETTINGS),
    "wan_i2v": lambda: wan.WanAttentionBlock("i2v_cross_attn", 256, 512, 2, cross_attn_norm=True, **SETTINGS),
    "unet": lambda: attention.BasicTransformerBlock(256, 4, 64, context_dim=512, **OPS),
    "sdxl": lambda: attention.SpatialTransformer(256, 4, 64, depth=2, context_dim=512, use_linear=True, **OPS),
    "qwen": lambda: qwen.QwenImageTransformerBlock(256, 2, 128, **OPS),
    "krea": lambda: krea.SingleStreamBlock(256, 4, 2, kvheads=2, **OPS),
    "minimax": lambda: minimax.DiTBlock(256, 2, 128, 512, 256, 1e-5, 1e-5, **OPS),
    "z_image": lambda: lumina.JointTransformerBlock(0, 256, 2, 2, 256, 2.0, 1e-5, True, True, True, **SETTINGS),
    "lumina_refiner": lambda: lumina.JointTransformerBlock(0, 256, 4, 2, 256, 2.0, 1e-5, True, False, **SETTINGS),
}


def quantized(block, dtype=torch.float32, scheme="int8_weight", keep=()):
    """Fills the block with noise and quantizes its linear layers. Weight-only layers in float32 compare exactly."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in block.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        weight.data = values / weight.shape[1] ** 0.5 if weight.dim() == 2 else values * 0.2 + ("norm" in name)
    block.requires_grad_(False).eval().to(DEVICE, dtype)
    for name, layer in list(block.named_modules()):
        if isinstance(layer, torch.nn.Linear) and name not in keep:
            weight = quantize(layer.weight, plan_format(scheme, *layer.weight.shape))
            block.set_submodule(name, QLinear(name, weight, layer.bias, dtype))
    return block


def build(name, **settings):
    return quantized(BUILDERS[name](), **settings)


def examples(block, dtype=torch.float32):
    return list(fused.family_fusion(block).examples(block, Samples(DEVICE, dtype)))


@torch.inference_mode()
def call(block, arguments, **keywords):
    """The block's results as one flat tensor, and how many of its layers its family's forward handed a norm."""
    absorbed = []
    fused.journal.start_run()

    def counting(run):
        @functools.wraps(run)
        def counted(runner, feed, weight, bias, side=None, sink=None):
            absorbed.append(feed.prologue.norm is not None)
            return run(runner, feed, weight, bias, side, sink)

        return counted

    with patching.replaced(Runner, "run", counting):
        result = block(*copy.deepcopy(arguments), **keywords)
    entries = list(fused.journal.entries.values())
    if any(entry.aside for entry in entries) or not any(entry.by_family for entry in entries):
        absorbed.clear()
    return torch.cat([part.flatten() for part in (result if isinstance(result, tuple) else (result,))]), sum(absorbed)


@contextlib.contextmanager
def unfused(block):
    """ComfyUI's own forwards, with whatever has been hooked or patched since the block was fused."""
    classes = {module: type(module) for module in block.modules()}
    for module in classes:
        module.__class__ = fused.stock_class(module)
    try:
        yield
    finally:
        for module, cls in classes.items():
            module.__class__ = cls


def call_stock(block, arguments, **keywords):
    with unfused(block):
        return call(block, arguments, **keywords)[0]
