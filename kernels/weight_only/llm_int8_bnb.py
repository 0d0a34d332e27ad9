"""LLM.int8 by the bitsandbytes package: INT8, but input columns that hold an outlier are multiplied in float."""

from __future__ import annotations

import torch
from torch import Tensor

from ..runtime.device import Card
from ..runtime.memory import row_chunks
from ..runtime.table import Launch
from ..sparse.compressed import expand
from .table import Matmul

OUTLIER_THRESHOLD = 6.0


def configs(problem: Matmul, card: Card) -> list[None]:
    return [None] if problem.layout.bits == 8 and not (problem.layout.group or problem.layout.fp8) else []


def build(config: None, problem: Matmul, device: torch.device) -> Launch:
    bnb, (m, layout, _, _, gain) = torch.ops.bitsandbytes, problem

    def launch(
        x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | None, meta: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        codes, scale = codes if meta is None else expand(codes, meta), scale.reshape(-1) * gain
        y = x.new_empty((m, layout.n))
        # Chunks bound its int32 product, and keep its 32-bit offsets from overflowing on video.
        for rows in row_chunks(m, max(layout.n, layout.k)):
            part = x[rows]
            # It quantizes from float16 only. Whatever overflows is an outlier, and those are read from `part` itself.
            a, absmax, outliers = bnb.int8_vectorwise_quant(part.half().contiguous(), OUTLIER_THRESHOLD / gain)
            # Its own scaling writes float16, whatever the input's type, so that is done here.
            sums = bnb.int8_linear_matmul(a, codes) * (absmax / 127)[:, None]
            if outliers is not None and outliers.numel():
                sums.addmm_(part[:, outliers].float(), codes[:, outliers].float().T)
            y[rows] = sums.mul_(scale) if bias is None else torch.addcmul(bias, sums, scale)
        return y

    return launch
