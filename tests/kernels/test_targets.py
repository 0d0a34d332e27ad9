"""Every configuration of the dense kernels compiles for the cards that users have, and fits them."""

import re

import pytest
import torch

from comfyui_w8a8.kernels.blockscale import gemm_hopper as gemm_block_hopper
from comfyui_w8a8.kernels.gemm import dense_hopper as gemm_hopper
from comfyui_w8a8.kernels.gemm.dense_triton import gemm_dense
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.tuning import BUCKETS, candidates
from comfyui_w8a8.kernels.lora import down_cuda as project_cuda
from comfyui_w8a8.kernels.lora.down_triton import project_codes
from comfyui_w8a8.kernels.quantize import quantize_cuda as act_quant_cuda
from comfyui_w8a8.kernels.quantize.prologue import PLAIN, Prologue
from comfyui_w8a8.kernels.quantize.quantize_triton import act_quant
from comfyui_w8a8.kernels.runtime import nvrtc
from support import targets

needs_nvrtc = pytest.mark.skipif(nvrtc.obstacle() is not None, reason=str(nvrtc.obstacle()))


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def launches(card):
    codes, scales = torch.zeros(512, 512, dtype=torch.int8), torch.ones(512)
    full = Epilogue(half(512), half(512, 32), half(512, 32), half(2, 512), half(512, 512))
    for tile in {tile for bucket in range(len(BUCKETS)) for tile in candidates(card, bucket)}:
        gemm_dense(codes, scales, codes, scales, full, half(512, 512), tile)
    ragged = torch.zeros(512, 200, dtype=torch.int8)
    gemm_dense(ragged, scales, ragged, scales[:1], Epilogue(), torch.zeros(512, 512), candidates(card, 2)[0])
    for rank in (32, 128):
        project_codes(codes, scales, half(rank, 512))
    act_quant(half(2, 3072), Prologue(norm="layer", scale=half(1, 3072), shift=half(1, 3072)), 256, torch.int8, None)
    act_quant(half(2, 24576), Prologue(act="situ", head=half(2, 3072)), 256, torch.int8, None)
    act_quant(torch.zeros(2, 65536), PLAIN, 64, torch.int8, None)


@pytest.mark.parametrize("arch", targets.TARGETS)
def test_triton_kernels(arch):
    products = [record for record in targets.compile_all(launches, arch) if record["name"] == "_gemm_dense_kernel"]
    assert len(products) > 5
    assert all(record["integer_mma"] for record in products)


def assert_clean(text, arch):
    _, log = nvrtc.compile_with_log(text, arch)
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"], log
    assert "Performance Loss" not in log  # ptxas says so when it has to serialize wgmma


@needs_nvrtc
@pytest.mark.parametrize("width", gemm_hopper.WIDTHS)
@pytest.mark.parametrize(("dtype", "rank_steps"), [(torch.bfloat16, 0), (torch.float16, 2), (torch.bfloat16, 4)])
def test_hopper_gemm(width, dtype, rank_steps):
    assert_clean(gemm_hopper.source(dtype, width, rank_steps), "sm_90a")


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_120"])
def test_cuda_quantizer_and_projection(arch):
    bf16, int8 = torch.bfloat16, torch.int8
    assert_clean(project_cuda.source(bf16), arch)
    assert_clean(act_quant_cuda.source(bf16, 3072, 256, int8, norm="layer", scale=bf16, shift=bf16), arch)
    assert_clean(act_quant_cuda.source(bf16, 15360, 256, int8, act="gelu_tanh", head=3072), arch)
    assert_clean(act_quant_cuda.source(torch.float16, 320, 64, torch.float16, act="situ"), arch)


@needs_nvrtc
@pytest.mark.parametrize(("dtype", "rank_steps"), [(torch.bfloat16, 0), (torch.float16, 2), (torch.bfloat16, 4)])
def test_hopper_block_gemm(dtype, rank_steps):
    assert_clean(gemm_block_hopper.source(dtype, rank_steps), "sm_90a")
