"""The block quantizer and GEMM against their references, in Triton's interpreter or on the GPU."""

import pytest
import torch

from comfyui_w8a8.kernels.blockscale import block_gemm_triton
from comfyui_w8a8.kernels.blockscale.ref import block_quant_ref, gemm_block_ref
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.table import Gemm
from comfyui_w8a8.kernels.quantize.prologue import PLAIN, Prologue
from support import kernels
from support.kernels import CARDS, on

triton_gemm, hopper_gemm = on("block_gemm_triton"), on("block_gemm_hopper")


@pytest.fixture
def block_quant(monkeypatch):
    kernel = kernels.row("block_quantize_triton", monkeypatch)
    return lambda x, block=128, tiled=False, prologue=PLAIN: kernel(x, prologue, None, block=block, tiled=tiled)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_quantizer(block_quant, x, block=128, tiled=False, prologue=PLAIN):
    codes, scales = block_quant(x, block, tiled, prologue)
    expected_codes, expected_scales = block_quant_ref(x, block, block if tiled else 1, tiled, prologue)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-4, atol=0)
    off = (codes.int() - expected_codes.int()).abs()
    assert (off <= 1).all()
    assert off.sum() <= 0.005 * off.numel()  # ties, which a reciprocal and a division may round apart


@pytest.mark.parametrize(("block", "tiled"), [(128, False), (64, False), (128, True)])
@pytest.mark.parametrize(("m", "k"), [(1, 128), (150, 300)])
def test_quantizer_on_strided_rows_of_any_size(block_quant, kernel_device, m, k, block, tiled):
    x = (torch.randn(m, k + 20) * torch.logspace(-20, 20, m)[:, None]).to(kernel_device, torch.bfloat16)[:, :k]
    x[5:6] = 0
    check_quantizer(block_quant, x, block, tiled)


@pytest.mark.parametrize(("act", "head"), [("situ", 0), ("swiglu", 0), ("gelu_tanh", 80)])
def test_quantizer_fuses_activation_and_head(block_quant, kernel_device, act, head):
    x = 3 * torch.randn(40, 400, device=kernel_device).half()
    check_quantizer(block_quant, x, prologue=Prologue(act, head=torch.randn(40, head).to(x) if head else None))


def test_tiles_follow_turbodiffusions_rule(block_quant, kernel_device):
    x = torch.zeros(129, 256, device=kernel_device)
    x[0, 0], x[1, 1], x[127, 127], x[128, 0] = 4, -4, 1, -2
    for codes, scales in (block_quant(x, tiled=True), block_quant_ref(x, height=128, saturate=True)):
        assert codes[[0, 1, 127, 128], [0, 1, 127, 0]].tolist() == [127, -128, 32, -128]
        assert scales[0].tolist() == [4 / 128] * 128 + [2 / 128]
        assert scales[1].tolist() == pytest.approx([1e-8 / 128] * 129, rel=1e-6, abs=0)


def test_a_nan_reaches_its_own_scale_only(block_quant, kernel_device):
    x = torch.ones(2, 256, device=kernel_device)
    x[1, 200] = torch.nan
    assert block_quant(x)[1].isnan().tolist() == [[False, False], [False, True]]


