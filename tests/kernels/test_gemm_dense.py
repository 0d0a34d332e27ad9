"""Every dense GEMM, and the LoRA down-projection, against the reference."""

from functools import partial

import pytest
import torch

from comfyui_w8a8.kernels.gemm import gemm_hopper, gemm_mma
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.ref import gemm_dense_ref
from comfyui_w8a8.kernels.gemm.table import BUCKETS, GEMM, Gemm
from comfyui_w8a8.kernels.lora import lora_down_cuda
from comfyui_w8a8.kernels.lora.table import lora_down_ref
from comfyui_w8a8.kernels.runtime.device import card
from comfyui_w8a8.kernels.runtime.table import noise
from support.kernels import CARDS, on

MMA = "gemm_mma", "gemm_mma@turing"
every_kernel = on("gemm_triton", "gemm_hopper", *MMA, "gemm_int_mm")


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
@every_kernel
def test_sums_are_exact(kernel, kernel_device, shape):
    a, _, b, _ = operands(*shape, kernel_device)
    assert_exact(kernel, a, b, torch.float16)


@pytest.mark.parametrize("shape", [(1, 1, 1), (67, 131, 257), (5, 33, 1024)])
@on("gemm_triton")
def test_triton_takes_any_shape_and_gives_the_whole_sum_in_float32(kernel, kernel_device, shape):
    a, _, b, _ = operands(*shape, kernel_device)
    assert_exact(kernel, a, b, torch.float32)


@every_kernel
def test_large_sums_cancel_to_the_last_unit(kernel, kernel_device):
    # The first half sums to over 2^27, where a float accumulator would drop the units that are left at the end.
    a = torch.full((2, 20016), -128, dtype=torch.int8, device=kernel_device)
    b = torch.full((8, 20016), 127, dtype=torch.int8, device=kernel_device)
    b[:, 10016:] = -127
    a[:, 10000:10016], b[:, 10000:10016] = 1, 3
    assert_exact(kernel, a, b, torch.float16)


@on("gemm_triton")
def test_every_triton_tile(kernel, kernel_device):
    a, _, b, _ = operands(300, 272, 256, kernel_device)
    problems = [Gemm(m, 272, 256, torch.float16) for m in (*BUCKETS, 4096)]
    for tile in {tile for problem in problems for tile in GEMM.configs(kernel.kernel, problem, a.device)}:
        assert_exact(partial(kernel, config=tile), a, b, torch.float16)


SEVERAL_WAVES = [(4173, 3848, 1552), (9000, 2000, 128), (100, 40000, 384)]


@on("gemm_hopper")
@pytest.mark.parametrize("width", gemm_hopper.WIDTHS)
def test_every_hopper_tile_over_several_waves(kernel, width):
    for shape in SEVERAL_WAVES:
        a, _, b, _ = operands(*shape, "cuda")
        assert_exact(partial(kernel, config=width), a, b, torch.bfloat16)


def mma_configs():
    tiles = gemm_mma.tiles(card(torch.device("cuda", 0)))
    return [(tile, splits) for tile in tiles for splits in ((1, 3, 8) if tile.splittable else (1,))]


@on(*MMA)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_mma_tile_and_split_over_several_waves(kernel, dtype):
    for shape in [*SEVERAL_WAVES, (1, 8, 16), (193, 200, 80)]:
        a, _, b, _ = operands(*shape, "cuda")
        for config in mma_configs():
            assert_exact(partial(kernel, config=config), a, b, dtype)


@on("gemm_mma", "gemm_triton", "gemm_cublas_rows", "gemm_cublas")
@pytest.mark.parametrize(
    "terms", [{}, {"bias": True, "rank": 16, "gate": True, "residual": True}], ids=["plain", "all"]
)
def test_fp8(kernel, kernel_device, terms):
    static = kernel.name == "gemm_cublas"
    problem = Gemm(300, 208, 1040, torch.float16, torch.float8_e4m3fn, static=static, **terms)
    for config in mma_configs() if kernel.name == "gemm_mma" else [None]:
        *given, out = GEMM.example(problem, torch.device(kernel_device))
        expected = gemm_dense_ref(*given, out.float())
        assert (kernel(*given, out, config=config, static=static) - expected).norm() < 0.004 * expected.norm()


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
@every_kernel
def test_epilogue_into_a_strided_view(kernel, kernel_device, terms, rank):
    check_epilogue(kernel, kernel_device, (70, 88, 256), torch.float16, terms, rank)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 32, 128])
