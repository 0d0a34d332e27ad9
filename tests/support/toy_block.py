"""A block whose forward a test writes."""

import comfy.ops
from torch import nn

from comfyui_w8a8.kernels.runtime.table import noise
from support import blocks

WIDTH, TOKENS = 64, 12


class Block(nn.Module):
    """Runs `body(self, x, m, ...)`, for tokens x and modulation m."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.a, self.b, self.c = (comfy.ops.manual_cast.Linear(WIDTH, WIDTH) for _ in range(3))
        self.wide = comfy.ops.manual_cast.Linear(2 * WIDTH, WIDTH)
        self.norm, self.rms = comfy.ops.manual_cast.LayerNorm(WIDTH), comfy.ops.manual_cast.RMSNorm(WIDTH, eps=1e-6)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def inputs(seed=0, batch=2):
    return noise(batch, TOKENS, WIDTH, seed=seed).to(blocks.DEVICE), noise(batch, 1, WIDTH, seed=9).to(blocks.DEVICE)
