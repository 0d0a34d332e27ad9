"""Block INT8 and FP8 layers: their formats, the engines that run them, and their ops."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.runtime.device import Card
from comfyui_w8a8.kernels.runtime.obstacles import triton_obstacle
from comfyui_w8a8.kernels.runtime.reasons import Kind
from comfyui_w8a8.ops.feed import Feed, Sink
from comfyui_w8a8.ops.library import block as block_ops
from comfyui_w8a8.ops.library.linear import linear_op
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import dequantize, plan_format, quantize
from comfyui_w8a8.ops.schemes.fp8 import E4M3, E5M2, FLOAT_INPUT, static_scale
from comfyui_w8a8.ops.weights import TENSOR_FIELDS, LowRank, QuantWeight, WeightFormat

# The error that rounding Gaussian activations may cause.
TOLERANCES = {"int8_block128": 0.009, "int8_block128_tiles": 0.013, "fp8_dynamic": 0.03, "fp8_static": 0.03}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(y, expected):
    return float((y.float() - expected.float()).norm() / expected.float().norm())


def weight_for(scheme, n, k, device, **changes):
    weight = quantize(torch.randn(n, k) / k**0.5, replace(plan_format(scheme, n, k), **changes))
    if scheme == "fp8_static":
        weight = replace(weight, input_scale=static_scale(torch.tensor(30.0)))
    return weight.to(device)


def on_tc(weight, device):
    runner = Runner("", weight.format, "tc")
    if (route := runner.warm_up(device, torch.float16)).backend != "tc":
        assert route.passed_over["tc"].kind in (Kind.UNSUPPORTED, Kind.DISABLED), route.why
        pytest.skip(route.why)
    return runner


@pytest.mark.parametrize(("scheme", "group"), [("int8_block128", 128), ("int8_block128", 64), ("fp8_dynamic", 128)])
def test_each_tile_has_its_own_scale_edges_included(scheme, group):
    sizes = 10.0 ** torch.randint(-4, 4, (-(-200 // group), -(-300 // group)))
    spread = torch.kron(sizes, torch.ones(group, group))[:200, :300]
    w = torch.randn(200, 300) * spread
    weight = quantize(w, WeightFormat(scheme, 200, 300, group=group))
    assert weight.scale.shape == sizes.shape
    assert 0 < error(dequantize(weight) / spread, w / spread) < (0.03 if scheme == "fp8_dynamic" else 0.012)


def test_fp8_blocks_one_row_high_decode():
    codes, scale = torch.randn(6, 128).to(E4M3), torch.rand(6, 2)
    expected = (codes.float().view(6, 2, 64) * scale[:, :, None]).view(6, 128)
    assert torch.equal(dequantize(QuantWeight(WeightFormat("fp8_dynamic", 6, 128, group=64), codes, scale)), expected)


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_static"])
def test_fp8_weights_use_the_whole_range(scheme):
    w = torch.randn(40, 72) * 1e-4
    w[3] = 0
    weight = quantize(w, plan_format(scheme, 40, 72))
    assert weight.codes.float().abs().max() == 448
    assert 0.02 < error(dequantize(weight), w) < 0.03


@pytest.mark.parametrize("scheme", TOLERANCES)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 144, 256), (150, 144, 272), (37, 130, 200)])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu), torch.float32])
def test_engine_agrees_with_float(tc_device, scheme, m, n, k, dtype):
    weight = weight_for(scheme, n, k, tc_device)
    x, bias = torch.randn(m, k).to(tc_device, dtype), torch.randn(n).to(tc_device, dtype) / 8
    if k % 16 and triton_obstacle(tc_device):
        pytest.skip("only Triton's kernels take this width")
    y = on_tc(weight, tc_device)(x, weight, bias)
    assert y.dtype == dtype
    assert 0.003 < error(y, x.float() @ dequantize(weight).T + bias) < TOLERANCES[scheme] * (1.2 if m == 1 else 1)


@pytest.mark.parametrize("scheme", TOLERANCES)
@pytest.mark.parametrize("prologue", ["norm", "situ"])
def test_engine_with_prologue_side_branch_and_sink(tc_device, scheme, prologue):
    def half(*shape):
        return torch.randn(shape).to(tc_device, torch.float16)

    weight, residual, gate = weight_for(scheme, 144, 256, tc_device), half(2, 70, 144), half(2, 144)
    x, scale, side = half(2, 70, 512), half(2, 256), LowRank(half(8, 256) / 16, half(144, 8) / 4)
    results = []
    for engine in (on_tc(weight, tc_device), Runner("", weight.format, "dequant")):
        feed = Feed(x, "situ") if prologue == "situ" else Feed(x[..., :256], norm="layer", scale=scale, shift=scale)
        out = residual.clone()
        engine.run(feed, weight, None, side, Sink(gate, out, out))
        results.append(out - residual)
    assert 0 < error(*results) < 0.035


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_static"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (144, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fp8_weight_scales_as_files_store_them(tc_device, scheme, shape, dtype):
    weight = weight_for(scheme, 144, 256, tc_device)
    weight = replace(weight, scale=(0.001 + torch.rand(shape) / 1000).to(tc_device, dtype))
    x = torch.randn(33, 256).to(tc_device, torch.float16)
    expected = x.float() @ (weight.codes.float() * weight.scale.float()).T
    assert error(Runner("", weight.format)(x, weight, None), expected) < 0.03


def test_static_input_saturates_rather_than_turning_to_nan(kernel_device):
    codes, _ = Feed(torch.tensor([[1e4, -1e4] * 64], device=kernel_device).half()).quantized(
        0, E4M3, torch.ones((), device=kernel_device)
    )
    assert codes.float().tolist() == [[448, -448] * 64]


def test_fp8_static_without_a_scale_is_an_error():
    with pytest.raises(ValueError, match=r"(?i)fp8_static.*calibrat"):
        QuantLinear.from_linear(nn.Linear(128, 128), scheme="fp8_static")


@pytest.mark.parametrize(
    ("fmt", "reason"),
    [
        (WeightFormat("fp8_dynamic", 256, 256, group=128), "block-scaled FP8"),
        (WeightFormat("fp8_static", 256, 256, variant=E5M2), "E5M2"),
        (WeightFormat("int8_block128", 256, 256, group=32), "64 or 128, not 32"),
    ],
)
def test_formats_without_a_kernel_fall_back_and_say_why(kernel_device, fmt, reason):
    choice = Runner("", fmt).warm_up(torch.device(kernel_device), torch.float16)
    assert choice.backend == "dequant"
    assert reason in choice.why


def test_a_layer_marked_full_precision_keeps_float_input_without_a_warning(kernel_device):
    choice = Runner("", WeightFormat("fp8_dynamic", 256, 256, variant=FLOAT_INPUT), "tc").warm_up(
        torch.device(kernel_device), torch.float16
    )
    assert (choice.backend, choice.why) == ("dequant", "")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "gfx1100", "gfx942", "sm_89", "sm_120", "gfx1201"])
def test_which_cards_have_fp8(arch):
    assert Card("This card", arch, 1, 1).e4m3_units == (arch in ("sm_89", "sm_120", "gfx1201"))


def test_layers_that_share_an_input_quantize_it_once(tc_device):
    feed = Feed(torch.randn(4, 128, device=tc_device))
    for group in (128, 128, 64):
        weight = weight_for("int8_block128", 64, 128, tc_device, group=group)
        on_tc(weight, tc_device).run(feed, weight, None)
    assert [scales.shape for _, scales in feed._forms.values()] == [(1, 4), (2, 4)]


def test_block_ops(kernel_device):
    x, weight = torch.randn(2, 5, 400, device=kernel_device), weight_for("int8_block128", 136, 200, kernel_device)
    torch.library.opcheck(block_ops.block_quant, (x, 128, True, "situ"))
    a, a_scale = block_ops.block_quant(x[..., :200])
    args = a, a_scale, weight.codes, weight.scale, torch.zeros(136, device=kernel_device), torch.float32
    torch.library.opcheck(block_ops.gemm_block, args)
    assert error(block_ops.gemm_block(*args), x[..., :200].flatten(0, 1) @ dequantize(weight).T) < 0.01
    with pytest.raises(ValueError, match=r"a_scale as \(2, 10\)"):
        block_ops.gemm_block(a, a_scale.T, *args[2:])


@pytest.mark.parametrize(("scheme", "backend"), [*((scheme, "auto") for scheme in TOLERANCES), ("int8_row", "bnb")])
def test_whole_layer_passes_opcheck(kernel_device, scheme, backend):
    weight, x = weight_for(scheme, 144, 256, kernel_device), torch.randn(2, 20, 256).to(kernel_device, torch.float16)
    # opcheck compares its inputs before and after, and torch cannot compare FP8 tensors.
    checks = ("test_faketensor", "test_aot_dispatch_dynamic") + ("test_schema",) * (weight.codes.dtype != E4M3)
    tensors = [getattr(weight, name) for name in TENSOR_FIELDS]
    args = x, tensors, None, None, None, weight.format.to_json(), backend, "fused", None
    torch.library.opcheck(linear_op, args, test_utils=checks)
