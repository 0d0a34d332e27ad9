"""Rounding a slightly changed weight again keeps the change."""

from dataclasses import replace

import pytest
import torch

from comfyui_w8a8.kernels.quantize.rotation import apply_blocks
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops import sparsity
from comfyui_w8a8.ops.convert.requantize import is_original, requantize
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


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_that_do_not_change_keep_their_bits(scheme):
    weight = quantize(noise(N, K), plan_format(scheme, N, K))
    before = dequantize(weight)
    assert requantize(0.3 * before + 0.7 * before, weight, seed=1) is weight
    changed = before.clone()
    changed[:128] += noise(128, K, seed=1) / 500
    assert torch.equal(dequantize(requantize(changed, weight, seed=1))[128:], before[128:])


@pytest.mark.parametrize("size", [0.002, 0.02, 0.3])
@pytest.mark.parametrize("scheme", ["fp8_static", "int8_row"])
def test_it_is_never_worse_than_comfyuis_own_rounding(scheme, size):
    from comfy.quant_ops import QuantizedTensor

    weight = quantize(noise(N, K), plan_format(scheme, N, K))
    gain, error, _ = surviving_share(weight, size)
    before = dequantize(weight)
    wanted = before + noise(N, K, seed=1) * size * before.std()
    layout, settings = (
        ("TensorCoreFP8Layout", {}) if "fp8" in scheme else ("TensorWiseINT8Layout", {"per_channel": True})
    )
    stock = QuantizedTensor.from_float(wanted, layout, scale="recalculate", stochastic_rounding=7, **settings)
    assert gain == pytest.approx(1, abs=0.03)
    assert error <= 1.01 * float((stock.dequantize() - wanted).norm() / before.norm())


def test_a_file_s_single_fp8_scale_stays_single():
    weight = quantize(noise(N, K), plan_format("fp8_static", N, K))
    weight = replace(weight, format=plan_format("fp8_dynamic", N, K))
    for size in (0.01, 0.5):
        result = surviving_share(weight, size)[2]
        assert (result.scale.numel(), result.format) == (1, weight.format)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_the_unchanged_float_weight_passes_for_the_original(scheme):
    w = noise(N, K)
    weight = quantize(w, plan_format(scheme, N, K))
    assert is_original(w, weight)
    assert not is_original(w + noise(N, K, seed=1) / 1000, weight)
    assert not is_original(dequantize(weight), weight)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_can_be_widened(scheme):
    weight = quantize(noise(N, K), plan_format(scheme, N, K))
    rounding_error = (dequantize(weight) - noise(N, K)).std()
    wider = torch.cat([dequantize(weight), noise(N, 64, seed=1)], 1)
    assert (dequantize(requantize(wider, weight, seed=1)) - wider).std() < 1.6 * rounding_error


def test_the_seed_fixes_the_codes():
    weight = quantize(noise(N, K), plan_format("int8_convrot", N, K))
    changed = dequantize(weight) + noise(N, K, seed=2) / 1000
    first, again, other = (requantize(changed, weight, seed).codes for seed in (1, 1, 2))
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
