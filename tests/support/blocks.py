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

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host import fused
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


class Samples:
    """Random arguments, in batches of two. Two instances give the same values in the same order."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self._drawn = device, dtype, 0

    def normal(self, *shape, dtype=None):
        self._drawn += 1
        return noise(*shape, seed=self._drawn).to(self.device, dtype or self.dtype)

    def tokens(self, count, width=256):
        """Off centre and off unit size, so that no norm can pass for another or for none."""
        return self.normal(2, count, width) * 0.7 + 0.3

    def rotations(self, count, head_dim=128, batch=2):
        """A RoPE table as Flux lays it out: float32 [batch, 1, count, head_dim / 2, 2, 2]."""
        angle = self.normal(batch, 1, count, head_dim // 2, dtype=torch.float32)
        return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))


def _flux(block, s, other):
    double = isinstance(block, flux.DoubleStreamBlock)
    streams = (s.tokens(16), s.tokens(8))[: 1 + double]
    mods, count = [flux.ModulationOut(*(s.tokens(1) for _ in range(3))) for _ in range(4)], 16 + 8 * double
    vec = s.normal(2, 256) if block.modulation else (mods[:2], mods[2:]) if double else mods[0]
    return *streams, vec, *((None, s.normal(2, count, count)) if other else (s.rotations(count), None))


def _wan(_, s, by_frame):
    e = s.normal(2, *((2, 6) if by_frame else (6,)), 256) * 0.3
    return s.tokens(16), e, s.rotations(16, batch=1).movedim(1, 2), s.tokens(16), 8


def _qwen(_, s, masked):
    return s.tokens(16), s.tokens(8), s.normal(2, 8) if masked else None, s.normal(2, 256), s.rotations(24)


def _krea(_, s, masked):
    return s.tokens(16), s.tokens(1, 6 * 256), s.rotations(16, 64), s.normal(2, 16, 16) if masked else None


def _minimax(_, s, __):
    table = s.rotations(32, 96, batch=1).movedim(1, 2).to(s.dtype)
    return s.tokens(32)[0], s.normal(2, 256), [(0, 3, 1), (3, 12, 5), (12, 32, 0)], table


def _lumina(block, s, masked):
    mask, vec = s.normal(2, 16, 16) if masked else None, s.normal(2, 256) if block.modulation else None
    return s.tokens(16), mask, s.rotations(16, block.head_dim).movedim(1, 2), vec


def _unet(block, s, _):
    return s.normal(2, 256, 4, 6) if isinstance(block, attention.SpatialTransformer) else s.tokens(16), s.tokens(8, 512)


_ARGUMENTS = {flux: _flux, wan: _wan, qwen: _qwen, krea: _krea, minimax: _minimax, lumina: _lumina, attention: _unet}


def examples(block, dtype=torch.float32):
    """Arguments for the usual call of one of `BUILDERS`, and for another kind of call."""
    make = next(make for module, make in _ARGUMENTS.items() if module.__name__ == type(block).__module__)
    return [make(block, Samples(DEVICE, dtype), other) for other in (False, True)]


@torch.inference_mode()
def call(block, arguments, **keywords):
    """The block's results as one flat tensor, and how many of its layers were handed a norm."""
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
