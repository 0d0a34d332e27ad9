"""What a comparison measured, and its text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...ops.convert.losses import decibels
from ...ops.convert.report import format_bytes

_WORST_LISTED = 5


class LayerError(NamedTuple):
    name: str
    kind: str  # how the candidate stores the layer
    error: float  # of its output, relative to the reference layer's on the same input


@dataclass(frozen=True)
class Run:
    latent: Tensor  # float32 and flat, as the model sees it
    pictures: Tensor  # [count, height, width, 3], 0 to 1
    step_seconds: float
    weight_bytes: int
    offloaded_bytes: int  # the part of the weights that did not fit on the device
    working_bytes: int | None  # the peak that sampling allocated on a GPU

    @property
    def figures(self) -> str:
        step = f"{self.step_seconds:.2f} s" if self.step_seconds >= 1 else f"{self.step_seconds * 1e3:.1f} ms"
        return f"{step} a step, {format_bytes(self.weight_bytes)} of weights"

    def __str__(self) -> str:
        offloaded = f" ({format_bytes(self.offloaded_bytes)} offloaded)" if self.offloaded_bytes else ""
        working = "" if self.working_bytes is None else f", {format_bytes(self.working_bytes)} of working VRAM"
        return self.figures + offloaded + working


@dataclass(frozen=True)
class Comparison:
    reference: Run
    candidate: Run
    layers: list[LayerError]  # those that differ, in the order that they run
    decoded: bool  # whether the pictures came from a VAE

    @property
    def latent_snr(self) -> float:
        exact = self.reference.latent.double()
        return decibels(float((self.candidate.latent - exact).norm() / exact.norm().clamp_min(1e-30)))

    @property
    def psnr(self) -> float:
        """Over every picture of the batch, and every frame."""
        pairs = zip(self.reference.pictures, self.candidate.pictures, strict=True)
        return decibels(math.sqrt(sum(float((a - b).square().mean()) for a, b in pairs) / len(self.reference.pictures)))

    @property
    def closeness(self) -> str:
        if self.latent_snr == math.inf:
            return "The results are identical"
        return f"Latent SNR {self.latent_snr:.1f} dB, {'' if self.decoded else 'preview '}PSNR {self.psnr:.1f} dB"

    @property
    def worst_layers(self) -> list[LayerError]:
        return sorted(self.layers, key=lambda layer: -layer.error)[:_WORST_LISTED]

    def __str__(self) -> str:
        reference, candidate = self.reference, self.candidate
        runs = {"Reference": reference, "Candidate": candidate}
        broken = (name.lower() for name, run in runs.items() if not run.latent.isfinite().all())
        lines = [f"Warning: the {name} gave NaN or infinite values." for name in broken]
        lines += [f"{self.closeness}.", *(f"{name}: {run}." for name, run in runs.items())]
        lines.append(
            f"The candidate has {reference.step_seconds / candidate.step_seconds:.2f} times the speed and "
            f"{candidate.weight_bytes / reference.weight_bytes:.0%} of the weights."
        )
        if self.layers:
            lines.append(f"Largest errors of the {len(self.layers)} layers that differ:")
            lines += [f"{layer.error:>8.2%} {layer.name} ({layer.kind})" for layer in self.worst_layers]
        return "\n".join(lines)
