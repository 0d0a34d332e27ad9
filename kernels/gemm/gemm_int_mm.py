"""The INT8 product through `torch._int_mm`: the last resort on a GPU, and what runs on a CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.device import Card
from ..runtime.memory import row_chunks
from ..runtime.table import Launch
from .epilogue import Epilogue, finish_in_torch
from .table import Gemm


def _product(a: Tensor, b: Tensor) -> Tensor:
    tokens = a.shape[0]
    if a.is_cpu and not torch.cpu._is_vnni_supported():
        # Without VNNI torch._int_mm is a plain loop, many times slower. Float32 sums 1024 such products exactly.
        with torch.autocast("cpu", enabled=False):
            parts = [(x.float() @ w.float().T).int() for x, w in zip(a.split(1024, 1), b.split(1024, 1), strict=True)]
        return sum(parts[1:], parts[0])
    if a.is_cuda and tokens % 32:  # cuBLASLt refuses 16 rows or fewer, and ragged counts on some cards
        a = torch.nn.functional.pad(a, (0, 0, 0, -tokens % 32))
    return torch._int_mm(a, b.T)[:tokens]


def configs(problem: Gemm, card: Card) -> list[None]:
    return [None] if problem.codes is torch.int8 and (card.arch == "cpu" or not (problem.n | problem.k) % 8) else []


def build(config: None, problem: Gemm, device: torch.device) -> Launch:
    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
        y = out if epilogue.residual is None else out.new_empty(out.shape)
        bias, scales = epilogue.bias, b_scale.reshape(-1).expand(problem.n)
        for columns in row_chunks(problem.n, problem.k):
            weights = b[columns]
            for rows in row_chunks(problem.m, len(weights)):
                # Two passes, the fewest that torch's operations allow without rounding twice: 14 bytes an output.
                part = _product(a[rows], weights) * a_scale[rows, None]
                if bias is None:
                    torch.mul(part, scales[columns], out=y[rows, columns])
                else:
                    torch.addcmul(bias[columns].float(), part, scales[columns], out=y[rows, columns])
        return finish_in_torch(y, epilogue, out)

    return launch
