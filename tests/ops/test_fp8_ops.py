"""The FP8 quantizer and GEMM as `torch.library` ops."""

import pytest
import torch

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops.library.fp8 import fp8_quant, gemm_fp8

E4M3 = torch.float8_e4m3fn
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def error(y, expected):
    return (y.float() - expected).norm() / expected.norm()


@pytest.mark.parametrize("static", [None, 0.02])
def test_quantizer(static):
    x, scale = noise(10, 512).view(2, 5, 512).to(DEVICE), static and torch.tensor(static, device=DEVICE)
    torch.library.opcheck(fp8_quant, (x, scale, "situ"))
    codes, scales = fp8_quant(x, scale)
    rows = x.flatten(0, 1)
    torch.testing.assert_close(scales, scale.expand(10) if static else rows.abs().amax(1) / 448)
    assert codes.dtype == E4M3 and 0 < error(codes.float() * scales[:, None], rows) < 0.03


@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize("scales", [(), (144, 1)])
def test_gemm(tokens, scales):
    a, a_scale = fp8_quant(noise(37, 256)[:tokens].to(DEVICE))
    b, bias = noise(144, 256, seed=1).to(DEVICE, E4M3), noise(144, seed=2).to(DEVICE)
    b_scale = (torch.linspace(0.1, 1, 144).view(scales) if scales else torch.tensor(0.3)).to(DEVICE, torch.bfloat16)
    rest = b_scale, bias, torch.float32
    # The schema check compares the inputs before and after, which torch cannot do for FP8 tensors.
    torch.library.opcheck(gemm_fp8, (a.view(torch.uint8), a_scale, b.view(torch.uint8), *rest))
    torch.library.opcheck(gemm_fp8, (a, a_scale, b, *rest), test_utils=("test_faketensor", "test_aot_dispatch_dynamic"))
    expected = (a.float() * a_scale[:, None]) @ (b.float() * b_scale.float()).T + bias
    torch.testing.assert_close(gemm_fp8(a, a_scale, b, *rest), expected, rtol=1e-2, atol=0.1)


def test_operands_that_do_not_fit_are_refused():
    a, a_scale = fp8_quant(noise(4, 32))
    with pytest.raises(ValueError, match=r"takes torch\.float8_e4m3fn"):
        gemm_fp8(a, a_scale, a.view(torch.int8), a_scale, None, torch.float32)
    with pytest.raises(ValueError, match=r"b_scale as \(4,\)"):
        gemm_fp8(a, a_scale, a, a_scale[:3], None, torch.float32)
    with pytest.raises(ValueError, match=r"static_scale as \(\)"):
        fp8_quant(noise(4, 32), a_scale)
