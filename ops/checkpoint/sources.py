"""A file's weights as the sources of a conversion."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..convert.layers import LayerInfo, LayerSource, Placement, StoredCodes
from ..convert.options import Options
from ..convert.pipeline import Conversion
from ..convert.report import Report
from ..convert.stored import Keep
from ..schemes.fp8 import FP8_SCHEMES
from .container import CheckpointError, Entry, Span
from .contents import Checkpoint, StoredLayer
from .overlap import ReadAhead

FileWeight = Entry | StoredLayer
_CONVERSION_OPTIONS = ("exclude", "overrides", "min_features", "group_size", "calibration")

# glibc keeps the holes that each layer's temporaries leave between the results, which can double a load's memory.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


@dataclass(frozen=True)
class _Read:
    weight: FileWeight

    @property
    def span(self) -> Span | None:
        """Where the float weight lies in the file, if it needs no decoding or joining."""
        read = getattr(self.weight, "read", None)
        return read if isinstance(read, Span) else None

    def __call__(self, device: torch.device, ahead: ReadAhead | None = None) -> Tensor:
        if _trim_heap is not None:
            _trim_heap(0)
        if ahead is not None and self.span is not None:
            return ahead.read(self.span)
        return (self.weight.decoded(device) if isinstance(self.weight, StoredLayer) else self.weight).read()


def file_source(info: LayerInfo, weight: FileWeight, placement: Placement) -> LayerSource:
    stored = None
    if isinstance(weight, StoredLayer):
        stored = StoredCodes(weight.format, weight.load, f"as stored, {weight.layout}", f"decoded from {weight.layout}")
    return LayerSource(info, weight.file_bytes, _Read(weight), placement, stored)


class _FileConversion(Conversion):
    switch = ""  # what turns `requantize` on, if it is off for a quantized file
    _ahead: ReadAhead | None = None

    @contextmanager
    def reading_ahead(self, device: torch.device, pinned: bool = True) -> Iterator[None]:
        reads = (self.sources[name].read for name in self.pending)
        spans = [read.span for read in reads if isinstance(read, _Read) and read.span is not None]
        self._ahead = ReadAhead(spans, device, pinned) if spans else None
        try:
            yield
        finally:
            if self._ahead is not None:
                self._ahead.close()
            self._ahead = None

    def _read(self, name: str, device: torch.device) -> Tensor:
        read = self.sources[name].read
        return read(device, self._ahead) if isinstance(read, _Read) else read(device)

    def finish(self, float_bytes: Callable[[str], int] | None = None) -> Report:
        """The report opens with the way to INT8 if FP8 layers were kept, now that it is known how they run."""
        report, options = super().finish(float_bytes), self.options
        kept = [layer for layer in report.layers if layer.scheme in FP8_SCHEMES and self.plans[layer.name].as_stored]
        if not kept or options.scheme in FP8_SCHEMES or not self.switch:
            return report
        slow = options.backend != "dequant" and any(layer.backend == "dequant" for layer in kept)
        state = "get no FP8 matmul on this device, so they are decoded at every step" if slow else "are not INT8"
        report.warnings.insert(
            0,
            f"{len(kept)} layers stay in the file's FP8 and {state}. {self.switch} makes them {options.scheme}, "
            "which rounds them again and needs no FP8 hardware.",
        )
        return report


def file_conversion(
    checkpoint: Checkpoint, sources: Iterable[LayerSource], options: Options, requantize: bool, switch: str
) -> Conversion:
    """Without `requantize`, no option changes a quantized file. `switch` is how the user turns that on."""
    keep = Keep.EVERYTHING if checkpoint.quantized and not requantize else Keep.IF_PLANNED
    conversion = _FileConversion(sources, options, keep, partial(CheckpointError, checkpoint.path))
    conversion.report.warnings[:0] = checkpoint.warnings
    conversion.report.notes += checkpoint.notes
    if keep is Keep.EVERYTHING:
        conversion.switch = switch
        _explain_kept(conversion, switch)
    return conversion


def _explain_kept(conversion: Conversion, switch: str) -> None:
    """Say which options did not apply, and that `switch` would make them."""
    options, default, report = conversion.options, Options(), conversion.report
    as_stored = [plan for plan in conversion.plans.values() if plan.as_stored]
    schemes = [plan.format.scheme for plan in as_stored if plan.format]
    other = [scheme for scheme in schemes if scheme != options.scheme]
    asked = (other and options.scheme != default.scheme) or options.backend == "sparse"
    asked = asked or any(getattr(options, name) != getattr(default, name) for name in _CONVERSION_OPTIONS)
    if as_stored and asked:
        report.warn(f"This file is already quantized and stays as it is. {switch} applies the options to it.")
    moved = sorted({plan.format.scheme for plan in as_stored if plan.format and plan.backend != options.backend})
    if moved and options.backend != "sparse":
        report.warn(f"backend {options.backend} cannot run the file's {', '.join(moved)} layers; they run as on auto.")
    if floats := len(as_stored) - len(schemes):
        report.notes.append(f"{floats} layers that the file holds in float stay so. {switch} quantizes them.")
