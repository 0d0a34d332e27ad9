"""The weight-only kernels against the plain-torch decoding of the same tensors."""

from dataclasses import replace

import pytest
import torch

from comfyui_w8a8.kernels.weight_only import weight_only_cuda
from comfyui_w8a8.kernels.weight_only.packing import Layout
from comfyui_w8a8.kernels.weight_only.table import Matmul
from comfyui_w8a8.ops.engines.float_input import parts
from comfyui_w8a8.ops.schemes import dequantize
from comfyui_w8a8.ops.schemes.weight_only import layout_of
from support import lowbit
from support.kernels import CARDS, on

TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 1e-2, torch.float32: 1e-5}
FP16 = pytest.param(torch.float16, id="fp16")
BF16 = pytest.param(torch.bfloat16, id="bf16", marks=pytest.mark.gpu)  # the interpreter's bf16 dot is wrong


every_kernel = on("weight_only_triton", "weight_only_cuda", "weight_only_cuda@turing")
dequantizers = on("dequantize_triton", "dequantize_cuda", "dequantize_cuda@turing")


def multiply(kernel, x, weight, bias=None):
    operands, layout = (x, *parts(weight), bias), layout_of(weight.format)
    if kernel.turing and not kernel.configs(*operands, layout=layout):
        pytest.skip("Turing has no bfloat16 or sparse matrix instructions")
    return kernel(*operands, layout=layout)


def check(kernel, x, weight, bias=None):
    expected = x.double() @ dequantize(weight, x.dtype).double().T + (0 if bias is None else bias)
    result = multiply(kernel, x, weight, bias)
    assert result.dtype == x.dtype and result.shape == expected.shape
    assert lowbit.mean_relative_error(result, expected) < TOLERANCE[x.dtype]
    assert (result - expected).abs().max() < 8 * TOLERANCE[x.dtype] * expected.abs().max()


