"""Rounding a slightly changed weight again keeps the change."""

from dataclasses import replace

import pytest
import torch

from comfyui_w8a8.kernels.quantize.rotation import apply_blocks
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops import sparsity
from comfyui_w8a8.ops.convert.requantize import requantize
from comfyui_w8a8.ops.schemes import SCHEMES, dequantize, plan_format, quantize

N, K = 512, 1024


def surviving_share(weight, size):
    """Changes the weight by `size` of its norm. Returns the gain of that change, the error, and the new weight."""
    before = dequantize(weight)
    change = noise(N, K, seed=1) * size * before.std()
    result = requantize(before + change, weight, seed=7)
    after = dequantize(result)
    gain = ((after - before) * change).sum() / change.square().sum()
    return float(gain), float((after - before - change).norm() / before.norm()), result


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fifth_of_the_rounding_error_survives(scheme):
    w = noise(N, K)
    weight = quantize(w, plan_format(scheme, N, K))
    rounding_error = float((dequantize(weight) - w).norm() / w.norm())
    gain, error, result = surviving_share(weight, rounding_error / 5)
    assert gain == pytest.approx(1, abs=0.03 if scheme.startswith("int8") else 0.2)
    assert error < rounding_error * (1.2 if scheme.startswith("int8") else 2.2)
    assert result.format == weight.format
    assert all(tensor.shape == getattr(weight, name).shape for name, tensor in result.tensors().items())


def test_the_seed_fixes_the_codes():
    weight = quantize(noise(N, K), plan_format("int8_convrot", N, K))
    first, again, other = (requantize(noise(N, K, seed=2), weight, seed).codes for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_calibrated_parts_are_kept_and_pruned_weights_come_back_dense():
    w = noise(N, K)
    weight = quantize(w * sparsity.magnitude_mask(w), replace(plan_format("int8_row", N, K), sparse=True))
    basis = torch.linalg.qr(noise(16, 16))[0]
    weight = replace(weight, input_gain=noise(K).abs() + 0.5, basis=basis, down=noise(4, K), up=noise(N, 4) / 8)
    assert not torch.allclose(apply_blocks(w, basis), apply_blocks(w, basis.T))
    gain, error, result = surviving_share(weight, 0.002)
    assert gain == pytest.approx(1, abs=0.05)
    assert error < 0.01
    assert (result.meta, result.format.sparse) == (None, False)
    assert all(getattr(result, name) is getattr(weight, name) for name in ("input_gain", "basis", "down", "up"))
