"""Launching a Triton kernel without paying for Triton's argument binding on each call."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor


class Launcher:
    """A kernel with its compile-time constants and options (`num_warps`, `num_stages`) fixed.

    The kernel lists its `tl.constexpr` parameters last, and puts token counts in `do_not_specialize`.
    """

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self.kernel = kernel
        self.constants = constants
        self._trailing = tuple(constants[name] for name in kernel.arg_names if name in constants)
        self._compiled: dict[tuple[Any, ...], Any] = {}
        # Triton builds variants for integers that are 1 or multiples of 16, except for these parameters.
        self._unspecialized = [parameter.do_not_specialize for parameter in getattr(kernel, "params", ())]

    def __call__(self, device: torch.device, grid: tuple[int, ...], *args: Any) -> None:
        """Launch on `device`'s current stream. `args` are tensors, integers, floats or None."""
        index = device.index
        if device.type != "cuda":  # Triton's interpreter
            self.kernel[grid](*args, **self.constants)
            return
        if index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                self(device, grid, *args)
            return
        key: list[Any] = [index]
        values = []
        for arg, unspecialized in zip(args, self._unspecialized, strict=False):
            if type(arg) is int:
                key.append(arg > 0x7FFFFFFF if unspecialized else (arg == 1, not arg & 15, arg > 0x7FFFFFFF))
            elif isinstance(arg, Tensor):
                key.append(arg.dtype)
                arg = arg.data_ptr()
                key.append(not arg & 15)
            else:
                key.append(type(arg))
            values.append(arg)
        compiled = self._compiled.get(tuple(key))
        if compiled is None:
            self._compiled[tuple(key)] = self.kernel[grid](*args, **self.constants)
            return
        x, y, z = (*grid, 1, 1)[:3]
        stream = torch._C._cuda_getCurrentRawStream(index)
        compiled.run(
            x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *values, *self._trailing
        )


@cache
def launcher(kernel: Any, **constants: Any) -> Launcher:
    """The shared Launcher for these constants. Hot paths cache the result under a cheaper key."""
    return Launcher(kernel, **constants)
