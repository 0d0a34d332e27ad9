"""Both quantizer kernels against the reference: Triton's everywhere, the CUDA one on a GPU."""

import pytest
import torch

from comfyui_w8a8.kernels.quantize.prologue import ACTIVATIONS, PLAIN, Prologue
from comfyui_w8a8.kernels.quantize.quantize_cuda import act_quant_cuda
from comfyui_w8a8.kernels.quantize.quantize_triton import act_quant
from comfyui_w8a8.kernels.quantize.ref import act_quant_ref
from comfyui_w8a8.kernels.quantize.rotation import rotation_group
from comfyui_w8a8.kernels.runtime.table import noise


@pytest.fixture(params=[act_quant, pytest.param(act_quant_cuda, marks=pytest.mark.gpu)], ids=["triton", "cuda"])
def kernel(request):
    return request.param


@pytest.fixture
def half(kernel_device):
    """Random 16-bit values. The interpreter gets bfloat16 wrong, so it is tested on the GPU."""
    dtype = torch.bfloat16 if kernel_device == "cuda" else torch.float16
    return lambda *shape, seed=0: noise(*shape, seed=seed).to(kernel_device, dtype)


def check(kernel, x, prologue=PLAIN, rotation=0, rows=slice(None)):
    codes, scales = kernel(x, prologue, rotation, torch.int8, None)
    expected, expected_scales = act_quant_ref(x[rows], prologue, rotation)
    torch.testing.assert_close(scales[rows], expected_scales, rtol=2e-3, atol=0)
    off = (codes[rows].int() - expected).abs()
    assert off.max() <= 1  # a value on the boundary between two codes
    assert off.float().mean() < 0.03


@pytest.mark.parametrize("k", [8, 48, 200, 320, 768, 3072, 13824, 20480])
def test_widths(kernel, half, k):
    check(kernel, half(5, k), rotation=rotation_group(k))


@pytest.mark.parametrize(("k", "rotation"), [(1, 0), (131, 0), (36, 4), (2048, 1024), (65536, 256)])
def test_triton_takes_any_width_in_float32(kernel_device, k, rotation):
    check(act_quant, noise(2, k).to(kernel_device), rotation=rotation)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_activations(kernel, half, act):
    check(kernel, 3 * half(4, 1536), Prologue(act=act), 256)


@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu"])
def test_head_is_not_activated(kernel, half, act):
    check(kernel, half(4, 2048)[:, 512:], Prologue(act=act, head=half(4, 512, seed=1)[:, :256]), 256)


@pytest.mark.parametrize("k", [320, 17408])
@pytest.mark.parametrize("norm", ["layer", "rms", None])
def test_norm_and_modulation_for_each_batch_item(kernel, half, norm, k):
    scale, shift = half(2, 2 * k, seed=1).chunk(2, 1)
    check(kernel, half(4, k) + 3, Prologue(norm=norm, scale=scale, shift=shift, offset=1.0), 64)


def test_float32_scale_without_a_shift(kernel, half):
    check(kernel, half(4, 512), Prologue(norm="rms", scale=half(512, seed=1).float()), 256)


def test_empty_and_zero_rows(kernel, half):
    codes, scales = kernel(half(0, 256), PLAIN, 256, torch.int8, None)
    assert codes.shape == (0, 256) and scales.shape == (0,)
    codes, scales = kernel(half(1, 256) * 0, PLAIN, 256, torch.int8, None)
    assert not codes.any() and 0 < scales.item() < 1e-20


def test_extreme_values(kernel, half):
    x = half(3, 256).sign()
    x[0] *= min(torch.finfo(x.dtype).max, 1e36)
    x[1] *= 1e-7
    check(kernel, x, rotation=256)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_value_reaches_its_own_token_only(kernel, half, bad):
    x = half(3, 1024)
    x[1, 700] = bad
    _, scales = kernel(x, PLAIN, 256, torch.int8, None)
    assert scales.isfinite().tolist() == [True, False, True]


def test_ties_round_to_even(kernel, half):
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, -127]]).to(half(1))
    assert kernel(x, PLAIN, 0, torch.int8, None)[0].tolist() == [[127, 0, 2, 2, 0, -2, -2, -127]]


def test_float_output(kernel, half):
    x, prologue = half(3, 512), Prologue(act="silu")
    expected = act_quant_ref(x, prologue, 256, torch.float32)[0]
    torch.testing.assert_close(kernel(x, prologue, 256, x.dtype, None)[0].float(), expected, rtol=1e-2, atol=4e-3)


def test_situ_is_accurate_near_zero_and_finite_far_out(kernel, half):
    values = torch.tensor([0, 0.01, -0.01, 0.9, -1.1, 6.5, -6, 6e4, -6e4, 100, -5, 20, 0.1, -0.2, 3, -3]).to(half(1))
    hidden, gate = torch.meshgrid(values, values, indexing="ij")
    y = kernel(torch.cat([hidden, gate], 1), Prologue(act="situ"), 0, values.dtype, None)[0]
    expected = 4 * (gate.double() / 4).tanh() * gate.double().sigmoid() * 25 * (hidden.double() / 25).tanh()
    torch.testing.assert_close(y.double(), expected, rtol=6e-3, atol=1e-7)


def test_situ_in_float32(kernel_device):
    x = torch.logspace(-15, 38, 512, device=kernel_device)[None].repeat(2, 2) * torch.tensor([[1], [-1]]).to(
        kernel_device
    )
    hidden, gate = x.double().chunk(2, 1)
    expected = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (hidden / 25).tanh()
    y = act_quant(x, Prologue(act="situ"), 0, torch.float32, None)[0]
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=1e-36)


@pytest.mark.gpu
@pytest.mark.parametrize("static", [None, 0.004])
def test_fp8_codes(kernel, half, static):
    x, scale = half(5, 1024), static and torch.tensor(static, device="cuda")
    codes, scales = kernel(x, PLAIN, 0, torch.float8_e4m3fn, scale)
    expected, expected_scales = act_quant_ref(x, PLAIN, 0, torch.float8_e4m3fn, scale)
    torch.testing.assert_close(scales, expected_scales)
    assert (codes.float() != expected.float()).float().mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("act", [None, "swiglu"])
def test_offsets_past_two_to_the_31(kernel, act):
    x = torch.zeros(131073, 16384, dtype=torch.float16, device="cuda")
    x[-2:].normal_()
    check(kernel, x, Prologue(act=act), 256, slice(-2, None))
