"""The INT8 product of comfy-kitchen, ComfyUI's own kernel library, as a candidate in the search."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from ..runtime.device import Card
from ..runtime.memory import realigned
from ..runtime.table import Launch
from .epilogue import Epilogue, finish_in_torch
from .table import Gemm

# It makes an output of its own, and on some cards the int32 sums as well. For a video that would be gigabytes.
_MOST_OUTPUTS = 1 << 27


def configs(problem: Gemm, card: Card) -> list[None]:
    fits = not (problem.n % 8 or problem.k % 16) and problem.m * problem.n <= _MOST_OUTPUTS
    plain = problem.codes is torch.int8 and not (problem.rank or problem.sink)  # it has no epilogue for these
    return [None] if plain and fits and find_spec("comfy_kitchen") else []


def build(config: None, problem: Gemm, device: torch.device) -> Launch:
    # Its public function would quantize the input again, unfused. This one, made for its INT4 layers, takes codes.
    product = import_module("comfy_kitchen.backends.cuda")._int4_linear_via_int8_values

    def launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
        scales = b_scale.reshape(-1).expand(problem.n)
        with torch.cuda.device(device):
            y = product(realigned(a), realigned(b), a_scale, scales, realigned(epilogue.bias), out.dtype)
        return finish_in_torch(y, epilogue, out)

    return launch