def operands(m, n, k, block, device, top=128):
    """Codes, and scales that are powers of two, so that every float32 sum is exact."""
    a, b = (torch.randint(-top, top, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
    blocks = -(-k // block)
    a_scale, b_scale = (2.0 ** -torch.randint(3, s, device=device) for s in ((blocks, m), (-(-n // block), blocks)))
    return a, a_scale, b, b_scale


@pytest.mark.parametrize(
    ("facts", "block"), [(CARDS["sm_89"], 128), (CARDS["sm_89"], 64), (CARDS["gfx1100"], 128)], ids=["128", "64", "amd"]
)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 48), (130, 200, 300), (140, 256, 640)])
@triton_gemm
def test_gemm_is_exact(kernel, kernel_device, m, n, k, facts, block):
    args = *operands(m, n, k, block, kernel_device), Epilogue()
    out = torch.full((m, n), torch.nan, device=kernel_device)
    expected = gemm_block_ref(*args, torch.empty_like(out), block)
    (tile,) = block_gemm_triton.configs(Gemm(m, n, k, out.dtype, block=block), facts)
    assert torch.equal(kernel(*args, out, block=block, config=tile), expected)


@triton_gemm
def test_gemm_at_the_ends_of_the_code_range(kernel, kernel_device):
    a = torch.full((2, 256), -128, dtype=torch.int8, device=kernel_device)
    ones, out = torch.ones(2, 2, device=kernel_device), torch.empty(2, 2, device=kernel_device)
    assert (kernel(a, ones, a, ones[:1], Epilogue(), out, block=128) == 256 * 128 * 128).all()


def full_epilogue(m, n, rank, dtype, device):
    shapes = (n,), (m, rank), (n, rank), (2, n), (m, n)
    return Epilogue(*(4 * torch.randn(shape, device=device).to(dtype) for shape in shapes))


@triton_gemm
def test_gemm_applies_every_epilogue_term(kernel, kernel_device):
    args = *operands(140, 136, 256, 128, kernel_device, top=4), full_epilogue(140, 136, 32, torch.half, kernel_device)
    out = torch.empty(140, 136, dtype=torch.half, device=kernel_device)
    expected = gemm_block_ref(*args, torch.empty_like(out))
    torch.testing.assert_close(kernel(*args, out, block=128), expected, rtol=2e-3, atol=0.05)


@hopper_gemm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 8, 16), (129, 136, 144), (301, 392, 512), (257, 128, 1424), (4099, 2056, 128), (4099, 2056, 896)],
)
def test_hopper_gemm_is_exact_and_stays_inside_its_output(kernel, m, n, k, dtype):
    a, a_scale, b, b_scale = operands(m, n, k, 128, "cuda")
    args = a, a_scale / 64, b, b_scale, Epilogue(torch.randint(-9, 9, (n,), device="cuda").to(dtype))
    whole = torch.full((m + 1, n + 8), torch.nan, dtype=dtype, device="cuda")
    out = kernel(*args, whole[:m, :n], block=128)
    assert torch.equal(out, gemm_block_ref(*args, torch.empty_like(out)))
    assert whole[m].isnan().all()
    assert whole[:, n:].isnan().all()


@hopper_gemm
@pytest.mark.parametrize(("rank", "without"), [(16, "gate"), (32, "residual"), (80, "bias")])
def test_hopper_gemm_applies_every_epilogue_term_in_place(kernel, rank, without):
    m, n = 4098, 1160
    epilogue = full_epilogue(m, n, rank, torch.half, "cuda")._replace(**{without: None})
    args = *operands(m, n, 640, 128, "cuda", top=4), epilogue
    expected = gemm_block_ref(*args, torch.empty(m, n, dtype=torch.half, device="cuda"))
    out = torch.empty_like(expected) if epilogue.residual is None else epilogue.residual
    torch.testing.assert_close(kernel(*args, out, block=128), expected, rtol=2e-3, atol=0.05)


@pytest.mark.gpu
@on("block_gemm_triton", "block_gemm_hopper")
@pytest.mark.parametrize(("m", "n", "k"), [(131200, 16, 16384), (32800, 65536, 128)])
def test_offsets_past_two_to_the_31(kernel, block_quant, m, n, k):
    x = torch.zeros(m, k, dtype=torch.half, device="cuda")
    x[-2:].normal_()
    a, a_scale = block_quant(x)
    torch.testing.assert_close(a[-2:], block_quant_ref(x[-2:])[0], rtol=0, atol=1)
    del x
    weight = operands(1, n, k, 128, "cuda", top=4)[2:]
    out = torch.empty(m, n, dtype=torch.half, device="cuda")
    kernel(a, a_scale, *weight, Epilogue(), out, block=128)
    expected = gemm_block_ref(a[-2:], a_scale[:, -2:], *weight, Epilogue(), torch.empty_like(out[-2:]))
    torch.testing.assert_close(out[-2:], expected, rtol=2e-3, atol=1e-3)
