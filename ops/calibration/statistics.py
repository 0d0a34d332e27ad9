"""What a calibration knows about a model.

A layer's Hessian is K x K, 64 GB over all of Flux. So a calibration keeps a random sample of each layer's input rows,
one byte an element, and a Hessian exists only while its own layer is converted.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..text import printable_lines

EXCERPT_ROWS = 16
# Below E4M3's 448, so that stored rows do not already lie on the grid of an FP8 scheme that is tried on them.
_CODE_RANGE = 400.0
_HELD_OUT_EVERY = 32
# A LoRA or an FP8 cast leaves a weight's direction above 0.95; unrelated weights are near 0.
_SAME_WEIGHT_COSINE = 0.8


def encode_rows(x: Tensor) -> Tensor:
    """Float [M, K] -> the bytes of E4M3 [M, K], on the CPU. Only each row's direction is kept."""
    x = x.float()
    x = x * (_CODE_RANGE / x.abs().amax(1, keepdim=True).clamp_min(1e-30))
    if x.device.type != "cuda":  # Apple's GPUs have no FP8 dtype
        x = x.cpu()
    return x.to(torch.float8_e4m3fn).view(torch.uint8).cpu()


def decode_rows(codes: Tensor) -> Tensor:
    """Float32 rows with a mean square of 1, so that a few huge tokens cannot drown out the rest."""
    x = codes.view(torch.float8_e4m3fn).float()
    return functional.normalize(x, dim=1).mul_(x.shape[1] ** 0.5)


def excerpt(weight: Tensor) -> Tensor:
    """A few evenly spaced rows of [N, K], as a bfloat16 copy on the CPU."""
    step = max(len(weight) // EXCERPT_ROWS, 1)
    return weight.detach()[::step][:EXCERPT_ROWS].to("cpu", torch.bfloat16, copy=True)


def short_name(name: str) -> str:
    """A layer's name without what ComfyUI and torch.compile put into it."""
    return name.replace("_orig_mod.", "").removeprefix("model.diffusion_model.").removeprefix("diffusion_model.")


@dataclass(frozen=True, eq=False, repr=False)
class LayerStats:
    out_features: int
    in_features: int
    samples: tuple[Tensor, ...]  # encoded input rows, one tensor for each calibration run that reached the layer
    tokens: int  # rows seen, sampled or not
    calls: int
    peak: float  # the largest input magnitude seen
    # Relative error power at the model's output, for a unit of white noise relative to this layer's input.
    sensitivity: float | None
    # Rows of the weight: they identify the model, and schemes can be tried on them before any weight is loaded.
    excerpt: Tensor | None

    @property
    def rows(self) -> int:
        return sum(len(sample) for sample in self.samples)

    def codes(self, device: torch.device) -> Tensor:
        """All the encoded rows."""
        return torch.cat([sample.to(device) for sample in self.samples])

    def split(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Encoded rows to fit on, and a few others to measure the fit on."""
        codes = self.codes(device)
        held_out = torch.arange(len(codes), device=device) % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1
        return codes[~held_out], codes[held_out]

    def some_rows(self, count: int) -> Tensor:
        """At most `count` decoded rows from all over the sample, on the CPU."""
        step = max(-(-self.rows // count), 1)
        return decode_rows(torch.cat([sample[::step] for sample in self.samples]))

    def joined(self, later: LayerStats) -> LayerStats:
        measured = [stats for stats in (self, later) if stats.sensitivity is not None and stats.calls]
        total = sum(stats.calls * (stats.sensitivity or 0.0) for stats in measured)
        return LayerStats(
            self.out_features,
            self.in_features,
            self.samples + later.samples,
            self.tokens + later.tokens,
            self.calls + later.calls,
            max(self.peak, later.peak),
            total / sum(stats.calls for stats in measured) if measured else None,
            self.excerpt,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `calibrate`. Never changed once made, so that any number of conversions can share it."""

    model: str  # the class of the module that was measured
    layers: Mapping[str, LayerStats]

    def __deepcopy__(self, memo: Any) -> Calibration:
        return self

    def __repr__(self) -> str:
        return f"<Calibration of {self.model}, {self.nbytes / 1e6:.0f} MB>"

    def __str__(self) -> str:
        rows = [stats.rows for stats in self.layers.values() if stats.rows]
        lines = [
            f"Calibrated {len(rows)} of {len(self.layers)} linear layers of {self.model}.",
            f"Kept up to {max(rows, default=0)} input rows a layer, in {self.nbytes / 1e6:.1f} MB of RAM.",
        ]
        probed = {name: stats.sensitivity for name, stats in self.layers.items() if stats.sensitivity is not None}
        # Embedders and heads would always lead, and they stay in float anyway.
        in_blocks = [name for name in probed if any(map(str.isdigit, name.split(".")[:-1]))]
        most = ", ".join(sorted(in_blocks or probed, key=probed.__getitem__, reverse=True)[:3])
        return printable_lines([*lines, f"Most sensitive: {most}." if probed else "Sensitivity was not measured."])

    @property
    def nbytes(self) -> int:
        tensors = (tensor for stats in self.layers.values() for tensor in (*stats.samples, stats.excerpt))
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def has_sensitivity(self) -> bool:
        return any(stats.sensitivity is not None for stats in self.layers.values())

    def layer(self, name: str, out_features: int, in_features: int) -> LayerStats:
        """Raises ValueError, naming the layer, if the calibrated model had no such layer."""
        stats = self.layers.get(short_name(name))
        if stats is None:
            raise self._foreign(f"it has no layer {name!r}")
        if (stats.out_features, stats.in_features) != (out_features, in_features):
            raise self._foreign(
                f"its layer {name!r} is {stats.out_features}x{stats.in_features}, not {out_features}x{in_features}"
            )
        return stats

    def check_weights(self, name: str, rows: Tensor | None) -> None:
        """Raises ValueError unless `rows`, an `excerpt`, is of the weight that was calibrated or a close relative."""
        known = self.layers[short_name(name)].excerpt
        if known is None or rows is None or not (known.any() and rows.any()):
            return
        cosine = functional.cosine_similarity(known.double().flatten(), rows.double().flatten(), 0, eps=1e-30)
        if cosine < _SAME_WEIGHT_COSINE:
            raise self._foreign(f"its layer {name!r} has other weights")

    def _foreign(self, difference: str) -> ValueError:
        return ValueError(
            f"The calibration is of a different model ({self.model}): {difference}. Calibrate the model that you "
            "are converting."
        )
