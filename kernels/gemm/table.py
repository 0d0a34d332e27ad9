"""The dense product: `launch(a, a_scale, b, b_scale, epilogue, out) -> out`, as `gemm_dense_ref`.

Codes and scales are contiguous, and the scales float32.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ..runtime.device import card
from ..runtime.obstacles import cuda_obstacle, hopper_obstacle, is_before, nvidia_obstacle, triton_obstacle
from ..runtime.reasons import Kind, Reason
from ..runtime.table import Kernel, Operation, Role, noise
from .epilogue import Epilogue
from .ref import gemm_dense_ref

BUCKETS = (128, 1024)  # token counts up to each of these share a search, as do all above
_TIMED_TOKENS = 8192  # up to here, how full the last wave is decides between tiles


class Gemm(NamedTuple):
    m: int
    n: int
    k: int
    dtype: torch.dtype  # of the output
    codes: torch.dtype = torch.int8
    bias: bool = False
    rank: int = 0
    gate: bool = False
    residual: bool = False
    static: bool = False  # every token has the same scale
    block: int = 0  # for the block-scaled product: the columns that share a scale

    @property
    def sink(self) -> bool:
        return self.gate or self.residual

    @property
    def bucket(self) -> int:
        return sum(self.m > tokens for tokens in BUCKETS)


def shrink(problem: Gemm) -> Gemm:
    """Several tiles each way, with the same remainders."""
    return problem._replace(m=298, n=320 + problem.n % 32, k=512 + problem.k % 256)


def example(problem: Gemm, device: torch.device) -> tuple[Any, ...]:
    m, n, k, dtype, codes, bias, rank, gate, residual, static, _ = problem

    def floats(seed: int, *shape: int) -> Any:
        return noise(*shape, seed=seed, dtype=dtype, device=device)

    a, b = noise(m, k, dtype=codes, device=device), noise(n, k, seed=1, dtype=codes, device=device)
    spread = 1 if codes.is_floating_point else 74
    a_scale, b_scale = ((noise(count, seed=2, device=device).abs() + 0.5) / spread for count in (m, n))
    if static:
        a_scale, b_scale = a_scale[:1].repeat(m), b_scale[:1]
    out = floats(3, m, n)
    t, up = (floats(4, m, rank) / rank**0.5, floats(5, n, rank)) if rank else (None, None)
    epilogue = Epilogue(
        floats(6, n) if bias else None, t, up, floats(7, 2 - m % 2, n) if gate else None, out if residual else None
    )
    return a, a_scale, b, b_scale / k**0.5, epilogue, out


def _search(problem: Gemm) -> tuple[Hashable, Gemm]:
    shared = problem.bucket, *problem[1:5], problem.static, bool(problem.rank or problem.sink)
    return shared, problem._replace(m=min(problem.m, _TIMED_TOKENS))


def _kitchen_obstacle(device: torch.device) -> Reason | None:
    if not (torch.version.cuda or "").startswith("13."):  # ComfyUI, too, uses its CUDA kernels only then
        return Reason(Kind.UNSUPPORTED, "comfy-kitchen's kernels need CUDA 13")
    return nvidia_obstacle(device)


def _int_mm_obstacle(device: torch.device) -> Reason | None:
    if device.type != "cuda":
        if torch._C._dispatch_has_kernel_for_dispatch_key(
            "aten::_int_mm", {"cpu": "CPU", "xpu": "XPU"}.get(device.type, "MPS")
        ):
            return None
        return Reason(Kind.UNSUPPORTED, f"this torch has no INT8 matmul on {device.type}")
    if not card(device).int8_units:  # RDNA2 crashes in it
        return Reason(Kind.UNSUPPORTED, f"{card(device).name} has no dependable INT8 matmul in torch")
    # Some nightly builds of torch 2.11 and 2.12 crash too.
    rocm = torch.version.hip and sys.platform == "win32"
    if rocm and (torch.__version__ < "2.11.0.dev0" or is_before(torch.version.hip, (7, 13))):
        remedy = "use torch 2.11 or later, for ROCm 7.13 or later"
        return Reason(Kind.MISSING, "torch's INT8 matmul crashes on a Radeon under Windows", remedy)
    return None


GEMM = Operation(
    "the matrix product",
    __package__,
    (  # INT8 sums are exact, so only the output's rounding differs. Tensor cores sum FP8 with fewer bits.
        Kernel("gemm_hopper", hopper_obstacle, 0.005, Role.FASTEST),
        Kernel("gemm_cublas_rows", hopper_obstacle, 0.01, Role.FASTEST),
        Kernel("gemm_cublas", nvidia_obstacle, 0.01),
        Kernel("gemm_mma", cuda_obstacle, 0.005),
        Kernel("gemm_triton", triton_obstacle, 0.005),
        Kernel("gemm_kitchen", _kitchen_obstacle, 0.007, Role.PEER),
        Kernel("gemm_int_mm", _int_mm_obstacle, 0.007, backend="int_mm"),
    ),
    lambda problem, *operands: gemm_dense_ref(*operands),
    example,
    shrink,
    search=_search,
)
