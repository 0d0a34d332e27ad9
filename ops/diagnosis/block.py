"""Timing the image half of one of Flux's double blocks: in float, on this pack and on ComfyUI's own INT8.

All three share the attention and the QK-norm with RoPE, so only the linear layers and what is fused into them differ.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.qk_rope.table import QK_ROPE, QkRope
from ...kernels.quantize.prologue import ACTIVATIONS
from ...kernels.runtime.device import card, is_out_of_memory
from ...kernels.runtime.table import noise
from ..eager import EagerRunner
from ..feed import Feed, Sink
from ..schemes import plan_format, quantize
from ..search import call_times
from ..select import select
from .backends import FAILED, OK, UNAVAILABLE, usual_dtype
from .kitchen import Kitchen

FLOAT, OURS, KITCHEN = "float", "W8A8", "ComfyUI's INT8"
# Outputs and inputs, in widths.
_LAYERS = {"modulation": (6, 1), "qkv": (3, 1), "projection": (1, 1), "mlp_in": (4, 1), "mlp_out": (1, 4)}
_HEAD = 128
_BLOCKS_A_TURN = 3  # in a row, so that launching overlaps with running as it does in a model
_MOST_ERROR = 0.08

_Pair = tuple[Tensor, Tensor]
_Step = Callable[..., Tensor]  # as `TrialBlock._fused`


@dataclass(frozen=True)
class Timing:
    name: str
    state: str
    reason: str = ""
    error: float | None = None  # of what the block adds to its input, relative to float
    microseconds: float | None = None
    kernels: tuple[str, ...] = ()  # for ComfyUI's INT8, the backends of comfy-kitchen


class TrialBlock:
    def __init__(self, device: torch.device) -> None:
        self.device, self.dtype = device, dtype = device, usual_dtype(device)
        self.tokens, self.width = tokens, width = (4096, 3072) if device.type == "cuda" else (64, 256)
        self.heads = heads = width // _HEAD
        random = partial(noise, dtype=dtype, device=device)
        # A small input, or rounding the residual to 16 bits would be most of the error.
        self.x, self.condition = random(tokens, width) / 32, random(1, width, seed=1)
        self.floats = {
            name: random(n * width, k * width, seed=seed).div_(2 * (k * width) ** 0.5)
            for seed, (name, (n, k)) in enumerate(_LAYERS.items(), 2)
        }
        self.biases = {name: random(len(w), seed=7) / 8 for name, w in self.floats.items()}
        self.weights = {name: quantize(w, plan_format("int8_convrot", *w.shape)) for name, w in self.floats.items()}
        self.runners = {name: EagerRunner(name, weight.format) for name, weight in self.weights.items()}
        angles = noise(1, tokens, _HEAD // 2, seed=8, device=device)
        self.rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 3).unflatten(3, (2, 2))
        self.gain = self.x.new_ones(_HEAD)
        self.rope = select(QK_ROPE, QkRope(1, tokens, heads, heads, _HEAD, False, dtype, dtype, torch.float32), device)

    def _attend(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.view(1, self.tokens, 3, self.heads, _HEAD).unbind(2)
        q, k = self.rope.launch((q, self.gain, 1e-6, q), (k, self.gain, 1e-6, k), self.rotations[:, :, None])
        # Elsewhere than on NVIDIA's cards torch may hold every score in memory.
        step = self.heads if card(self.device).sm else 4
        groups = zip(*(x.transpose(1, 2).split(step, 1) for x in (q, k, v)), strict=True)
        results = [functional.scaled_dot_product_attention(*group).transpose(1, 2) for group in groups]
        return torch.cat(results, 2).reshape(self.tokens, self.width)

    def _forward(self, step: _Step) -> Tensor:
        scale, shift, gate, *mlp = step("modulation", functional.silu(self.condition)).view(6, self.width)
        attended = self._attend(step("qkv", self.x, modulation=(scale, shift)))
        x = step("projection", attended, add_to=(gate, self.x))
        scale, shift, gate = mlp
        return step("mlp_out", step("mlp_in", x, modulation=(scale, shift)), act="gelu_tanh", add_to=(gate, x))

    def _fused(
        self, name: str, x: Tensor, act: str | None = None, modulation: _Pair | None = None, add_to: _Pair | None = None
    ) -> Tensor:
        """One layer. `modulation` is the scale and the shift after a norm; `add_to` is the gate and the residual."""
        feed = Feed(x, act) if modulation is None else Feed(x, act, "layer", 1e-6, *modulation, offset=1.0)
        sink = None if add_to is None else Sink(*add_to)
        return self.runners[name].run(feed, self.weights[name], self.biases[name], sink=sink)

    def _unfused(
        self,
        kitchen: Kitchen | None,
        name: str,
        x: Tensor,
        act: str | None = None,
        modulation: _Pair | None = None,
        add_to: _Pair | None = None,
    ) -> Tensor:
        if modulation is not None:
            x = torch.addcmul(modulation[1], functional.layer_norm(x, (self.width,), eps=1e-6), 1 + modulation[0])
        if kitchen is None:
            y = functional.linear(ACTIVATIONS[act].reference(x) if act else x, self.floats[name], self.biases[name])
        else:
            y = kitchen.linear(x, self.weights[name], self.biases[name], act)
        return y if add_to is None else torch.addcmul(add_to[1], y, add_to[0])

    def timings(self, in_comfyui: bool) -> list[Timing]:
        """Float, ours and ComfyUI's, in that order. They take turns, so that a card's clock favours none."""
        steps: dict[str, _Step] = {FLOAT: partial(self._unfused, None), OURS: self._fused}
        expected = self._forward(steps[FLOAT]).float()

        def error(step: _Step) -> float:
            return float((self._forward(step) - expected).norm() / (expected - self.x).norm())

        errors = {FLOAT: 0.0, OURS: error(self._fused)}
        ran = {self.rope.name}.union(*(runner.kernels for runner in self.runners.values()))
        kernels = {FLOAT: set(), OURS: ran}
        missing = []
        try:
            kitchen = Kitchen(self.device, in_comfyui)
            step = partial(self._unfused, kitchen)
            errors[KITCHEN] = error(step)
            steps[KITCHEN], kernels[KITCHEN] = step, {f"comfy-kitchen's {name} backend" for name in kitchen.backends}
        except Exception as fault:  # another package's: it may be absent, too old or broken
            reason = "out of memory" if is_out_of_memory(fault) else str(fault).strip().partition("\n")[0][:200]
            missing.append(Timing(KITCHEN, UNAVAILABLE, reason))

        def turn(step: _Step) -> None:
            for _ in range(_BLOCKS_A_TURN):
                self._forward(step)

        times = call_times([partial(turn, step) for step in steps.values()], self.device)
        found = []
        for name, taken in zip(steps, times, strict=True):
            if errors[name] <= _MOST_ERROR:
                found.append(
                    Timing(name, OK, "", errors[name], taken * 1e3 / _BLOCKS_A_TURN, tuple(sorted(kernels[name])))
                )
            else:
                reason = f"the block's result is off by {errors[name]:.1%}"
                found.append(Timing(name, FAILED if name == OURS else UNAVAILABLE, reason))
        return found + missing
