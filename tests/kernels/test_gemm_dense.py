"""The portable and the Hopper GEMM against the reference."""

from functools import partial

import pytest
import torch

from comfyui_w8a8.kernels.gemm import dense_hopper as gemm_hopper
from comfyui_w8a8.kernels.gemm.dense_triton import gemm_dense
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue, gemm_dense_ref, project_codes_ref
from comfyui_w8a8.kernels.gemm.tuning import BUCKETS, Tile, candidates
from comfyui_w8a8.kernels.lora.down_cuda import project_codes_cuda
from comfyui_w8a8.kernels.lora.down_triton import project_codes
from comfyui_w8a8.kernels.runtime.device import card
from comfyui_w8a8.kernels.runtime.table import noise

portable = partial(gemm_dense, tile=Tile(64, 64, 128, 4, 3))
hopper_only = pytest.mark.skipif(
    not torch.cuda.is_available() or card(torch.device("cuda")).sm != 90, reason="needs a Hopper GPU"
)


def hopper(a, a_scale, b, b_scale, epilogue, out, **tile):
    assert gemm_hopper.gemm_hopper(a, a_scale, b, b_scale, epilogue, out, **tile) is out
    return out


@pytest.fixture(params=[portable, pytest.param(hopper, marks=hopper_only)], ids=["portable", "hopper"])
def kernel(request):
    return request.param


def operands(m, n, k, device):
    generator = torch.Generator(device).manual_seed(m + n + k)
    a, b = (
        torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=device, generator=generator) for rows in (m, n)
    )
    return a, (noise(m).abs() + 0.5).to(device) / 74, b, (noise(n, seed=1).abs() + 0.5).to(device) / 74 / k**0.5


def assert_exact(kernel, a, b, dtype):
    """With scales that are powers of two, the only rounding is the last one, so every bit must agree."""
    scales = torch.ones(a.shape[0], device=a.device), torch.full((1,), 2.0**-16, device=a.device)
    out = torch.full((a.shape[0], b.shape[0]), torch.nan, dtype=dtype, device=a.device)
    expected = gemm_dense_ref(a, scales[0], b, scales[1], Epilogue(), out.clone())
    assert torch.equal(kernel(a, scales[0], b, scales[1], Epilogue(), out), expected)


@pytest.mark.parametrize("shape", [(1, 8, 16), (3, 64, 128), (130, 200, 400), (257, 72, 1040)])
def test_sums_are_exact(kernel, kernel_device, shape):
    a, _, b, _ = operands(*shape, kernel_device)
    assert_exact(kernel, a, b, torch.float16)


@pytest.mark.parametrize("shape", [(1, 1, 1), (67, 131, 257), (5, 33, 1024)])
def test_portable_takes_any_shape_and_gives_the_whole_sum_in_float32(kernel_device, shape):
    a, _, b, _ = operands(*shape, kernel_device)
    assert_exact(portable, a, b, torch.float32)


def test_large_sums_cancel_to_the_last_unit(kernel, kernel_device):
    # The first half sums to over 2^27, where a float accumulator would drop the units that are left at the end.
    a = torch.full((2, 20016), -128, dtype=torch.int8, device=kernel_device)
    b = torch.full((8, 20016), 127, dtype=torch.int8, device=kernel_device)
    b[:, 10016:] = -127
    a[:, 10000:10016], b[:, 10000:10016] = 1, 3
    assert_exact(kernel, a, b, torch.float16)


def test_every_portable_tile(kernel_device):
    a, _, b, _ = operands(300, 272, 256, kernel_device)
    for tile in {tile for bucket in range(len(BUCKETS)) for tile in candidates(card(a.device), bucket)}:
        assert_exact(partial(gemm_dense, tile=tile), a, b, torch.float16)


@hopper_only
@pytest.mark.parametrize("width", gemm_hopper.WIDTHS)
@pytest.mark.parametrize("shape", [(4173, 3848, 1552), (9000, 2000, 128), (100, 40000, 384)])
def test_every_hopper_tile_over_several_waves(width, shape):
    a, _, b, _ = operands(*shape, "cuda")
    assert_exact(partial(hopper, width=width), a, b, torch.bfloat16)


def check_epilogue(kernel, device, shape, dtype, terms, rank):
    m, n, _ = shape
    product = operands(*shape, device)

    def values(*size):
        return noise(*size, seed=sum(size)).to(device, dtype)

    frame = torch.full((m + 1, n + 16), 7.0, dtype=dtype, device=device)
    out = frame[:m, 8:-8].copy_(values(m, n))
    epilogue = Epilogue(
        values(n) if "bias" in terms else None,
        *((values(m, rank) / rank**0.5, values(n, rank)) if rank else (None, None)),
        values(2, 2 * n)[:, n:] if "gate" in terms else None,
        out if "residual" in terms else None,
    )
    expected = gemm_dense_ref(*product, epilogue, torch.empty(m, n, device=device))
    kernel(*product, epilogue, out)
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(out.float(), expected, rtol=2 * step, atol=8 * step)
    out.fill_(7)
    assert (frame == 7).all()


@pytest.mark.parametrize(
    ("terms", "rank"), [("bias", 0), ("gate", 0), ("residual", 0), ("", 16), ("bias gate residual", 80)]
)
def test_epilogue_into_a_strided_view(kernel, kernel_device, terms, rank):
    check_epilogue(kernel, kernel_device, (70, 88, 256), torch.float16, terms, rank)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 32, 128])
def test_whole_epilogue_in_bfloat16_over_several_waves(kernel, rank):
    check_epilogue(kernel, "cuda", (4610, 3080, 1280), torch.bfloat16, "bias gate residual", rank)


def test_strided_operands(kernel, kernel_device):
    a, _, b, _ = operands(40, 48, 512, kernel_device)
    assert_exact(kernel, a[::2, 128:384], b[::3, 16:272], torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32769, 65536, 16), (131073, 16, 16384), (16, 131080, 16384)])
def test_offsets_past_two_to_the_31(kernel, shape):
    a, a_scale, b, b_scale = operands(*shape, "cuda")
    out = kernel(a, a_scale, b, b_scale, Epilogue(), torch.empty(shape[:2], dtype=torch.float16, device="cuda"))
    expected = gemm_dense_ref(a[-2:], a_scale[-2:], b[-16:], b_scale[-16:], Epilogue(), torch.empty(2, 16).cuda())
    torch.testing.assert_close(out[-2:, -16:].float(), expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("project", "shape", "dtype"),
    [(project_codes, shape, torch.float16) for shape in ((1, 16, 48), (130, 80, 600))]
    + [pytest.param(project_codes, (131073, 16, 16384), torch.bfloat16, marks=pytest.mark.gpu)]
    + [
        pytest.param(project_codes_cuda, shape, dtype, marks=pytest.mark.gpu)
        for shape in ((1, 16, 64), (130, 80, 640), (1173, 32, 3072))
        for dtype in (torch.float16, torch.bfloat16)
    ],
)
def test_project_codes(kernel_device, project, shape, dtype):
    m, rank, k = shape
    a, a_scale, _, _ = operands(m, 1, k, kernel_device)
    down = noise(rank, k).to(kernel_device, dtype) / k**0.5
    expected, step = project_codes_ref(a[-5000:], a_scale[-5000:], down), 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(project(a, a_scale, down)[-5000:], expected, rtol=step, atol=step)


@pytest.mark.parametrize(("m", "n", "width"), [(4096, 12288, 256), (4608, 3072, 224), (256, 1024, 64)])
def test_hopper_tile_width_fills_the_last_wave(m, n, width):
    assert gemm_hopper.schedule(m, n, 66)[0] == width
