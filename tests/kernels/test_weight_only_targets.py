"""The weight-only kernels compile for the cards that users have, and fit them."""

import re

import pytest
import torch

from comfyui_w8a8.kernels.runtime import nvrtc
from comfyui_w8a8.kernels.weight_only import matmul_cuda as weight_only_cuda
from comfyui_w8a8.kernels.weight_only import matmul_triton as weight_only
from comfyui_w8a8.ops.engines.weight_only import parts
from comfyui_w8a8.ops.schemes.weight_only import layout_of
from support import lowbit, targets


def launches(card):
    for name in ("int8", "int4", "fp6", "int4_2:4"):
        weight = lowbit.weight(name, 32, 1152)
        operands = (layout_of(weight.format), *parts(weight))
        x = torch.zeros(32, 1152, dtype=torch.bfloat16)
        weight_only.weight_only(x, *operands, x[0])
        weight_only.dequantize_rows(x, 0, *operands)


@pytest.mark.parametrize("arch", ["sm_86", "sm_120", "gfx1100", "gfx1201"])
def test_triton_kernels(arch):
    products = [record for record in targets.compile_all(launches, arch) if record["name"] == "_weight_only_kernel"]
    assert [record["float_mma"] for record in products] == [True] * 4


@pytest.mark.skipif(nvrtc.obstacle() is not None, reason=str(nvrtc.obstacle()))
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_120"])
def test_cuda_kernel(arch):
    for index, name in enumerate(lowbit.MAIN):
        layout = layout_of(lowbit.format_of(name, 32, 3072))
        dtype = torch.float16 if index % 3 == 2 else torch.bfloat16
        _, log = nvrtc.compile_with_log(weight_only_cuda.source(layout, dtype, 4), arch)
        assert int(re.findall(r"(\d+) bytes spill stores", log)[0]) <= 32, log
