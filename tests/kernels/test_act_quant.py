"""Both quantizer kernels against the reference: Triton's everywhere, the CUDA one on a GPU."""

import pytest
import torch

from comfyui_w8a8.kernels.quantize.prologue import ACTIVATIONS, PLAIN, Prologue
from comfyui_w8a8.kernels.quantize.ref import act_quant_ref
from comfyui_w8a8.kernels.quantize.rotation import hadamard, rotation_group
from comfyui_w8a8.kernels.runtime.table import noise
from support.kernels import on

every_kernel = on("quantize_triton", "quantize_cuda", "quantize_cuda@turing")


@pytest.fixture
def half(kernel_device):
    """Random 16-bit values. The interpreter gets bfloat16 wrong, so it is tested on the GPU."""
    dtype = torch.bfloat16 if kernel_device == "cuda" else torch.float16
    return lambda *shape, seed=0: noise(*shape, seed=seed).to(kernel_device, dtype)


def check(kernel, x, prologue=PLAIN, rotation=0, rows=slice(None)):
    codes, scales = kernel(x, prologue, None, rotation=rotation, codes=torch.int8)
    expected, expected_scales = act_quant_ref(x[rows], prologue, rotation)
    torch.testing.assert_close(scales[rows], expected_scales, rtol=2e-3, atol=0)
    off = (codes[rows].int() - expected).abs()
    assert off.max() <= 1  # a value on the boundary between two codes
    assert off.float().mean() < 0.03


@pytest.mark.parametrize("k", [8, 48, 200, 320, 768, 3072, 13824, 20480])
@every_kernel
def test_widths(kernel, half, k):
    check(kernel, half(5, k), rotation=rotation_group(k))


@pytest.mark.parametrize(("k", "rotation"), [(1, 0), (131, 0), (36, 4), (2048, 1024), (65536, 256)])
@on("quantize_triton")
def test_triton_takes_any_width_in_float32(kernel, kernel_device, k, rotation):
    check(kernel, noise(2, k).to(kernel_device), rotation=rotation)


@pytest.mark.parametrize("act", ACTIVATIONS)
@every_kernel
def test_activations(kernel, half, act):
    check(kernel, 3 * half(4, 1536), Prologue(act=act), 256)


@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu"])
@every_kernel
def test_head_is_not_activated(kernel, half, act):
    check(kernel, half(4, 2048)[:, 512:], Prologue(act=act, head=half(4, 512, seed=1)[:, :256]), 256)


@every_kernel
def test_an_activation_times_a_row_for_each_token(kernel, half):
    """A gated MLP whose halves come from two layers."""
    check(kernel, 3 * half(4, 512), Prologue(act="silu", scale=half(4, 512, seed=1)), 256)


@pytest.mark.parametrize("k", [320, 17408])
@pytest.mark.parametrize("norm", ["layer", "rms", None])
@every_kernel
def test_norm_and_modulation_for_each_batch_item(kernel, half, norm, k):
    scale, shift = half(2, 2 * k, seed=1).chunk(2, 1)
    check(kernel, half(4, k) + 3, Prologue(norm=norm, scale=scale, shift=shift, offset=1.0), 64)


@every_kernel
def test_float32_scale_without_a_shift(kernel, half):
    check(kernel, half(4, 512), Prologue(norm="rms", scale=half(512, seed=1).float()), 256)


@every_kernel
def test_a_row_of_zeros(kernel, half):
    codes, scales = kernel(half(1, 256) * 0, PLAIN, None, rotation=256, codes=torch.int8)
    assert not codes.any() and 0 < scales.item() < 1e-20


@every_kernel
def test_extreme_values(kernel, half):
    x = half(3, 256).sign()
    x[0] *= min(torch.finfo(x.dtype).max, 1e36)
    x[1] *= 1e-7
    check(kernel, x, rotation=256)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@every_kernel
def test_a_bad_value_reaches_its_own_token_only(kernel, half, bad):
    x = half(3, 1024)
    x[1, 700] = bad
    _, scales = kernel(x, PLAIN, None, rotation=256, codes=torch.int8)
    assert scales.isfinite().tolist() == [True, False, True]


@every_kernel
def test_ties_round_to_even(kernel, half):
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, -127]]).to(half(1))
    assert kernel(x, PLAIN, None, rotation=0, codes=torch.int8)[0].tolist() == [[127, 0, 2, 2, 0, -2, -2, -127]]


