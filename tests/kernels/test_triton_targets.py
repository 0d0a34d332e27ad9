"""The Triton kernels compile for the cards that users have, fit them, and keep their sums in registers."""

from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from comfyui_w8a8.kernels.blockscale.table import BlockQuantize
from comfyui_w8a8.kernels.gemm.table import BUCKETS, Gemm
from comfyui_w8a8.kernels.lora.table import LoraDown
from comfyui_w8a8.kernels.qk_rope.table import QkRope
from comfyui_w8a8.kernels.quantize.table import Quantize
from comfyui_w8a8.kernels.sparse.table import Expand
from comfyui_w8a8.kernels.weight_only.table import Dequantize, Matmul
from comfyui_w8a8.ops.schemes.weight_only import layout_of
from support import lowbit, targets
from support.kernels import CARDS, ROWS

ARCHS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "gfx1100", "gfx1201"]
BF16, F32, E4M3, CPU = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.device("cpu")
EVERY_TERM = Gemm(2048, 512, 512, BF16, bias=True, rank=32, gate=True, residual=True)


def launches(card):
    """Triton is a Radeon's only path, so it gets every kernel. On NVIDIA's it is a rival for the products."""
    cases = [("gemm_triton", EVERY_TERM), ("gemm_triton", EVERY_TERM._replace(codes=E4M3, rank=0))]
    if card.arch not in ("sm_80", "sm_90"):
        cases += [("gemm_triton", EVERY_TERM._replace(m=m)) for m in BUCKETS]
    if card.arch in ("sm_86", "sm_120", "gfx1100", "gfx1201"):
        cases += [
            ("gemm_triton", Gemm(64, 512, 200, F32)),
            *(("block_gemm_triton", EVERY_TERM._replace(block=block)) for block in (64, 128)),
            ("block_quantize_triton", BlockQuantize(2, 1024, BF16, "situ", 128, tiled=True)),
        ]
    if card.arch in ("sm_86", "gfx1100", "gfx1201"):
        layouts = [layout_of(lowbit.format_of(name, 32, 1152)) for name in ("int8", "int4", "fp6", "int4_2:4")]
        cases += [
            ("quantize_triton", Quantize(2, 3072, BF16, None, "layer", BF16, BF16, rotation=256)),
            ("quantize_triton", Quantize(2, 32768, F32, "situ", head=3072, rotation=64)),
            ("quantize_triton", Quantize(2, 512, BF16, codes=E4M3)),
            ("lora_down_triton", LoraDown(512, 128, 512, BF16)),
            ("qk_rope_triton", QkRope(1, 2, 48, 12, 128, False, BF16, BF16, F32)),
            ("qk_rope_triton", QkRope(1, 2, 32, 0, 128, True, BF16, BF16, BF16, True, True)),
            ("expand_triton", Expand(64, 512)),
            *(("weight_only_triton", Matmul(32, layout, BF16, True)) for layout in layouts),
            *(("dequantize_triton", Dequantize(layout, BF16)) for layout in layouts),
        ]
    for name, problem in cases:
        operation, kernel = ROWS[name]
        for config in operation.configs(kernel, problem, CPU):
            operation.build(kernel, config, problem, CPU)(*operation.example(problem, CPU))


@pytest.fixture(scope="module")
def records(request):
    """For the cards whose tests were selected."""
    archs = [item.callspec.params["arch"] for item in request.session.items if item.module is request.module]
    return targets.compile_all(launches, archs)


@pytest.mark.parametrize("arch", ARCHS)
def test_kernels_fit_and_products_use_the_matrix_units_without_spilling(records, arch):
    assert [record for record in records[arch] if record["shared"] > CARDS[arch].shared_memory] == []
    products = [record for record in records[arch] if record["name"] == "_gemm_kernel"]
    assert len(products) >= 2 and any(record["fp8"] for record in products) == CARDS[arch].e4m3_units
    if Version(version("triton")) >= Version("3.6"):  # in 3.3, small tiles spill on ragged widths
        assert [record for record in products if record["spills_in_loop"]] == []
    for record in records[arch]:
        if "gemm" in record["name"] or record["name"] == "_weight_only_kernel":
            assert record["integer_mma" if "gemm" in record["name"] and not record["fp8"] else "float_mma"], record
