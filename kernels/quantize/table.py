"""The per-token quantizer: `launch(x, prologue, static_scale) -> (codes, scales)`, as `act_quant_ref`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.obstacles import cuda_obstacle, no_obstacle, triton_obstacle
from ..runtime.table import Kernel, Operation, Role, noise
from .prologue import CODE_LIMITS, Prologue
from .ref import act_quant_ref


class Quantize(NamedTuple):
    tokens: int
    width: int  # of x
    dtype: torch.dtype
    act: str | None = None
    norm: str | None = None
    scale: torch.dtype | None = None
    shift: torch.dtype | None = None
    head: int = 0  # its width
    rotation: int = 0
    codes: torch.dtype = torch.int8
    static: bool = False  # the caller gives the scale
    exact: bool = False  # for a weight, which is rounded once: no step may be approximate

    @property
    def plain(self) -> bool:
        """Whether x is the layer's input as it is."""
        return not (self.act or self.norm or self.scale or self.shift or self.head)

    @property
    def features(self) -> int:
        return Prologue(self.act).features(self.width) + self.head


def _reference(problem: Quantize, x: Tensor, prologue: Prologue, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    return act_quant_ref(x, prologue, problem.rotation, problem.codes, static_scale)


def _example(problem: Quantize, device: torch.device) -> tuple[Any, ...]:
    def rows(count: int, width: int, dtype: torch.dtype | None, seed: int) -> Any:
        return noise(count, width, seed=seed, dtype=dtype, device=device) if dtype and width else None

    x, k = rows(problem.tokens, problem.width, problem.dtype, 0), problem.features
    x[1] = 0
    head = rows(problem.tokens, problem.head, problem.dtype, 1)
    modulation = rows(2, k, problem.scale, 2), rows(2, k, problem.shift, 3)
    static_scale = torch.tensor(8 / CODE_LIMITS[problem.codes], dtype=torch.float32) if problem.static else None
    return x, Prologue(problem.act, problem.norm, 1e-6, *modulation, 1.0, head), static_scale


def _values(result: tuple[Tensor, Tensor]) -> Tensor:
    codes, scales = result
    return codes.float() * scales[:, None] if codes.dtype in CODE_LIMITS else codes


QUANTIZE = Operation(
    "the quantizer",
    __package__,
    (  # A value on the boundary between two codes may get either.
        Kernel("quantize_cuda", cuda_obstacle, 0.02),
        Kernel("quantize_triton", triton_obstacle, 0.02),
        Kernel("quantize_torch", no_obstacle, role=Role.REFERENCE),
    ),
    _reference,
    _example,
    lambda problem: problem._replace(tokens=6),
    _values,
)
QUANTIZE_WEIGHT = replace(QUANTIZE, kernels=QUANTIZE.kernels[:1])  # only that one has the `exact` variant
