"""Which kernel a weight-only call reaches, and that each gives the same layer."""

import pytest
import torch

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.runtime import driver
from comfyui_w8a8.kernels.weight_only import matmul_cuda as weight_only_cuda
from comfyui_w8a8.kernels.weight_only import matmul_triton as portable
from comfyui_w8a8.ops.engines import weight_only as engine
from comfyui_w8a8.ops.feed import Feed, Sink
from comfyui_w8a8.ops.schemes import dequantize, plan_format, quantize
from comfyui_w8a8.ops.weights import LowRank
from support import lowbit


@pytest.fixture
def fresh(monkeypatch):
    """The engine chooses anew, and takes the interpreter for a GPU."""
    monkeypatch.setattr(engine, "_chosen", {})
    monkeypatch.setattr(engine, "triton_obstacle", lambda device: None)
    engine._cuda_works.cache_clear()
    yield
    engine._cuda_works.cache_clear()


def check_layer(weight, tokens):
    n, k, device = weight.format.out_features, weight.format.in_features, weight.codes.device
    shapes = ((tokens, k), (n,), (4, k), (n, 4), (n,), (tokens, n))
    x, bias, down, up, gate, residual = (lowbit.noise(*s, device=device, seed=i).half() for i, s in enumerate(shapes))
    w = dequantize(weight) + up.float() @ down.float() / 64
    expected = residual + gate * (torch.nn.functional.silu(x.float()) @ w.T + bias)
    result = engine.run(Feed(x, "silu"), weight, bias, LowRank(down, up / 64), Sink(gate, residual))
    assert lowbit.mean_relative_error(result, expected) < 2e-3


@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize("tokens", [3, engine.UNPACKED_TOKENS + 1])
@pytest.mark.parametrize("name", ["int8_convrot", "int4", "int4_2:4"])
def test_a_layer_with_everything(kernel_device, monkeypatch, name, tokens):
    monkeypatch.setattr(engine, "CHUNK_ELEMENTS", 128 * 256)
    if name == "int8_convrot":
        weight = quantize(lowbit.float_weight("int8", 168, 256, kernel_device), plan_format(name, 168, 256))
    else:
        weight = lowbit.weight(name, 168, 256, kernel_device)
    check_layer(weight, tokens)


@pytest.mark.usefixtures("fresh")
def test_a_cuda_kernel_that_fails_its_check_gives_way_to_triton(kernel_device, monkeypatch):
    warnings = []
    monkeypatch.setattr(engine, "warn_once", warnings.append)
    monkeypatch.setattr(engine, "_cuda_obstacle", lambda device: None)
    monkeypatch.setattr(weight_only_cuda, "weight_only_cuda", lambda x, layout, *_: x.new_zeros(len(x), layout.n))
    check_layer(lowbit.weight("fp6", 32, 256, kernel_device), tokens=2)
    assert warnings == [
        "not using the CUDA kernel for fp6_weight: its kernel failed the numerical self-check (off by 100.0%)"
    ]


@pytest.mark.usefixtures("fresh")
def test_without_triton_many_tokens_run_in_torch_and_say_so(kernel_device, monkeypatch):
    warnings = []
    monkeypatch.setattr(engine, "warn_once", warnings.append)
    monkeypatch.setattr(engine, "triton_obstacle", lambda device: "Triton cannot be imported")
    check_layer(lowbit.weight("fp5", 32, 256, kernel_device), engine.UNPACKED_TOKENS + 1)
    assert len(warnings) == 1 and "Triton cannot be imported" in warnings[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["cuda", "triton"])
def test_few_tokens_copy_no_weight_and_compile_once(dtype):
    layer = QuantLinear.from_linear(torch.nn.Linear(2048, 4096, device="cuda", dtype=dtype), scheme="int8_weight")
    x = lowbit.noise(engine.UNPACKED_TOKENS, 2048, device="cuda").to(dtype)
    launch, _ = portable._matmul(engine.layout_of(layer.quant_weight.format), dtype, x.device)
    layer(x[:1])
    built = driver._module.cache_info().currsize, len(launch._compiled)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for tokens in (2, 15, 16, 17):
        layer(x[:tokens])
    assert torch.cuda.max_memory_allocated() - before < layer.quant_weight.nbytes / 4
    assert (driver._module.cache_info().currsize, len(launch._compiled)) == built


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int4_weight", "int8_weight"])
def test_pruned_layers_reach_the_sparse_tensor_cores(scheme):
    if torch.version.hip:
        pytest.skip("the sparse kernel is for NVIDIA cards")
    linear = torch.nn.Linear(1024, 256, device="cuda", dtype=torch.float16)
    layer = QuantLinear.from_linear(linear, scheme=scheme, backend="sparse")
    x = lowbit.noise(5, 1024, device="cuda").half()
    assert layer.runner.choice(x.device).backend == "sparse"
    assert engine.kernels_for(layer.quant_weight.format, x.device).cuda
    assert lowbit.mean_relative_error(layer(x), x.float() @ dequantize(layer.quant_weight).T + linear.bias.data) < 1e-3
