"""Every CUDA kernel compiles for the cards that it is offered to, fits them, and keeps its values in registers."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch

from comfyui_w8a8.kernels.gemm import gemm_hopper, gemm_mma
from comfyui_w8a8.kernels.gemm.table import Gemm
from comfyui_w8a8.kernels.lora import lora_down_cuda
from comfyui_w8a8.kernels.lora.table import LoraDown
from comfyui_w8a8.kernels.qk_rope.table import QkRope
from comfyui_w8a8.kernels.quantize.table import Quantize
from comfyui_w8a8.kernels.runtime import nvrtc
from comfyui_w8a8.kernels.sparse import sparse_hopper, sparse_mma
from comfyui_w8a8.kernels.weight_only.table import Dequantize, Matmul
from comfyui_w8a8.ops.schemes.weight_only import layout_of
from support import lowbit, machine_code
from support.kernels import CARDS, ROWS

pytestmark = pytest.mark.skipif(nvrtc.obstacle() is not None, reason=str(nvrtc.obstacle()))
BF16, F16, F32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
NVIDIA = [arch for arch, card in CARDS.items() if card.sm]
PLAIN = Gemm(4096, 3072, 3072, BF16, bias=True)
EVERY_TERM = PLAIN._replace(dtype=F16, rank=32, gate=True, residual=True)


def compiled(name, arch, cases, spills=0):
    """The cubins for (config, problem) pairs. With no config, the kernel's own choice, which it must have."""
    operation, _ = ROWS[name]
    module, card = import_module(f".{name}", operation.package), CARDS[arch]
    texts = [module.source(config or module.configs(problem, card)[0], problem) for config, problem in cases]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda text: nvrtc.compile_with_log(text, nvrtc.target(card.sm)), texts))
    for case, (_, log) in zip(cases, results, strict=True):
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= spills, (case, log)
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= spills, (case, log)
        assert "Performance Loss" not in log  # ptxas says so when it has to serialize wgmma
    return [cubin for cubin, _ in results]


@pytest.mark.parametrize("arch", NVIDIA)
def test_mma_gemm(arch):
    card = CARDS[arch]
    tiles = gemm_mma.tiles(card)
    assert all(tile.shared <= min(card.shared_memory, 99 << 10) for tile in tiles)
    cases = [((tile, 1), EVERY_TERM) for tile in tiles] + [
        ((tiles[0], 1), PLAIN),
        ((tiles[0], 1), PLAIN._replace(dtype=F32)),
    ]
    for cubin, ((tile, _), _) in zip(compiled("gemm_mma", arch, cases), cases, strict=True):
        loop = machine_code.main_loop(cubin, "IMMA")
        shape = 8 * 8 * 16 if card.sm == 75 else 16 * 8 * 32
        assert loop["IMMA"] == tile.warp_rows * tile.warp_columns * tile.depth // shape
        padding = 1 if card.sm >= 120 else 0  # its compiler puts an idle instruction after most MMAs
        limit = 2.2 if tile.warp_rows * tile.warp_columns >= 64 * 64 else 3.5
        assert loop.total() / loop["IMMA"] < limit + padding, (tile, loop)
    if card.e4m3_units and card.sm != 90:  # Hopper's mma.sync has no FP8, and converts to float16 first
        compiled("gemm_mma", arch, [((tiles[0], 1), EVERY_TERM._replace(codes=E4M3))])


def test_hopper_gemms():
    ranks = PLAIN, EVERY_TERM, PLAIN._replace(rank=128)
    widest, *others = gemm_hopper.WIDTHS
    compiled("gemm_hopper", "sm_90", [(widest, problem) for problem in ranks] + [(width, ranks[2]) for width in others])
    compiled("block_gemm_hopper", "sm_90", [(None, problem._replace(block=128)) for problem in ranks])


@pytest.mark.parametrize("arch", NVIDIA)
def test_small_kernels(arch):
    half = F16 if arch == "sm_75" else BF16
    modulated = Quantize(9, 3072, half, norm="layer", scale=half, shift=half, rotation=256)
    quantizers = [
        modulated,
        Quantize(9, 12288, BF16, "gelu_tanh", head=3072, rotation=256),
        Quantize(9, 640, F16, "situ", rotation=64, codes=F16),
        Quantize(9, 20480, F32, "swiglu", rotation=256),
        Quantize(9, 3072, BF16, rotation=256, exact=True),
    ]
    compiled("quantize_cuda", arch, [(None, problem) for problem in quantizers])
    compiled("lora_down_cuda", arch, [(shape, LoraDown(9, 32, 3072, half)) for shape in lora_down_cuda.TILES])
    ropes = QkRope(1, 9, 24, 24, 128, False, half, half, F32), QkRope(1, 9, 40, 0, 128, True, F32, half, None)
    compiled(
        "qk_rope_cuda",
        arch,
        [(None, problem) for problem in (*ropes, QkRope(1, 9, 32, 32, 128, True, half, half, half, True, True))],
    )


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90", "sm_120"])
def test_weight_only_kernels(arch):
    layouts = [layout_of(lowbit.format_of(name, 32, 3072)) for name in lowbit.MAIN]
    dtypes = [F16 if arch == "sm_75" or index % 3 == 2 else BF16 for index in range(len(layouts))]
    products = [
        (4, Matmul(9, *case)) for case in zip(layouts, dtypes, strict=True) if arch != "sm_75" or not case[0].sparse
    ]
    compiled("weight_only_cuda", arch, products, spills=32)
    compiled(
        "dequantize_cuda",
        arch,
        [(None, Dequantize(layout, BF16)) for layout in [*layouts, layouts[0]._replace(fp8=True)]],
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_sparse_mma(arch):
    cases = [
        (None, PLAIN._replace(m=32760)),
        (None, EVERY_TERM._replace(m=32760)),
        (None, PLAIN._replace(m=50, dtype=F32)),
    ]
    for cubin in compiled("sparse_mma", arch, cases, spills=16 if arch == "sm_120" else 0):
        assert not machine_code.main_loop(cubin, "IMMA").keys() & {"LDL", "STL"}
    configs = [sparse_mma.configs(problem, CARDS[arch])[0] for _, problem in cases]
    assert [tokens for tokens, _ in configs] == [128, 128, 64]
    assert all(stages * sparse_mma.stage_bytes(tokens) <= CARDS[arch].shared_memory for tokens, stages in configs)


def test_sparse_hopper():
    widest, *others = sparse_hopper.TOKENS
    # The widest tile's sums leave 32 registers for everything else, and a few values wait in memory.
    compiled("sparse_hopper", "sm_90", [(widest, PLAIN), (widest, EVERY_TERM)], spills=64)
    compiled("sparse_hopper", "sm_90", [(tokens, PLAIN) for tokens in others] + [(192, EVERY_TERM), (64, EVERY_TERM)])


def test_a_card_that_is_newer_than_nvrtc_gets_its_generations_code():
    assert [nvrtc.target(sm) for sm in (86, 90, 129)] == ["sm_86", "sm_90a", nvrtc.target(121)]
