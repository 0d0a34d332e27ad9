"""Which quantized layers a card that is too small should stream.

An upload is free while kernels run, so each block should stream about as many bytes as any other. ComfyUI evicts the
smallest layers first, which leaves the link idle in one kind of block and the GPU idle in another.
"""

from __future__ import annotations

import re
from collections import defaultdict

import torch

from .layer import QLinear, quantized_layers

_BLOCK = re.compile(r".*blocks?\.\d+(?=\.)|.*?\.\d+(?=\.)")
_GOLDEN_RATIO = 0.6180339887  # its multiples are spread evenly over [0, 1), however few are taken


def eviction_order(model: torch.nn.Module) -> list[QLinear]:
    """Any number of the first layers in it are spread evenly over the blocks."""
    blocks: dict[str, list[QLinear]] = defaultdict(list)
    for name, layer in quantized_layers(model).items():
        blocks[block[0] if (block := _BLOCK.match(name)) else ""].append(layer)
    levels: dict[QLinear, float] = {}  # what every block streams when this layer's turn comes
    for index, layers in enumerate(blocks.values()):
        streamed, share = 0, (index + 1) * _GOLDEN_RATIO % 1
        for layer in sorted(layers, key=lambda layer: layer.quant.nbytes):
            levels[layer] = streamed + share * layer.quant.nbytes
            streamed += layer.quant.nbytes
    return sorted(levels, key=levels.__getitem__)
