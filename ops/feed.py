"""What goes into a layer and where its result goes, with the neighbouring work that kernels can absorb."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.quantize.prologue import ACTIVATIONS, NORMS, PLAIN, Prologue
from .quantizer import quantizer_for


def as_rows(x: Tensor) -> Tensor:
    """[..., K] -> [M, K] with adjacent columns; a view wherever the strides allow one."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def activated_width(act: str, width: int) -> int:
    if act not in ACTIVATIONS:
        raise ValueError(f"Unknown input_act {act!r}. Use one of: {', '.join(ACTIVATIONS)}.")
    if not ACTIVATIONS[act].gated:
        return width
    if width % 2:
        raise ValueError(f"{act} splits its input in two halves, but the input has an odd width: {width}.")
    return width // 2


def _item_rows(name: str, values: Tensor, tokens: int, width: int) -> Tensor:
    """`values` as [B, width]. A vector stays one, because making a view costs a third of a launch."""
    shape = values.shape
    if shape == (width,) and values.is_contiguous():
        return values
    if len(shape) == 3 and shape[1] > 1 and shape[0] * shape[1] != tokens:
        raise ValueError(f"A {name} of shape {tuple(shape)} must be expanded to all {tokens} tokens.")
    values = as_rows(values)
    if shape[-1] != width or (tokens and tokens % values.size(0)):
        raise ValueError(f"A {name} of shape {tuple(shape)} does not fit {tokens} tokens of {width} features.")
    return values


class Feed:
    """A layer's input, `cat([head, norm(act(x)) * (scale + offset) + shift], -1)`, not computed until it is asked for.

    `scale` and `shift` are [K], or have one row for each batch item or each token. Every form of the input is made
    once, so layers that share a Feed share its quantization; `x` must not change while the Feed is in use.
    """

    __slots__ = ("_forms", "features", "lead", "prologue", "tokens", "x")

    def __init__(
        self,
        x: Tensor,
        act: str | None = None,
        norm: str | None = None,
        eps: float = 1e-6,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        head: Tensor | None = None,
        offset: float = 0.0,
    ) -> None:
        shape = x.shape
        self.lead = shape[:-1]
        if len(shape) != 2 or not x.is_contiguous():
            x = as_rows(x)
            shape = x.shape
        self.x = x
        self.tokens, width = shape
        self._forms: dict[object, tuple[Tensor, Tensor]] = {}
        if act is None and norm is None and scale is None and shift is None and head is None:
            self.prologue, self.features = PLAIN, width
            return
        if act is not None:
            width = activated_width(act, width)
        if norm not in NORMS:
            raise ValueError(f"Unknown norm {norm!r}. Use 'layer' or 'rms'.")
        if head is not None:
            head = as_rows(head if head.dtype == x.dtype else head.to(x.dtype))
            if head.shape[0] != self.tokens or norm is not None or scale is not None or shift is not None:
                raise ValueError("A head needs as many tokens as the input, and no norm, scale or shift.")
        if scale is not None:
            scale = _item_rows("scale", scale, self.tokens, width)
        if shift is not None:
            shift = _item_rows("shift", shift, self.tokens, width)
        self.prologue = Prologue(act, norm, eps, scale, shift, offset, head)
        self.features = width if head is None else width + head.shape[1]

    def _form(self, rotation: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        form = self._forms.get((rotation, dtype))
        if form is None:
            form = quantizer_for(self.x.device)(self.x, self.prologue, rotation, dtype, None)
            self._forms[rotation, dtype] = form
        return form

    def cached(self, make: Callable[..., tuple[Tensor, Tensor]], *args: object) -> tuple[Tensor, Tensor]:
        """`make(self, *args)`, computed once: for an engine that has a quantizer of its own."""
        form = self._forms.get((make, args))
        if form is None:
            form = self._forms[make, args] = make(self, *args)
        return form

    def dense(self) -> Tensor:
        """[M, K] in x's dtype."""
        return self.rotated(0)

    def rotated(self, rotation: int) -> Tensor:
        """[M, K] in x's dtype, rotated in groups of `rotation`."""
        return self.x if self.prologue is PLAIN and not rotation else self._form(rotation, self.x.dtype)[0]

    def int8(self, rotation: int) -> tuple[Tensor, Tensor]:
        """Contiguous int8 codes [M, K] and float32 scales [M]."""
        return self._form(rotation, torch.int8)

    def fp8(self, static_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Contiguous E4M3 codes [M, K] and float32 scales [M]: each token's own, or `static_scale` repeated."""
        if static_scale is None:
            return self._form(0, torch.float8_e4m3fn)
        return quantizer_for(self.x.device)(self.x, self.prologue, 0, torch.float8_e4m3fn, static_scale)


class Sink:
    """A layer's output, `out = residual + gate * y`; every part is optional.

    `gate` is [N], or has one row for each batch item or each token. `residual` and `out` have y's shape, may be
    strided views, and may be the same tensor. The result has y's dtype, or `out`'s.
    """

    __slots__ = ("gate", "out", "residual")

    def __init__(self, gate: Tensor | None = None, residual: Tensor | None = None, out: Tensor | None = None) -> None:
        self.gate = gate
        self.residual = residual
        self.out = out

    def gate_rows(self, tokens: int, width: int) -> Tensor | None:
        """The gate as [B, N]."""
        if self.gate is None:
            return None
        gate = _item_rows("gate", self.gate, tokens, width)
        return gate if gate.dim() == 2 else gate[None]

    def finish(self, y: Tensor) -> Tensor:
        """Do the work unfused on y [M, N], which is overwritten. Returns `out` if there is one, else y."""
        gate = self.gate_rows(*y.shape)
        if gate is not None and y.numel():
            y.unflatten(0, (gate.shape[0], -1)).mul_(gate[:, None])
        if self.residual is not None:
            y.view(self.residual.shape).add_(self.residual)
        return y if self.out is None else self.out.copy_(y.view(self.out.shape))
