"""What a comparison measured, and its text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from ...ops.convert.losses import decibels
from ...ops.convert.report import format_bytes
from ...ops.text import printable_lines

_WORST_LISTED = 5
# The least latent SNR in dB for each verdict. A rule of thumb: no study of viewers stands behind it.
_VERDICTS = (
    (25, "very close", "expect to see no difference, or only in fine detail"),
    (15, "close", "expect the same picture, with some details changed"),
    (8, "different", "expect changes that show at a glance"),
    (-math.inf, "far apart", "expect another picture, or a damaged one"),
)


class LayerDifference(NamedTuple):
    name: str
    kind: str  # how the candidate stores the layer
    error: float  # of its output, relative to the reference layer's on the same input


@dataclass(frozen=True)
class Sample:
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
    reference: Sample
    candidate: Sample
    layers: list[LayerDifference]  # those that differ, in the order that they run
    decoded: bool  # whether the pictures came from a VAE
    unfinished: bool = False  # whether the schedule ended with noise left
    notes: Sequence[str] = ()  # closing lines

    @property
    def latent_snr(self) -> float:
        exact = self.reference.latent.double()
        return decibels(float((self.candidate.latent - exact).norm() / exact.norm().clamp_min(1e-30)))

    @property
    def picture_errors(self) -> list[float]:
        """The mean squared error of each picture of the batch, or each frame."""
        pairs = zip(self.reference.pictures, self.candidate.pictures, strict=True)
        return [float((a - b).square().mean()) for a, b in pairs]

    @property
    def psnr(self) -> float:
        return decibels(math.sqrt(fmean(self.picture_errors)))

    @property
    def verdict(self) -> tuple[str, str]:
        """How close the results are in a word or two, and what that means."""
        snr = self.latent_snr
        if snr == math.inf:
            return "identical", "no value differs"
        found = ((words, meaning) for least, words, meaning in _VERDICTS if snr > least)
        return next(found, ("not comparable", "one of them is broken"))

    @property
    def closeness(self) -> str:
        return f"Latent SNR {self.latent_snr:.1f} dB, {'' if self.decoded else 'preview '}PSNR {self.psnr:.1f} dB"

    @property
    def worst_layers(self) -> list[LayerDifference]:
        return sorted(self.layers, key=lambda layer: -layer.error)[:_WORST_LISTED]

    def __str__(self) -> str:
        reference, candidate = self.reference, self.candidate
        runs = {"Reference": reference, "Candidate": candidate}
        broken = (name.lower() for name, run in runs.items() if not run.latent.isfinite().all())
        lines = [f"Warning: the {name} gave NaN or infinite values." for name in broken]
        lines.append("The results are {}: {}.".format(*self.verdict))
        if math.isfinite(self.latent_snr):
            lines.append(f"{self.closeness}. An SNR above {_VERDICTS[0][0]} dB counts as {_VERDICTS[0][1]}.")
            if len(errors := self.picture_errors) > 1:
                worst = max(errors)
                place = f"{errors.index(worst) + 1} of {len(errors)}"
                lines.append(f"Picture {place} differs most: PSNR {decibels(math.sqrt(worst)):.1f} dB.")
        if self.unfinished:
            lines.append("The sigmas end before the noise is gone, so these are estimates of the finished result.")
        lines += [f"{name}: {run}." for name, run in runs.items()]
        lines.append(
            f"The candidate has {reference.step_seconds / candidate.step_seconds:.2f} times the speed and "
            f"{candidate.weight_bytes / reference.weight_bytes:.0%} of the weights."
        )
        if self.layers:
            lines.append(f"Largest errors of the {len(self.layers)} layers that differ:")
            lines += [f"{layer.error:>8.2%} {layer.name} ({layer.kind})" for layer in self.worst_layers]
        return printable_lines([*lines, *self.notes])
