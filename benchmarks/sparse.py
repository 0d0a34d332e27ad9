"""2:4 layers with bias, quantizer counted, beside bf16, our dense kernels and torch's cuSPARSELt binding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from shapes import SHAPES
from timing import call_times, forced, gpu_times
from torch import Tensor

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.table import Gemm
from comfyui_w8a8.kernels.sparse.table import SPARSE_GEMM
from comfyui_w8a8.ops.feed import Feed
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.sparsity import expand, magnitude_mask

Row = dict[str, Any]
Rivals = dict[str, Callable[[], Tensor]]
RANKS = (32, 128)


def _rivals(m: int, n: int, k: int) -> tuple[Rivals, Callable[[], Tensor], float]:
    """Our contenders, the cuSPARSELt GEMM alone, and the sparse layer's error against the pruned layer in bf16."""
    linear = torch.nn.Linear(k, n, device="cuda", dtype=torch.bfloat16)
    torch.nn.init.normal_(linear.weight, std=k**-0.5)
    whole, dense = linear.weight.clone(), QuantLinear.from_linear(linear)
    linear.weight.mul_(magnitude_mask(whole))
    sparse = QuantLinear.from_linear(linear, backend="sparse")
    x, weight, bias = torch.randn(m, k, device="cuda").to(whole), sparse.quant_weight, linear.bias
    choice = sparse.runner.warm_up(x.device, x.dtype)
    if choice.backend != "sparse" or weight.meta is None:
        raise RuntimeError(f"The sparse kernels do not run here: {choice.why}")
    codes, scale = Feed(x).quantized()
    operands = (codes, scale, weight.codes, weight.scale, Epilogue(bias), x.new_empty(m, n), weight.meta)
    problem = Gemm(m, n, k, x.dtype, bias=True)
    expanded = Runner("", weight.format, "tc")

    def corrected(rank: int) -> Callable[[], Tensor]:
        with_factors = replace(weight, down=torch.randn(rank, k).to(x) / k**0.5, up=torch.randn(n, rank).to(x) / rank)
        return lambda: sparse.runner(x, with_factors, bias)

    rivals: Rivals = {
        "bf16": lambda: torch.nn.functional.linear(x, whole, bias),
        "dense": lambda: dense(x),
        "sparse": lambda: sparse(x),
        **{f"rank{rank}": corrected(rank) for rank in RANKS},
        "expanded": lambda: expanded(x, weight, bias),
        "gemm": partial(forced(SPARSE_GEMM, "sparse_hopper", problem), *operands),
        "mma_gemm": partial(forced(SPARSE_GEMM, "sparse_mma", problem, (128, 2)), *operands),
    }
    packed = torch._cslt_compress(expand(weight.codes, weight.meta))
    padded = torch.nn.functional.pad(codes, (0, 0, 0, -m % 16))

    def cusparselt() -> Tensor:
        return torch._cslt_sparse_mm(packed, padded.T, out_dtype=x.dtype, transpose_result=True)

    expected = linear(x[-256:]).float()
    return rivals, cusparselt, float((sparse(x)[-256:] - expected).norm() / expected.norm())


def _row(name: str, shape: tuple[int, int, int]) -> Row:
    rivals, cusparselt, error = _rivals(*shape)
    row: Row = {"layer": name, "shape": shape, "error": round(error, 5)}
    row |= {f"{rival}_us": round(time, 1) for rival, time in gpu_times(rivals, 10).items()}
    # cuSPARSELt is planned anew on every call, so only calls in a row show what it costs.
    for rival, function in (("sparse", rivals["sparse"]), ("cusparselt_gemm", cusparselt)):
        row[f"{rival}_wall_us"] = round(call_times(function, 8)[1], 1)
    return row


@torch.inference_mode()
def run() -> list[Row]:
    rows = [_row(*entry) for entry in SHAPES.items()]

    def mean(slower: str, faster: str) -> float:
        return round(geometric_mean(row[f"{slower}_us"] / row[f"{faster}_us"] for row in rows), 3)

    means = {
        f"{ours}_over_{rival}": mean(rival, ours)
        for ours in ("sparse", *(f"rank{rank}" for rank in RANKS), "expanded")
        for rival in ("bf16", "dense")
    }
    means["sparse_over_cusparselt_gemm"] = mean("cusparselt_gemm_wall", "sparse_wall")
    return [*rows, {"layer": "mean of ten"} | means]
