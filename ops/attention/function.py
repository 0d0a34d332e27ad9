"""`attention`, for any program."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...kernels.runtime.log import warn_once
from ..library.attention import attention as attention_op
from ..library.attention import check_call, routed
from .exact import TORCH_DEFAULT


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None, precision: str = "int8"
) -> Tensor:
    """`scaled_dot_product_attention` on [batch, heads, tokens, head dim]. k and v may have fewer heads than q.

    `mask` is boolean with True to attend, or additive. With `precision="int8"`, a call that INT8 would make wrong or
    slower runs exact, and the log says why. A CPU computes the reference, with the kernels' own rounding.
    `precision="exact"` is the fastest 16-bit kernel on the card, with its set-up for a new length counted.
    """
    tensors: dict[str, Any] = {"q": q, "k": k, "v": v, **({} if mask is None else {"mask": mask})}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"attention: {name} must be a tensor, not {type(tensor).__name__}.")
    if scale is not None and not torch.compiler.is_compiling():  # where it may be a symbol
        if isinstance(scale, bool) or not isinstance(scale, Real) or not math.isfinite(scale):
            raise ValueError(f"attention: scale must be a finite number or None, not {scale!r}.")
        scale = float(scale)
    call = check_call(q, k, v, mask, scale, precision)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        if precision == "int8" and not torch.compiler.is_compiling():
            warn_once("some attention calls run exact, not in INT8: they need gradients.")
        return TORCH_DEFAULT.attend(call)
    return attention_op(q, k, v, mask, scale, precision) if torch.compiler.is_compiling() else routed(call, precision)