@every_kernel
def test_float_output(kernel, half):
    x, prologue = half(3, 512), Prologue(act="silu")
    expected = act_quant_ref(x, prologue, 256, torch.float32)[0] / (16 if x.dtype == torch.float16 else 1)
    torch.testing.assert_close(
        kernel(x, prologue, None, rotation=256, codes=x.dtype)[0].float(), expected, rtol=1e-2, atol=4e-3
    )


@every_kernel
def test_situ_is_accurate_near_zero_and_finite_far_out(kernel, half):
    values = torch.tensor([0, 0.01, -0.01, 0.9, -1.1, 6.5, -6, 6e4, -6e4, 100, -5, 20, 0.1, -0.2, 3, -3]).to(half(1))
    hidden, gate = torch.meshgrid(values, values, indexing="ij")
    y = kernel(torch.cat([hidden, gate], 1), Prologue(act="situ"), None, rotation=0, codes=values.dtype)[0]
    expected = 4 * (gate.double() / 4).tanh() * gate.double().sigmoid() * 25 * (hidden.double() / 25).tanh()
    torch.testing.assert_close(y.double(), expected, rtol=6e-3, atol=1e-7)


@on("quantize_triton")
def test_situ_in_float32(kernel, kernel_device):
    x = torch.logspace(-15, 38, 512, device=kernel_device)[None].repeat(2, 2) * torch.tensor([[1], [-1]]).to(
        kernel_device
    )
    hidden, gate = x.double().chunk(2, 1)
    expected = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (hidden / 25).tanh()
    y = kernel(x, Prologue(act="situ"), None, codes=torch.float32)[0]
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=1e-36)


@pytest.mark.gpu
@pytest.mark.parametrize("static", [None, 0.004])
@on("quantize_triton", "quantize_cuda")
def test_fp8_codes(kernel, half, static):
    x, scale = half(5, 1024), static and torch.tensor(static, device="cuda")
    codes, scales = kernel(x, PLAIN, scale, rotation=0, codes=torch.float8_e4m3fn)
    expected, expected_scales = act_quant_ref(x, PLAIN, 0, torch.float8_e4m3fn, scale)
    torch.testing.assert_close(scales, expected_scales)
    assert (codes.float() != expected.float()).float().mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("act", [None, "swiglu"])
@every_kernel
def test_offsets_past_two_to_the_31(kernel, act):
    x = torch.zeros(131073, 16384, dtype=torch.float16, device="cuda")
    x[-2:].normal_()
    check(kernel, x, Prologue(act=act), 256, slice(-2, None))


@every_kernel
@pytest.mark.parametrize(("k", "rotation"), [(48, 16), (320, 64), (4096, 256), (10240, 256)])
def test_float32_input(kernel, kernel_device, k, rotation):
    x, scale = noise(5, 2 * k).to(kernel_device), noise(k, seed=1).to(kernel_device)
    check(kernel, x[:, :k], Prologue(norm="rms", scale=scale), rotation)
    check(kernel, x, Prologue(act="geglu"), rotation)
    y = kernel(x[:, k:], PLAIN, None, rotation=rotation, codes=torch.float32)[0]
    torch.testing.assert_close(y, act_quant_ref(x[:, k:], PLAIN, rotation, torch.float32)[0], rtol=0, atol=1e-5)


@every_kernel
def test_a_rotation_cannot_overflow_float16(kernel, kernel_device):
    x = 6e4 * hadamard(256)[:2].sign().to(kernel_device, torch.float16)  # all of a row lands on one value
    y = kernel(x, PLAIN, None, rotation=256, codes=torch.float16)[0]
    torch.testing.assert_close(y.float(), 6e4 * torch.eye(2, 256, device=kernel_device), rtol=1e-3, atol=1)


@every_kernel
def test_rows_that_start_anywhere(kernel, half):
    x, scale = half(4, 515)[:, 3:], half(2, 513, seed=1)[:, 1:]
    check(kernel, x, Prologue(norm="layer", scale=scale, shift=scale), 256)


@on("quantize_cuda", "quantize_cuda@turing")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_weights_get_the_codes_that_a_cpu_gives_them(kernel, dtype):
    w = noise(300, 3072).to(dtype)
    for rotation, share in ((0, 0), (256, 1e-4)):  # a rotation may sum in another order
        codes, scales = kernel(w.cuda(), PLAIN, None, rotation=rotation, exact=True)
        expected, expected_scales = act_quant_ref(w, PLAIN, rotation)
        assert (codes.cpu() != expected).float().mean() <= share
        torch.testing.assert_close(scales.cpu(), expected_scales, rtol=share / 50, atol=0)
