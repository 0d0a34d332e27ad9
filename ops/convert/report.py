"""What a conversion did, as records and as text."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from ...kernels.runtime.log import log
from ..text import printable, printable_lines
from .losses import Loss
from .options import FLOAT


@dataclass(frozen=True)
class LayerRecord:
    name: str
    scheme: str  # "float" for a layer that was left as it was
    backend: str  # empty for such a layer
    reason: str  # why it was left, or why it fell back
    out_features: int
    in_features: int
    bytes_before: int
    bytes_after: int
    sparse: bool = False
    kernels: tuple[str, ...] = ()  # what the backend launches for a typical call, in order


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


@dataclass
class Report:
    layers: list[LayerRecord] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # closing lines, such as what was fused
    other_bytes: int = 0  # the model's tensors that are not weights of linear layers
    losses: list[Loss] = field(default_factory=list)  # what pruning and calibration did to each layer

    def __post_init__(self) -> None:
        self._logged: set[str] = set()  # not a field: programs pass reports to `asdict` and on to JSON
        self._planning = set(self.warnings)  # those that it is made with are about the options
        self.packed_bytes = 0  # the model's size as it came, if even the tensors that are not quantized were decoded

    def warn(self, message: str, logged: bool = False) -> None:
        """With `logged`, the message is in the log already."""
        if message not in self.warnings:
            self.warnings.append(message)
        if logged:
            self._logged.add(message)

    def log_warnings(self) -> None:
        for warning in self.warnings:
            if warning not in self._logged:
                log.warning("W8A8: %s", printable(warning))

    @property
    def quantized(self) -> list[LayerRecord]:
        return [layer for layer in self.layers if layer.scheme != FLOAT]

    @property
    def bytes_before(self) -> int:
        return self.packed_bytes or self.other_bytes + sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return self.other_bytes + sum(layer.bytes_after for layer in self.layers)

    def __str__(self) -> str:
        # First what harms the picture, then options that did nothing, and last the kernels' own, which only cost time.
        ranked = sorted(self.warnings, key=lambda warning: (warning in self._logged, warning in self._planning))
        lines = [f"Warning: {warning}" for warning in ranked]
        if not self.quantized:
            lines.append("Warning: no layer was quantized.")
        before, after = self.bytes_before, self.bytes_after
        lines.append(f"Quantized {len(self.quantized)} of {len(self.layers)} linear layers.")
        lines.append(f"Weights: {format_bytes(before)} -> {format_bytes(after)} ({after / (before or 1):.0%}).")
        groups: dict[str, list[str]] = defaultdict(list)
        for layer in sorted(self.layers, key=lambda layer: layer.scheme == FLOAT):
            how = layer.scheme + (" 2:4" if layer.sparse else "") + (f" on {layer.backend}" if layer.backend else "")
            groups[f"{how} ({layer.reason})" if layer.reason else how].append(layer.name)
        for title, names in groups.items():
            examples = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            lines.append(f"{len(names):>5} {title}" + ("" if len(names) == len(self.quantized) else f": {examples}"))
        if kernels := dict.fromkeys(kernel for layer in self.layers for kernel in layer.kernels):
            lines.append(f"Kernels: {', '.join(kernels)}.")
        return printable_lines(lines + self.notes)
