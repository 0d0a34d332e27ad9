"""The metric that calibrated conversions minimise: a weight error E costs trace(E H E^T)."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.quantize.rotation import rotate
from ...kernels.runtime.memory import row_chunks
from .statistics import decode_rows


def hessian(codes: Tensor, rotation: int = 0) -> Tensor:
    """Float32 [K, K]: the second moment of the encoded rows, shrunk towards its diagonal, in the rotated basis."""
    count, width = codes.shape
    h = torch.zeros((width, width), dtype=torch.float32, device=codes.device)
    for rows in row_chunks(count, width):
        x = decode_rows(codes[rows])
        h.addmm_(x.T, x, alpha=1 / count)
    # A sample that is small beside the width shows correlations that are not there, and a fit would lean on them.
    # The floor is for channels that the sample never saw active.
    diagonal = h.diagonal()
    floor = 0.01 * diagonal.median() + 1e-3
    diagonal.mul_(1 + min(max(0.6 * width / count, 0.03), 1.5)).add_(floor)
    if rotation:
        for side in (h, h.T):
            for rows in row_chunks(width, width):
                side[rows] = rotate(side[rows], rotation)
    return h


def output_error(weight: Tensor, approximation: Tensor, codes: Tensor) -> float:
    """The relative error of the layer's output on the encoded rows, when `approximation` stands for `weight`."""
    x = decode_rows(codes)
    exact = x @ weight.T
    return float((x @ approximation.T - exact).norm() / exact.norm().clamp_min(1e-30))