@on("gemm_triton", "gemm_hopper", "gemm_mma")
def test_whole_epilogue_in_bfloat16_over_several_waves(kernel, rank):
    check_epilogue(kernel, "cuda", (4610, 3080, 1280), torch.bfloat16, "bias gate residual", rank)


@pytest.mark.gpu
@on("gemm_kitchen")
def test_comfy_kitchens_kernel_with_the_bias_that_it_takes(kernel):
    check_epilogue(kernel, "cuda", (4610, 3080, 1280), torch.bfloat16, "bias", 0)


@on(*MMA)
def test_ragged_edges_with_every_term(kernel):
    for config in mma_configs():
        for shape in ((2, 8, 16), (410, 296, 912)):
            check_epilogue(partial(kernel, config=config), "cuda", shape, torch.float16, "bias gate residual", 48)


@every_kernel
def test_operands_that_start_anywhere(kernel, kernel_device):
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    problem = Gemm(40, 48, 256, torch.float16, bias=True, rank=16, gate=True, residual=True)
    a, a_scale, b, b_scale, epilogue, out = GEMM.example(problem, torch.device(kernel_device))
    expected = gemm_dense_ref(a, a_scale, b, b_scale, epilogue, out.float())
    codes = (a, b) if kernel.name == "gemm_int_mm" else (shifted(a), shifted(b))
    out = shifted(out)
    assert kernel(codes[0], a_scale, codes[1], b_scale, Epilogue(*map(shifted, epilogue)), out) is out
    torch.testing.assert_close(out.float(), expected, rtol=4e-3, atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32769, 65536, 16), (131073, 16, 16384), (16, 131080, 16384)])
@on("gemm_triton", "gemm_hopper", *MMA)
def test_offsets_past_two_to_the_31(kernel, shape):
    a, a_scale, b, b_scale = operands(*shape, "cuda")
    out = kernel(a, a_scale, b, b_scale, Epilogue(), torch.empty(shape[:2], dtype=torch.float16, device="cuda"))
    expected = gemm_dense_ref(a[-2:], a_scale[-2:], b[-16:], b_scale[-16:], Epilogue(), torch.empty(2, 16).cuda())
    torch.testing.assert_close(out[-2:, -16:].float(), expected, rtol=2e-3, atol=1e-4)


@on("lora_down_triton", "lora_down_cuda", "lora_down_cuda@turing")
@pytest.mark.parametrize(
    "shape", [(1, 16, 64), (130, 80, 640), pytest.param((131073, 16, 16384), marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_lora_down(kernel, kernel_device, shape, dtype):
    m, rank, k = shape
    a, a_scale, _, _ = operands(m, 1, k, kernel_device)
    down = noise(rank, k).to(kernel_device, dtype) / k**0.5
    if kernel.turing and dtype is torch.bfloat16:
        assert not kernel.configs(a, a_scale, down)
        return
    expected, step = lora_down_ref(a[-5000:], a_scale[-5000:], down), 2 * torch.finfo(dtype).eps
    for config in lora_down_cuda.TILES if kernel.name == "lora_down_cuda" else [None]:
        torch.testing.assert_close(kernel(a, a_scale, down, config=config)[-5000:], expected, rtol=step, atol=step)


@pytest.mark.parametrize(("m", "n", "width"), [(4096, 12288, 256), (4608, 3072, 224), (256, 1024, 64)])
def test_hopper_tile_width_fills_the_last_wave(m, n, width):
    assert gemm_hopper.configs(Gemm(m, n, 3072, torch.bfloat16), CARDS["sm_90"]) == [width]


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_89", "sm_120", "sm_121"])
@pytest.mark.parametrize(
    "shape", [(4096, 3072, 3072), (4608, 3072, 15360), (512, 3072, 12288), (77, 1280, 8192)], ids=str
)
def test_mma_tiles_keep_most_of_any_card_busy(arch, shape):
    problem, processors = Gemm(*shape, torch.float16), CARDS[arch].processors
    tile, splits = gemm_mma.configs(problem, CARDS[arch])[0]
    jobs = tile.count(problem) * splits
    assert jobs / (-(-jobs // processors) * processors) > 0.5
