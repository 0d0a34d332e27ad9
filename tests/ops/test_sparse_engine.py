"""2:4 layers give one answer on every engine: the sparse kernels, the expanded dense ones, and plain torch."""

from dataclasses import replace

import pytest
import torch

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.runtime.device import card
from comfyui_w8a8.ops import sparsity
from comfyui_w8a8.ops.feed import Feed, Sink
from comfyui_w8a8.ops.library import sparse as library
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import dequantize, quantize
from comfyui_w8a8.ops.weights import LowRank, WeightFormat
from support import kernels

N, K = 288, 384
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
HAS_SPARSE_CORES = DEVICE.type == "cuda" and card(DEVICE).sm >= 80
needs_sparse_cores = pytest.mark.skipif(not HAS_SPARSE_CORES, reason="needs an NVIDIA GPU from Ampere on")
BACKENDS = [pytest.param("sparse", marks=needs_sparse_cores), pytest.param("tc", marks=pytest.mark.gpu), "int_mm"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def pruned_weight(n=N, k=K, scheme="int8_row"):
    w = noise(n, k, dtype=torch.float32) / k**0.5
    return quantize(w * sparsity.magnitude_mask(w), WeightFormat(scheme, n, k, sparse=True))


def runner_for(weight, backend):
    runner = Runner("layer", weight.format, backend)
    route = runner.warm_up(DEVICE, torch.bfloat16)
    assert route.backend == backend, route.why
    return runner


def error(result, expected):
    return float((result.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_correction_lora_gate_and_residual(backend, dtype):
    weight = replace(pruned_weight(), down=noise(20, K) / 20, up=noise(N, 20) / 5)
    lora = LowRank(noise(4, K, dtype=dtype) / 20, noise(N, 4, dtype=dtype) / 2)
    x, bias, gate, residual = (noise(*shape, dtype=dtype) for shape in ((2, 75, K), (N,), (2, 1, N), (2, 75, N)))
    effective = dequantize(replace(weight, down=None, up=None)).float()
    effective += weight.up.float() @ weight.down.float() + lora.up.float() @ lora.down.float()
    expected = residual + gate * (torch.nn.functional.silu(x.float()) @ effective.T + bias)
    result = runner_for(weight, backend).run(Feed(x, "silu"), weight, bias, lora, Sink(gate, residual, residual))
    assert result is residual
    assert error(result, expected) < 0.012


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scheme", ["int8_row", "int8_tensor"])
def test_operands_that_the_kernels_cannot_address(backend, scheme):
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    weight, x, residual = pruned_weight(scheme=scheme), noise(33, K), noise(33, N + 3)[:, 3:]
    expected = x.float() @ dequantize(weight).float().T + residual
    result = runner_for(weight, backend).run(Feed(x), weight.map(shifted), None, None, Sink(residual=residual))
    assert error(result, expected) < 0.012


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_broadcast_residual_and_a_gate_of_another_dtype(backend):
    weight, x = pruned_weight(), noise(33, K)
    runner, product = runner_for(weight, backend), x.float() @ dequantize(weight).float().T
    residual, gate = noise(1, N).expand(33, N), noise(N, dtype=torch.float32)
    assert error(runner.run(Feed(x), weight, None, None, Sink(residual=residual)), product + residual) < 0.012
    assert error(runner.run(Feed(x), weight, None, None, Sink(gate)), product * gate) < 0.012


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_token_count(backend):
    weight, bias = pruned_weight(), noise(N)
    runner = runner_for(weight, backend)
    for tokens in (1, 16, 17, 64, 1001):
        x = noise(tokens, K)
        assert error(runner(x, weight, bias), x.float() @ dequantize(weight).float().T + bias) < 0.012


def test_a_shape_that_the_sparse_kernels_refuse_still_runs():
    weight, x = pruned_weight(200, 320), noise(9, 320)
    runner = Runner("layer", weight.format, "sparse")
    assert runner.warm_up(DEVICE, torch.bfloat16).backend != "sparse"
    assert ("multiples of 128" if HAS_SPARSE_CORES else "NVIDIA") in runner.warm_up(DEVICE, torch.bfloat16).why
    assert error(runner(x, weight, None), x.float() @ dequantize(weight).float().T) < 0.012


def test_a_card_without_sparse_cores_is_named_and_expands_the_weight(monkeypatch):
    kernels.pretend(monkeypatch, kernels.CARDS["gfx1100" if DEVICE.type == "cpu" else "sm_75"])
    weight, x = pruned_weight(), noise(33, K, dtype=torch.float16)
    runner = Runner("layer", weight.format)
    route = runner.warm_up(DEVICE, x.dtype)
    assert route.backend == "tc" and card(DEVICE).name in route.why
    assert error(runner(x, weight, None), x.float() @ dequantize(weight).T) < 0.012


@needs_sparse_cores
def test_a_layer_replays_from_a_cuda_graph():
    layer = QuantLinear.from_linear(torch.nn.Linear(640, N).to(DEVICE, torch.bfloat16), backend="sparse")
    assert layer.runner.warm_up(DEVICE, torch.bfloat16).backend == "sparse"
    x, graph = noise(300, 640), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(noise(300, 640))
    graph.replay()
    assert torch.equal(y, layer(x))


def gemm_arguments(m=37):
    weight = pruned_weight()
    x, x_scale = Feed(noise(m, K)).quantized()
    return x, x_scale, weight.codes, weight.meta, weight.scale, noise(N, dtype=torch.float32), torch.float32


@pytest.mark.parametrize("m", [0, 37])
def test_library_ops(m):
    arguments = x, x_scale, values, meta, w_scale, bias, _ = gemm_arguments(m)
    codes = torch.ops.w8a8.sparse_expand(values, meta)
    assert torch.equal(codes, sparsity.expand(values, meta))
    expected = (x.double() @ codes.double().T).float() * x_scale[:, None] * w_scale.T + bias
    torch.testing.assert_close(torch.ops.w8a8.gemm_sparse(*arguments), expected)
    torch.library.opcheck(library.gemm_sparse, arguments)
    torch.library.opcheck(library.sparse_expand, (values, meta))


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda x: x[:, :256], r"int8 \[M, 384\]"),
        (1, lambda scale: scale[1:], "37 activation scales"),
        (2, lambda values: values.half(), "int8 values"),
        (3, lambda meta: meta[1:], "a quarter as wide"),
        (5, lambda bias: bias[1:], "288 biases"),
    ],
)
def test_the_op_refuses_operands_that_do_not_match(index, spoil, message):
    arguments = list(gemm_arguments())
    arguments[index] = spoil(arguments[index])
    with pytest.raises(ValueError, match=message):
        library.gemm_sparse(*arguments)
