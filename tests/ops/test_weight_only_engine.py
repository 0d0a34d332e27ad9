"""Which kernel a weight-only call reaches, and that each gives the same layer."""

import pytest
import torch

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.runtime import driver
from comfyui_w8a8.ops.engines import float_input as engine
from comfyui_w8a8.ops.feed import Feed, Sink
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import dequantize, plan_format, quantize
from comfyui_w8a8.ops.weights import LowRank
from support import lowbit


def check_layer(weight, tokens):
    n, k, device = weight.format.out_features, weight.format.in_features, weight.codes.device
    shapes = ((tokens, k), (n,), (4, k), (n, 4), (n,), (tokens, n))
    x, bias, down, up, gate, residual = (lowbit.noise(*s, device=device, seed=i).half() for i, s in enumerate(shapes))
    w = dequantize(weight) + up.float() @ down.float() / 64
    expected = residual + gate * (torch.nn.functional.silu(x.float()) @ w.T + bias)
    runner = Runner("", weight.format, "dequant" if weight.format.rotation and tokens > 16 else "tc")
    result = runner.run(Feed(x, "silu"), weight, bias, LowRank(down, up / 64), Sink(gate, residual))
    assert lowbit.mean_relative_error(result, expected) < 2e-3
    assert any(name.startswith("weight_only" if tokens <= 16 else "dequantize") for name in runner.kernels)


@pytest.mark.usefixtures("tc_device")
@pytest.mark.parametrize("tokens", [3, engine.UNPACKED_TOKENS + 1])
@pytest.mark.parametrize("name", ["int8_convrot", "int4", "int4_2:4"])
def test_a_layer_with_everything(kernel_device, monkeypatch, name, tokens):
    monkeypatch.setattr(engine, "CHUNK_ELEMENTS", 128 * 256)
    if name == "int8_convrot":
        weight = quantize(lowbit.float_weight("int8", 168, 256, kernel_device), plan_format(name, 168, 256))
    else:
        weight = lowbit.weight(name, 168, 256, kernel_device)
    check_layer(weight, tokens)


@pytest.mark.gpu
def test_few_tokens_copy_no_weight_and_compile_once():
    dtype = torch.bfloat16
    layer = QuantLinear.from_linear(torch.nn.Linear(2048, 4096, device="cuda", dtype=dtype), scheme="int8_weight")
    x = lowbit.noise(engine.UNPACKED_TOKENS, 2048, device="cuda").to(dtype)
    layer(x[:1])
    built = driver._module.cache_info().currsize
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for tokens in (2, 15, 16, 17):
        layer(x[:tokens])
    assert torch.cuda.max_memory_allocated() - before < layer.quant_weight.nbytes / 4
    assert driver._module.cache_info().currsize == built


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int4_weight", "int8_weight"])
def test_pruned_layers_reach_the_sparse_tensor_cores(scheme):
    if torch.version.hip:
        pytest.skip("the sparse kernel is for NVIDIA cards")
    linear = torch.nn.Linear(1024, 256, device="cuda", dtype=torch.float16)
    layer = QuantLinear.from_linear(linear, scheme=scheme, backend="sparse")
    x = lowbit.noise(5, 1024, device="cuda").half()
    assert layer.runner.warm_up(x.device, x.dtype).backend == "sparse"
    assert lowbit.mean_relative_error(layer(x), x.float() @ dequantize(layer.quant_weight).T + linear.bias.data) < 1e-3
    assert layer.runner.kernels == {"weight_only_cuda"}
