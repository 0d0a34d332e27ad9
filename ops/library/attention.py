"""Attention as one op, which is what torch.compile sees. It has no gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.attention.ref import empty_output
from ...kernels.runtime.log import warn_once
from ..attention.call import Operands
from ..attention.exact import TORCH_DEFAULT, exact_attention
from ..attention.int8 import int8_attention, int8_kernel
from ..attention.run import check_precision


def _fault(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    if not q.dim() == k.dim() == v.dim() == 4:
        return "q, k and v must be [batch, heads, tokens, head dim]"
    if not (q.is_floating_point() and q.dtype.itemsize > 1 and q.dtype == k.dtype == v.dtype):
        return f"q, k and v must have one float type, not {q.dtype}, {k.dtype} and {v.dtype}"
    if not q.device == k.device == v.device:
        return f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}"
    if k.shape[:3] != v.shape[:3]:
        return "k and v must agree in batch, heads and tokens"
    if q.shape[3] != k.shape[3] or q.shape[3] == 0:
        return "q and k must have one head dim, of 1 or more"
    if k.shape[0] != 1 and k.shape[0] != q.shape[0]:
        return "k and v must have q's batch, or a batch of 1"
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        return "q's heads must be a multiple of k's"
    if mask is None:
        return None
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        return f"mask must be boolean or an additive float, not {mask.dtype}"
    if mask.device != q.device:
        return f"mask must be on {q.device}, not {mask.device}"
    sizes = zip(mask.shape[::-1], (k.shape[2], *q.shape[2::-1]), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != full for size, full in sizes):
        return f"mask is {list(mask.shape)}, which does not broadcast to [batch, heads, queries, keys]"
    return None


def check_call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, precision: str) -> Operands:
    """Raises ValueError for operands that do not fit each other, since kernels work on bare addresses."""
    check_precision(precision)
    if fault := _fault(q, k, v, mask):
        raise ValueError(f"attention: {fault}. q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}.")
    if k.shape[0] != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    return Operands(q, k, v, None if mask is None else mask[(None,) * (4 - mask.dim())], scale)


def routed(call: Operands, precision: str) -> Tensor:
    if precision == "int8":
        kernel = int8_kernel(call, TORCH_DEFAULT)
        if not isinstance(kernel, str):
            return int8_attention(kernel, call)
        warn_once(f"some attention calls run exact, not in INT8: {kernel}.")
    return exact_attention(call)[0]


def as_promised(out: Tensor) -> Tensor:
    """With the strides of `promise`, which compiled code relies on. It is a copy only if the memory's order differs."""
    if not out.transpose(1, 2).is_contiguous():
        return empty_output(out).copy_(out)
    _, heads, queries, width = out.shape
    return out.as_strided(out.shape, (queries * heads * width, width, heads * width, 1)).detach()


def promise(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


@torch.library.custom_op("w8a8::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None, precision: str = "int8"
) -> Tensor:
    """As `comfyui_w8a8.attention`. The result is [batch, queries, heads, head dim] in memory."""
    return as_promised(routed(check_call(q, k, v, mask, scale, precision), precision))


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> Tensor:
    return promise(q, v)
