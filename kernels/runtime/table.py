"""What an operation and its kernels are. Each operation's folder has a `table.py` that lists them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .device import card
from .reasons import Reason

Launch = Callable[..., Any]
"""Takes the operands, in the order of the operation's reference.

A CUDA kernel's may have an attribute `by_address`: its plainest case, for the addresses of contiguous, aligned tensors.
"""


class Role(Enum):
    ORDINARY = auto()
    FASTEST = auto()  # measured on the card that it is for, so no other is timed against it
    PEER = auto()  # another package's kernel: a candidate, whose failure is no fault of ours
    REFERENCE = auto()  # the plain-torch reference itself, the slow last resort


class Kernel(NamedTuple):
    """A row of a table. `name` is also a module in the table's folder, imported on first use, with two functions:

    configs(problem, card)          the variants that suit the problem, the likeliest first; none to decline it
    build(config, problem, device)  compiles one, and returns its launch. It holds no tensor, so operands may move.
    """

    name: str
    obstacle: Callable[[torch.device], Reason | None]
    tolerance: float = 0.0  # the relative L2 distance from the reference that the self-check allows
    role: Role = Role.ORDINARY
    backend: str = "tc"  # the value of the `backend` option that it serves


@dataclass(frozen=True, eq=False)
class Operation:
    """A problem is a NamedTuple of all that a kernel is compiled or sized for: shapes, types and options."""

    title: str
    package: str | None
    kernels: tuple[Kernel, ...]  # the preferred first
    reference: Callable[..., Any]  # (problem, *operands)
    example: Callable[[Any, torch.device], tuple[Any, ...]]  # random operands for a problem
    shrink: Callable[[Any], Any]  # a small problem that takes the same compiled code, for the self-check
    values: Callable[[Any], Tensor] = lambda result: result  # what the self-check compares
    # For an operation whose kernels are timed: (what problems share a search by, the problem to time).
    search: Callable[[Any], tuple[Hashable, Any]] | None = None

    def configs(self, kernel: Kernel, problem: Any, device: torch.device) -> Sequence[Hashable]:
        if kernel.role is Role.REFERENCE:
            return [None]
        return import_module(f".{kernel.name}", self.package).configs(problem, card(device))

    def build(self, kernel: Kernel, config: Hashable, problem: Any, device: torch.device) -> Launch:
        if kernel.role is Role.REFERENCE:
            return partial(self.reference, problem)
        return import_module(f".{kernel.name}", self.package).build(config, problem, device)


def noise(*shape: int, seed: int = 0, dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
    """Gaussian values, or for an 8-bit type any codes, that leave the user's random state alone."""
    generator = torch.Generator(device).manual_seed(seed)
    if not dtype.is_floating_point:
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=device).view(dtype)
    wide = dtype if dtype.itemsize > 1 else torch.float16
    return torch.randn(shape, generator=generator, dtype=wide, device=device).to(dtype)
