"""The block-scaled and FP8 kernels compile for the cards that users have, and fit them."""

import pytest
import torch

from comfyui_w8a8.kernels.blockscale.gemm_triton import block_tile, gemm_block
from comfyui_w8a8.kernels.blockscale.quantize_triton import block_quant
from comfyui_w8a8.kernels.gemm.dense_triton import gemm_dense
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.tuning import candidates
from comfyui_w8a8.kernels.quantize.prologue import PLAIN, Prologue
from comfyui_w8a8.kernels.quantize.quantize_triton import act_quant
from support import targets


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def block_launches(card):
    codes, scales = torch.zeros(512, 512, dtype=torch.int8), torch.ones(8, 512)
    full = Epilogue(half(512), half(512, 32), half(512, 32), half(2, 512), half(512, 512))
    for tile in {block_tile(card, block, tokens) for block in (64, 128) for tokens in (1, 4096)}:
        gemm_block(codes, scales, codes, scales, full, half(512, 512), tile)
    block_quant(half(2, 1024), prologue=Prologue("situ", head=half(2, 128)))
    block_quant(half(2, 1024), tiled=True)


def fp8_launches(card):
    codes, scales = act_quant(half(512, 512), PLAIN, 0, torch.float8_e4m3fn, None)
    gemm_dense(codes, scales, codes, scales, Epilogue(half(512)), half(512, 512), candidates(card, 2)[0])


@pytest.mark.parametrize("arch", targets.TARGETS)
def test_block_kernels(arch):
    products = [record for record in targets.compile_all(block_launches, arch) if "gemm" in record["name"]]
    assert len(products) >= 2
    assert all(record["integer_mma"] for record in products)


@pytest.mark.parametrize("arch", ["sm_89", "sm_120", "gfx1201"])
def test_fp8_kernels(arch):
    assert targets.compile_all(fp8_launches, arch)[-1]["float_mma"]
