"""Launching a Triton kernel without paying for Triton's argument binding on each call."""

from __future__ import annotations

import os
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .device import disabled
from .log import warn_once

_INT32_MAX = 2**31 - 1


class Launcher:
    """A kernel with its compile-time constants and options (`num_warps`, `num_stages`) fixed.

    The kernel lists its `tl.constexpr` parameters last, and puts token counts in `do_not_specialize`.
    """

    direct = True  # whether Triton's private launch call takes the arguments that we know

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self.kernel = kernel
        self.constants = constants
        self._trailing = tuple(constants[name] for name in kernel.arg_names if name in constants)
        self._compiled: dict[tuple[Any, ...], Any] = {}
        # Triton builds variants for integers that are 1 or multiples of 16, except for these parameters.
        self._unspecialized = (
            [p.do_not_specialize for p in kernel.params] if hasattr(kernel, "params") else repeat(False)
        )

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
        key, values = self.variant(args)
        compiled = self._compiled.get((index, *key))
        if compiled is not None and Launcher.direct:
            x, y, z = (*grid, 1, 1)[:3]
            stream = torch._C._cuda_getCurrentRawStream(index)
            try:
                handles = compiled.function, compiled.packed_metadata, None, None, None
                compiled.run(x, y, z, stream, *handles, *values, *self._trailing)
                return
            except (AttributeError, TypeError) as error:  # raised before anything is launched
                Launcher.direct = False
                warn_once(f"this Triton has another launcher ({error}), so its kernels take longer to start")
        if "hopper" in disabled():
            os.environ["DISABLE_MMA_V3"] = "1"  # Triton's own switch from wgmma to mma.sync
        self._compiled[(index, *key)] = self.kernel[grid](*args, **self.constants)

    def variant(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        """Everything about the arguments that Triton compiles a variant for, and the arguments as plain numbers."""
        key: list[Any] = []
        values = []
        for arg, unspecialized in zip(args, self._unspecialized, strict=False):
            if type(arg) is int:
                key.append(arg > _INT32_MAX if unspecialized else (arg == 1, not arg & 15, arg > _INT32_MAX))
            elif isinstance(arg, Tensor):
                key.append(arg.dtype)
                if torch.version.hip:  # its backend cuts offsets to 32 bits for a storage of under 2 GiB
                    key.append(arg.untyped_storage().nbytes() > _INT32_MAX)
                arg = arg.data_ptr()
                key.append(not arg & 15)
            else:
                key.append(type(arg))
            values.append(arg)
        return key, values


@cache
def launcher(kernel: Any, **constants: Any) -> Launcher:
    """The shared Launcher for these constants."""
    return Launcher(kernel, **constants)
