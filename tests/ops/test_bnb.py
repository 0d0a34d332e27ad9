"""The `bnb` backend against the real bitsandbytes, on the GPU where there is one."""

import sys

import pytest
import torch
from torch import nn

from comfyui_w8a8 import QuantLinear, quantize_model
from comfyui_w8a8.ops.convert import options

bitsandbytes = pytest.importorskip("bitsandbytes", reason="the optional bitsandbytes package is not installed")


@pytest.fixture
def linear(kernel_device):
    torch.manual_seed(0)
    return nn.Linear(256, 136).half().to(kernel_device).requires_grad_(False)


def with_outlier(linear, size, dtype=torch.float16):
    x = torch.randn(40, 256).to(linear.weight.device, dtype)
    x[:, 7] = size
    return x


def error(y, expected):
    return float((y.float() - expected.float()).norm() / expected.float().norm())


def test_equals_the_packages_own_layer_on_the_same_codes(linear):
    layer = QuantLinear.from_linear(linear, backend="bnb", scheme="int8_row")
    theirs = bitsandbytes.nn.Linear8bitLt(256, 136, has_fp16_weights=False, threshold=6.0).eval()
    theirs.bias = linear.bias
    theirs.state.CB, theirs.state.SCB = layer.codes, layer.scale[:, 0] * 127
    theirs.weight = bitsandbytes.nn.Int8Params(layer.codes, requires_grad=False, has_fp16_weights=False)
    x = with_outlier(linear, 6.5)
    x[:, 9] = 5.9
    assert error(layer(x), theirs(x)) < 1e-3  # it rounds to float16 before it adds the outliers
    assert layer.runner.kernels == {"llm_int8_bnb"}


def test_outlier_columns_escape_rounding(linear):
    linear.weight[:, 7] = 0
    x = with_outlier(linear, 300)
    mixed, plain = (QuantLinear.from_linear(linear, backend=name, scheme="int8_row") for name in ("bnb", "int_mm"))
    assert error(mixed(x), linear(x)) < 0.015
    assert error(plain(x), linear(x)) > 0.3


@pytest.mark.parametrize("scheme", ["int8_convrot", "int8_row", "int8_tensor"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_schemes_and_dtypes_with_a_zero_row_and_strided_input(linear, scheme, dtype):
    linear = linear.to(dtype)
    x = torch.cat([with_outlier(linear, 9, dtype)] * 2, 1)[:, :256]
    x[3] = 0
    before = x.clone()
    layer = QuantLinear.from_linear(linear, backend="bnb", scheme=scheme)
    y = layer(x)
    assert y.dtype == dtype
    assert 0 < error(y, linear(x)) < 0.02
    assert error(y[3], linear.bias) < 0.005
    assert error(layer(x[:1]), linear(x[:1])) < 0.02
    assert torch.equal(x, before)


def test_bfloat16_input_past_the_range_of_float16(linear):
    linear = linear.bfloat16()
    x = with_outlier(linear, 1e6, torch.bfloat16)
    assert error(QuantLinear.from_linear(linear, backend="bnb", scheme="int8_row")(x), linear(x)) < 0.02


def test_bfloat16_output_past_the_range_of_float16(linear):
    linear = linear.bfloat16()
    linear.weight.mul_(1e6)
    x = with_outlier(linear, 1, torch.bfloat16)
    assert error(QuantLinear.from_linear(linear, backend="bnb", scheme="int8_row")(x), linear(x)) < 0.02


def test_without_the_package_it_says_what_to_install(monkeypatch, linear):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(options, "bnb_import_obstacle", options.bnb_import_obstacle.__wrapped__)
    model = nn.Sequential(linear)
    with pytest.raises(ValueError, match="pip install -U bitsandbytes"):
        quantize_model(model, backend="bnb")
    assert model[0] is linear


def test_refuses_a_scheme_that_is_not_row_scaled_int8(linear):
    with pytest.raises(ValueError, match="'bnb' cannot run scheme 'fp8_dynamic'"):
        QuantLinear.from_linear(linear, backend="bnb", scheme="fp8_dynamic")
