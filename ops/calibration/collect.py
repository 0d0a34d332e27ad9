"""Watching a float model run, within a memory budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.runtime.memory import row_chunks
from ..linear_layers import linear_layers
from .hooks import input_hook
from .sensitivity import measure_sensitivity
from .statistics import EXCERPT_ROWS, Calibration, LayerStats, encode_rows, excerpt, short_name

MEMORY_GB = 6.0
PROBES = 96
_MOST_ROWS = 16384  # beyond this a fit barely improves, and only takes longer
_FEWEST_ROWS = 64


def _checksum(x: Tensor) -> int:
    """Of the column sums of [M, K]."""
    bits = x.sum(0, dtype=torch.float32).cpu().view(torch.int32)
    return int((bits * torch.arange(1, len(bits) + 1, device="cpu")).sum())


class _Reservoir:
    """A uniform sample of all the rows shown to it: each row draws a random key, and the lowest keys stay.

    An input that comes again is counted but not sampled. Cross-attention gets the same text at every step, and copies
    of its few rows would make the layer look perfectly predictable, and so free to prune.
    """

    def __init__(self, name: str, capacity: int, width: int, generator: torch.Generator) -> None:
        self.name = name
        self.codes = torch.empty((capacity, width), dtype=torch.uint8, device="cpu")
        # Empty slots have keys above any real one, the first the highest, so that they fill from the front.
        self.keys = torch.arange(capacity, 0, -1, dtype=torch.float64, device="cpu")
        self.generator = generator
        self.inputs: set[tuple[int, float, int]] = set()
        self.tokens = self.calls = 0
        self.peak = 0.0

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x.detach().reshape(-1, x.shape[-1])
        peak = float(torch.stack(torch.aminmax(x)).abs().amax())
        if not math.isfinite(peak):
            raise ValueError(
                f"Layer {self.name!r} got NaN or infinite input from the float model, so it cannot be calibrated. "
                "In float16 this is usually an overflow: load the model in bfloat16."
            )
        self.peak = max(self.peak, peak)
        self.tokens += len(x)
        self.calls += 1
        if (fingerprint := (len(x), peak, _checksum(x))) in self.inputs:
            return
        self.inputs.add(fingerprint)
        capacity = len(self.keys)
        keys = torch.rand(len(x), dtype=torch.float64, device="cpu", generator=self.generator)
        stays = torch.zeros(capacity + len(x), dtype=torch.bool, device="cpu")
        stays[torch.cat([self.keys, keys]).topk(capacity, largest=False, sorted=False).indices] = True
        slots, rows = (~stays[:capacity]).nonzero()[:, 0], stays[capacity:].nonzero()[:, 0]
        self.keys[slots] = keys[rows]
        word = torch.uint8 if x.shape[1] % 8 else torch.int64  # torch copies element by element
        rows = rows.to(x.device)
        for part in row_chunks(len(rows), x.shape[1]):
            self.codes.view(word).index_copy_(0, slots[part], encode_rows(x[rows[part]]).contiguous().view(word))

    def samples(self) -> tuple[Tensor, ...]:
        shown = sum(rows for rows, *_ in self.inputs)
        if shown >= len(self.codes):
            return (self.codes,)
        return (self.codes[:shown].clone(),) if shown else ()


def _capacity(widths: Iterable[int], memory_gb: float) -> int:
    """How many rows of every layer fit in the budget, beside the excerpts of the weights."""
    row_bytes, excerpt_rows = sum(widths), 2 * EXCERPT_ROWS
    capacity = int(min(memory_gb * 1e9 / row_bytes - excerpt_rows, _MOST_ROWS))
    if capacity < _FEWEST_ROWS:
        least = (_FEWEST_ROWS + excerpt_rows) * row_bytes / 1e9
        raise ValueError(f"memory_gb is {memory_gb}, but this model needs at least {least:.2g}.")
    return capacity


def _weight_excerpt(layer: Any, device: torch.device | None) -> Tensor | None:
    """None for a weight in a format that only its own layer can read."""
    weight = layer.weight
    if weight.is_meta or not weight.is_floating_point() or weight.shape != (layer.out_features, layer.in_features):
        return None
    if type(weight) not in (nn.Parameter, Tensor):  # a subclass over scaled FP8 or INT8 codes
        weight = weight.detach().to(device or weight.device).dequantize()
    return excerpt(weight)


def calibrate(
    module: nn.Module,
    run: Callable[[], object],
    *,
    earlier: Calibration | None = None,
    memory_gb: float = MEMORY_GB,
    probes: int = PROBES,
    probe_call: int = 0,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
    device: torch.device | None = None,
) -> Calibration:
    """Gather what the `calibration` option needs while `run()` makes forward passes of the float `module`.

    The result holds at most `memory_gb` of RAM, on top of what it shares with an `earlier` one that it adds to.
    To measure each layer's sensitivity, call number `probe_call` of `module` is repeated about `probes` times;
    0 skips that. `progress` wraps the list of those repeats, as `tqdm` would. Weights that are stored quantized are
    decoded on `device`, by default their own. The module is left as it was.
    """
    if not isinstance(module, nn.Module) or not callable(run):
        raise ValueError("calibrate takes a torch.nn.Module, and a function that makes forward passes of it.")
    if earlier is not None and not isinstance(earlier, Calibration):
        raise ValueError(f"earlier must be a result of calibrate, not {type(earlier).__name__}.")
    if not memory_gb > 0 or probes < 0 or probe_call < 0:
        raise ValueError("memory_gb must be above 0, and probes and probe_call 0 or more.")
    layers = {short_name(name): layer for name, layer in linear_layers(module).items() if layer.weight is not None}
    if not layers:
        raise ValueError(f"{type(module).__name__} has no linear layer to calibrate.")
    for name, layer in layers.items():
        if hasattr(layer, "runner"):
            raise ValueError(f"Layer {name!r} is already quantized. Calibrate the float model, before W8A8.")
    excerpts = {name: _weight_excerpt(layer, device) for name, layer in layers.items()}
    if earlier is not None:
        for name, layer in layers.items():
            earlier.layer(name, layer.out_features, layer.in_features)
            earlier.check_weights(name, excerpts[name])

    capacity = _capacity((layer.in_features for layer in layers.values()), memory_gb)
    generator = torch.Generator().manual_seed(0)
    reservoirs = {name: _Reservoir(name, capacity, layer.in_features, generator) for name, layer in layers.items()}
    sensitivity: dict[str, float] = {}
    calls, probing = 0, False

    def watch(reservoir: _Reservoir, x: Tensor) -> None:
        if not probing:
            reservoir.add(x)

    def before_call(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal calls, probing
        if probes and calls == probe_call and not probing:
            probing = True
            sensitivity.update(measure_sensitivity(module.forward, args, kwargs, layers, probes, progress))
            probing = False
        calls += not probing

    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(module.register_forward_pre_hook(before_call, with_kwargs=True))
        for name, layer in layers.items():
            hooks.enter_context(input_hook(layer, partial(watch, reservoirs[name])))
        run()
    if not any(reservoir.tokens for reservoir in reservoirs.values()):
        raise ValueError(f"run() called no linear layer of this {type(module).__name__}, so nothing was measured.")

    result = {}
    for name, layer in layers.items():
        seen = reservoirs.pop(name)
        counts = seen.samples(), seen.tokens, seen.calls, seen.peak
        stats = LayerStats(layer.out_features, layer.in_features, *counts, sensitivity.get(name), excerpts[name])
        result[name] = stats if earlier is None else earlier.layers[name].joined(stats)
    return Calibration(type(module).__name__, result)
