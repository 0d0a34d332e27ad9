"""LLM.int8 by the bitsandbytes package: INT8, but input columns that hold an outlier are multiplied in float."""

from __future__ import annotations

import importlib
from functools import cache

import torch
from torch import Tensor

from ...kernels.runtime.memory import row_chunks
from ..feed import Feed, Sink
from ..schemes.int8 import W8A8_SCHEMES, dense_codes, row_scales
from ..weights import LowRank, QuantWeight, WeightFormat
from .base import Engine, finish

OUTLIER_THRESHOLD = 6.0


@cache
def import_obstacle() -> str | None:
    """Why bitsandbytes cannot be used at all, with the remedy; or None."""
    remedy = "run `pip install -U bitsandbytes` with the Python that runs the model, or choose another backend"
    try:
        importlib.import_module("bitsandbytes")
    except Exception as error:  # it loads a native library on import
        return f"bitsandbytes cannot be imported ({error}); {remedy}"
    if not hasattr(torch.ops.bitsandbytes, "int8_mixed_scaled_mm"):
        return f"this bitsandbytes is too old; {remedy}"
    return None


def _obstacle(fmt: WeightFormat, device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"bitsandbytes is not used on {device.type}"
    return import_obstacle()


def run(feed: Feed, weight: QuantWeight, bias: Tensor | None, side: LowRank | None, sink: Sink | None) -> Tensor:
    fmt, bnb = weight.format, torch.ops.bitsandbytes
    x, codes = feed.rotated(fmt.rotation), dense_codes(weight, slice(None)).contiguous()
    absmax = (row_scales(weight, slice(None)).float() * 127).view(-1).expand(fmt.out_features).contiguous()
    bias = None if bias is None else bias.to(x.dtype)
    y = x.new_empty((feed.tokens, fmt.out_features))
    # Chunks bound its int32 product, and keep its 32-bit offsets from overflowing on video.
    for rows in row_chunks(feed.tokens, max(fmt.out_features, fmt.in_features) // 4):
        part = x[rows]
        # It quantizes from float16 only. Whatever overflows is an outlier, and those are read from `part` itself.
        a, a_absmax, outliers = bnb.int8_vectorwise_quant(part.half().contiguous(), OUTLIER_THRESHOLD)
        y[rows] = bnb.int8_mixed_scaled_mm(part, a, codes, a_absmax, absmax, outliers, bias)[0]
    return finish(y, feed, side, sink)


ENGINE = Engine("bnb", lambda fmt: fmt.scheme in W8A8_SCHEMES, _obstacle, run)
