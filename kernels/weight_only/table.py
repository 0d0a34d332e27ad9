"""Two operations on a weight that is given as its contiguous `codes, scale, zero, meta`:

launch(x, *weight, bias) -> gain * x W^T + bias, for x [M, K] and bias in one dtype
launch(out, first, *weight) -> out, a contiguous [R, K] that is filled with the rows of W from `first`
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.obstacles import cuda_obstacle, triton_obstacle
from ..runtime.reasons import Kind, Reason
from ..runtime.table import Kernel, Operation, noise
from ..sparse.table import random_meta
from .packing import Layout
from .ref import dequantize_ref


class Matmul(NamedTuple):
    m: int
    layout: Layout
    dtype: torch.dtype
    bias: bool = False
    gain: int = 1


class Dequantize(NamedTuple):
    layout: Layout
    dtype: torch.dtype


def _small(layout: Layout) -> Layout:
    return layout._replace(n=min(layout.n, 48))


def _weight(layout: Layout, device: torch.device) -> tuple[Any, ...]:
    kind = torch.float8_e4m3fn if layout.fp8 else torch.int8 if layout.bits == 8 else torch.uint8
    table = layout.n, layout.groups
    scale = (noise(*table, device=device).abs() + 0.5) / (2 ** (layout.bits - 1) * layout.k**0.5)
    zero = noise(*table, dtype=torch.uint8, device=device) % 16 if layout.bits == 4 and not layout.sparse else None
    meta = random_meta(layout.n, layout.k, device) if layout.sparse else None
    return (
        noise(layout.n, layout.row_bytes, dtype=kind, device=device),
        scale.bfloat16() if layout.group else scale,
        zero,
        meta,
    )


def _matmul_ref(problem: Matmul, x: Tensor, *operands: Any) -> Tensor:
    codes, scale, zero, meta, bias = operands
    y = problem.gain * x.float() @ dequantize_ref(problem.layout, codes, scale, zero, meta).T
    return (y if bias is None else y + bias).to(x.dtype)


def _matmul_example(problem: Matmul, device: torch.device) -> tuple[Any, ...]:
    m, layout, dtype, bias, _ = problem
    biases = noise(layout.n, dtype=dtype, device=device) / 8 if bias else None
    return noise(m, layout.k, dtype=dtype, device=device), *_weight(layout, device), biases


def _dequantize_ref(problem: Dequantize, out: Tensor, first: int, *weight: Any) -> Tensor:
    codes, scale, zero, meta = weight
    return out.copy_(dequantize_ref(problem.layout, codes, scale, zero, meta, slice(first, first + len(out))))


def _dequantize_example(problem: Dequantize, device: torch.device) -> tuple[Any, ...]:
    layout, first = problem.layout, problem.layout.n // 4
    return torch.zeros(layout.n - first, layout.k, dtype=problem.dtype, device=device), first, *_weight(layout, device)


@cache
def bnb_import_obstacle() -> Reason | None:
    remedy = "run `pip install -U bitsandbytes` with the Python that runs the model, or choose another backend"
    try:
        importlib.import_module("bitsandbytes")
    except Exception as error:  # it loads a native library on import
        return Reason(Kind.MISSING, f"bitsandbytes cannot be imported ({error})", remedy)
    return (
        None
        if hasattr(torch.ops.bitsandbytes, "int8_linear_matmul")
        else Reason(Kind.MISSING, "this bitsandbytes is too old", remedy)
    )


def _bnb_obstacle(device: torch.device) -> Reason | None:
    if device.type not in ("cpu", "cuda"):
        return Reason(Kind.UNSUPPORTED, f"bitsandbytes is not used on {device.type}")
    return bnb_import_obstacle()


MATMUL = Operation(
    "the weight-only product",
    __package__,
    (  # Weights are rounded to the input's dtype. bitsandbytes also rounds the input to INT8.
        Kernel("weight_only_cuda", cuda_obstacle, 0.01),
        Kernel("weight_only_triton", triton_obstacle, 0.01),
        Kernel("llm_int8_bnb", _bnb_obstacle, 0.02, backend="bnb"),
    ),
    _matmul_ref,
    _matmul_example,
    lambda problem: problem._replace(m=19, layout=_small(problem.layout)),
)
DEQUANTIZE = Operation(
    "dequantizing",
    __package__,
    (Kernel("dequantize_cuda", cuda_obstacle, 1e-4), Kernel("dequantize_triton", triton_obstacle, 0.005)),
    _dequantize_ref,
    _dequantize_example,
    lambda problem: problem._replace(layout=_small(problem.layout)),
)
