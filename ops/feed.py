"""What goes into a layer and where its result goes, with the neighbouring work that kernels can absorb."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.quantize.prologue import ACTIVATIONS, NORMS, PLAIN, Prologue
from ..kernels.quantize.ref import act_quant_ref
from ..kernels.quantize.table import QUANTIZE, Quantize
from ..kernels.runtime.table import Launch
from .select import select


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

    __slots__ = (
        "__weakref__",
        "_computed",
        "_forms",
        "device",
        "dtype",
        "features",
        "kind",
        "lead",
        "prologue",
        "tokens",
        "x",
    )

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
        self.device, self.dtype = device, dtype = x.device, x.dtype
        self.tokens, width = shape
        self._forms: dict[Launch, tuple[Tensor, Tensor]] = {}
        self._computed: Feed | None = None
        self.kind: tuple[Any, ...] = device, self.tokens, width, dtype
        """All that a plan needs to know of it: the device, then the first fields of `Quantize`."""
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
        head_width = 0 if head is None else head.shape[1]
        self.features = width + head_width
        self.kind += (
            act,
            norm,
            None if scale is None else scale.dtype,
            None if shift is None else shift.dtype,
            head_width,
        )

    def form(self, quantizer: Launch) -> tuple[Tensor, Tensor]:
        """The codes and scales that a quantizer, selected for this kind of Feed, makes of it."""
        form = self._forms.get(quantizer)
        if form is None:
            form = self._forms[quantizer] = quantizer(self.x, self.prologue, None)
        return form

    def quantized(
        self, rotation: int = 0, codes: torch.dtype = torch.int8, static_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Contiguous codes [M, K] and float32 scales [M], for a caller that has no plan."""
        if not self.tokens:
            return act_quant_ref(self.x, self.prologue, rotation, codes, static_scale)
        problem = Quantize(*self.kind[1:])._replace(rotation=rotation, codes=codes, static=static_scale is not None)
        quantizer = select(QUANTIZE, problem, self.device).launch
        return self.form(quantizer) if static_scale is None else quantizer(self.x, self.prologue, static_scale)

    def dense(self) -> Tensor:
        """[M, K] in x's dtype."""
        return self.x if self.prologue is PLAIN else self.computed().x

    def computed(self) -> Feed:
        """The same input with nothing left to do."""
        if self._computed is None:
            self._computed = Feed(self.quantized(codes=self.dtype)[0])
        return self._computed


class Sink:
    """A layer's output, `out = residual + gate * y`; every part is optional.

    `gate` is [N], or has one row for each batch item or each token. `residual` and `out` have y's shape, may be
    strided views, and may be the same tensor. The result has y's dtype, or `out`'s.
    """

    __slots__ = ("__weakref__", "gate", "kind", "out", "residual")

    def __init__(self, gate: Tensor | None = None, residual: Tensor | None = None, out: Tensor | None = None) -> None:
        self.gate = gate
        self.residual = residual
        self.out = out
        self.kind = None if gate is None else gate.dtype, None if residual is None else residual.dtype

    def _gate_rows(self, tokens: int, width: int) -> Tensor | None:
        """The gate as [B, N]."""
        if self.gate is None:
            return None
        gate = _item_rows("gate", self.gate, tokens, width)
        return gate if gate.dim() == 2 else gate[None]

    def operands(
        self, tokens: int, width: int, dtype: torch.dtype
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Gate, residual and output as the rows that an epilogue takes. The output is None if y has to be copied in."""
        residual, target, out = self.residual, self.out, None
        if residual is not None:
            residual = _rows("residual", residual, tokens, width)
        if target is not None and target.dtype is dtype and (target.is_contiguous() or _is_rows(target)):
            out = residual if target is self.residual else _rows("output", target, tokens, width)
        return self._gate_rows(tokens, width), residual, out

    def deliver(self, y: Tensor) -> Tensor:
        return y if self.out is None else self.out.copy_(y.view(self.out.shape))

    def finish(self, y: Tensor) -> Tensor:
        """Do the work unfused on y [M, N], which is overwritten. Returns `out` if there is one, else y."""
        gate = self._gate_rows(*y.shape)
        if gate is not None and y.numel():
            y.unflatten(0, (gate.shape[0], -1)).mul_(gate[:, None])
        if self.residual is not None:
            if self.out is self.residual and self.residual.dtype is y.dtype:
                return self.residual.add_(y.view(self.residual.shape))
            y.view(self.residual.shape).add_(self.residual)
        return self.deliver(y)


def _rows(name: str, x: Tensor, tokens: int, width: int) -> Tensor:
    rows = as_rows(x)
    if rows.shape != (tokens, width):
        raise ValueError(f"The {name} has {tuple(rows.shape)} values, where the layer gives {(tokens, width)}.")
    return rows


def _is_rows(x: Tensor) -> bool:
    """Whether `as_rows` gives a view, so that writing to it writes to `x`."""
    if x.stride(-1) != 1 or x.dim() > 3:
        return False
    return x.dim() < 3 or 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1)
