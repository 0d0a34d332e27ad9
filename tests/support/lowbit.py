"""Random weights in every weight-only format."""

from dataclasses import replace

import torch

from comfyui_w8a8.ops import sparsity
from comfyui_w8a8.ops.schemes import plan_format, quantize

# name: (scheme, group, 2:4)
FORMATS = {
    "int8": ("int8_weight", 0, False),
    "int8_tensor": ("int8_tensor", 0, False),
    "int8:64": ("int8_weight", 64, False),
    "int4": ("int4_weight", 128, False),
    "int4:32": ("int4_weight", 32, False),
    "int4:64": ("int4_weight", 64, False),
    "int4:256": ("int4_weight", 256, False),
    "int4:channel": ("int4_weight", 0, False),
    "fp6": ("fp6_weight", 0, False),
    "fp5": ("fp5_weight", 0, False),
    "int8_2:4": ("int8_weight", 0, True),
    "int8:128_2:4": ("int8_weight", 128, True),
    "int4_2:4": ("int4_weight", 128, True),
    "int4:channel_2:4": ("int4_weight", 0, True),
}
# One of each way to unpack.
MAIN = ("int8", "int4", "fp6", "fp5", "int8_2:4", "int4_2:4")


def format_of(name, n, k):
    scheme, group, sparse = FORMATS[name]
    return replace(plan_format(scheme, n, k), group=group, sparse=sparse)


def noise(*shape, device="cpu", seed=0):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


def float_weight(name, n, k, device="cpu"):
    """Rows and stretches of columns differ in size, so that a scale read from the wrong place shows."""
    w = 0.02 * noise(n, k, device=device) * (0.5 * noise(n, 1, device=device, seed=1)).exp()
    w *= 1 + torch.arange(k, device=device) // 32 % 5 / 4
    return w * sparsity.magnitude_mask(w) if FORMATS[name][2] else w


def weight(name, n, k, device="cpu"):
    return quantize(float_weight(name, n, k, device), format_of(name, n, k))


def mean_relative_error(result, expected):
    return float((result.float() - expected.float()).abs().mean() / expected.float().abs().mean())