def with_every_code(weight):
    """Quantizing never gives some codes, such as -128, that another program's file may hold."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, weight.codes.shape, dtype=torch.uint8, generator=generator)
    return replace(weight, codes=codes.view(weight.codes.dtype).to(weight.codes.device))


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("name", lowbit.FORMATS)
@every_kernel
def test_an_identity_matrix_gives_the_dequantized_weight(kernel, kernel_device, name, dtype):
    weight = with_every_code(lowbit.weight(name, 40, 384, kernel_device))
    eye = torch.eye(384, dtype=dtype, device=kernel_device)
    tokens = slice(None, None, 1 if kernel_device == "cuda" else 13)
    assert torch.equal(multiply(kernel, eye[tokens], weight), dequantize(weight, dtype).T[tokens])


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("name", lowbit.FORMATS)
@dequantizers
def test_dequantizing_some_rows_is_exact_and_writes_nothing_else(kernel, kernel_device, name, dtype):
    weight = with_every_code(lowbit.weight(name, 24, 640, kernel_device))
    space = torch.full((14, 640), 7.0, dtype=dtype, device=kernel_device)
    kernel(space[:11], 13, *parts(weight), layout=layout_of(weight.format))
    assert torch.equal(space[:11], dequantize(weight, dtype)[13:])
    assert (space[11:] == 7).all()


@pytest.mark.parametrize("name", lowbit.MAIN)
@every_kernel
def test_ragged_shapes_with_bias_and_strided_input(kernel, kernel_device, name):
    k = 384 if lowbit.FORMATS[name][2] else 416
    weight = lowbit.weight(name, 45, k, kernel_device)
    x = lowbit.noise(19, k + 32, device=kernel_device).half()
    x[:, k:] = torch.nan
    for tokens in (1, 9, 19):
        check(kernel, x[:tokens, :k], weight, lowbit.noise(45, device=kernel_device, seed=2).half())


@pytest.mark.parametrize("name", ["int8", "int4:32", "fp6"])
@on("weight_only_triton")
def test_triton_takes_any_width_and_float32(kernel, kernel_device, name):
    weight = lowbit.weight(name, 7, 131, kernel_device)
    x = lowbit.noise(3, 131, device=kernel_device)
    check(kernel, x, weight)
    assert not weight_only_cuda.configs(Matmul(3, layout_of(weight.format), torch.float16), CARDS["sm_89"])


@every_kernel
def test_a_narrow_layer_splits_k_and_repeats_exactly(kernel, kernel_device):
    weight = lowbit.weight("int4", 32, 2048, kernel_device)
    x, bias = lowbit.noise(5, 2048, device=kernel_device).half(), torch.ones(32, device=kernel_device).half()
    (config,) = kernel.configs(x, *parts(weight), bias, layout=layout_of(weight.format))
    assert config in ((256, 8), 16)  # Triton's splits, or the CUDA kernel's warps
    check(kernel, x, weight, bias)
    assert torch.equal(multiply(kernel, x, weight, bias), multiply(kernel, x, weight, bias))


@every_kernel
def test_a_bad_token_spoils_no_other(kernel, kernel_device):
    weight = lowbit.weight("int4", 32, 256, kernel_device)
    x = torch.zeros(3, 256, dtype=torch.float16, device=kernel_device)
    x[2] = torch.nan
    y = multiply(kernel, x, weight)
    assert not y[:2].any() and y[2].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("weight_only_triton", (4096, 11008)),
        *(("weight_only_cuda", s) for s in [(4096, 4096), (4096, 11008), (14336, 4096), (8192, 8192)]),
    ],
    indirect=["kernel"],
    ids=str,
)
@pytest.mark.parametrize("name", lowbit.MAIN)
def test_full_size_layers(kernel, name, shape, dtype):
    weight = lowbit.weight(name, *shape, "cuda")
    x = lowbit.noise(64, shape[1], device="cuda").to(dtype)
    expected = x.float() @ dequantize(weight, dtype).float().T
    for tokens in (1, 2, 7, 8, 9, 16, 17, 33, 63, 64):
        error = lowbit.mean_relative_error(multiply(kernel, x[:tokens], weight), expected[:tokens])
        assert error < TOLERANCE[dtype], f"{tokens} tokens"


@pytest.mark.gpu
@on("weight_only_triton", "weight_only_cuda", "dequantize_triton", "dequantize_cuda")
def test_offsets_past_two_to_the_31(kernel):
    last = lowbit.weight("int8", 64, 32768, "cuda")
    n = 65536 + 64
    codes, scale = torch.zeros(n, 32768, dtype=torch.int8, device="cuda"), torch.ones(n, 1, device="cuda")
    codes[-64:], scale[-64:] = last.codes, last.scale
    weight = replace(last, format=replace(last.format, out_features=n), codes=codes, scale=scale)
    x = lowbit.noise(2, 32768, device="cuda").half()
    if kernel.name.startswith("dequantize"):
        rows = kernel(x.new_empty((64, 32768)), n - 64, *parts(weight), layout=layout_of(weight.format))
        assert torch.equal(rows, dequantize(last, torch.float16))
    else:
        y = multiply(kernel, x, weight)
        assert lowbit.mean_relative_error(y[:, -64:], x.float() @ dequantize(last).T) < 1e-3 and not y[:, :-64].any()


@on("dequantize_cuda", "dequantize_cuda@turing")
@pytest.mark.parametrize("codes", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_fp8_code_is_decoded_without_fp8_hardware(kernel, codes, dtype):
    every = torch.arange(256, dtype=torch.uint8, device="cuda").view(codes).view(4, 64)
    scale, out = torch.tensor(0.3, device="cuda"), torch.empty(4, 64, dtype=dtype, device="cuda")
    kernel(out, 0, every, scale, None, None, layout=Layout(4, 64, 8, fp8=True))
    torch.testing.assert_close(out, (every.float() * scale).to(dtype), rtol=0, atol=0, equal_nan=True)
