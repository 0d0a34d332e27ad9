"""Dequantizing for NVIDIA cards: `dequantize_cuda.cu`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime import driver, nvrtc
from ..runtime.device import Card, card
from ..runtime.nvrtc import FLOAT_NAMES
from ..runtime.params import Params
from ..runtime.table import Launch
from .table import Dequantize

PARAMS = Params(
    ("const u8*", "codes"),
    ("const void*", "scale"),
    ("const u8*", "zero meta"),
    ("OUT::Bits*", "out"),
    ("int", "first rows k row_bytes per_channel e5m2"),
)


def configs(problem: Dequantize, facts: Card) -> list[int]:
    """A block's threads."""
    return [256] if problem.dtype in FLOAT_NAMES and not problem.layout.k % 8 else []


def source(threads: int, problem: Dequantize) -> str:
    _, _, bits, group, sparse, fp8 = problem.layout
    out = FLOAT_NAMES[problem.dtype]
    return nvrtc.source(
        PARAMS,
        "weight_only/dequantize_cuda.cu",
        OUT=out,
        BITS=bits,
        GROUP=group,
        SPARSE=sparse,
        FP8=fp8,
        THREADS=threads,
    )


def build(threads: int, problem: Dequantize, device: torch.device) -> Launch:
    layout = problem.layout
    function = driver.Function(source(threads, problem), "w8a8_dequantize", device, threads)
    start = function.bind(min(-(-layout.n * layout.k // (8 * threads)), 32 * card(device).processors), PARAMS)

    def launch(
        out: Tensor, first: int, codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None
    ) -> Tensor:
        if codes.data_ptr() & 3:
            codes = codes.clone()
        pointers = (0 if tensor is None else tensor.data_ptr() for tensor in (codes, scale, zero, meta, out))
        start(
            *pointers,
            first,
            out.size(0),
            layout.k,
            layout.row_bytes,
            scale.numel() > 1,
            codes.dtype is torch.float8_e5m2,
        )
        return out

    return launch
