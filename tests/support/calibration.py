"""A small model with correlated inputs and layers of known importance, which is what calibration feeds on."""

import torch
from torch import nn

from comfyui_w8a8 import calibrate
from comfyui_w8a8.ops.convert.losses import decibels


class Stack(nn.Module):
    """The sum of one linear layer a gain, each on the same input. Layer i is `blocks.i.fc`."""

    def __init__(self, gains=(1, 1, 1), width=128, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.gains = gains
        self.blocks = nn.ModuleList(nn.ModuleDict({"fc": nn.Linear(width, width, bias=False)}) for _ in gains)
        self.requires_grad_(False)
        for block in self.blocks:
            block.fc.weight.normal_(std=width**-0.5, generator=generator)

    def forward(self, x):
        return sum(gain * block.fc(x) for gain, block in zip(self.gains, self.blocks, strict=True))


def inputs(tokens, seed=0, width=128):
    """Rows whose spectrum falls off as real activations' does. Every seed draws from the same distribution."""
    mixing = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(99))).Q
    draws = torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed))
    return (draws * torch.arange(1, width + 1) ** -0.8) @ mixing


def calibrated(model):
    weight = model.blocks[0].fc.weight
    return calibrate(model, lambda: model(inputs(2048).to(weight)))


def snr(model, reference):
    """In dB, on inputs that no calibration saw."""
    x = inputs(512, seed=7).to(reference.blocks[0].fc.weight)
    expected = reference(x).float()
    return decibels(float((model(x).float() - expected).norm() / expected.norm()))
