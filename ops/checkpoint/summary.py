"""What a file holds and whether stock ComfyUI opens it, as a record and as text."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..convert.report import format_bytes
from ..text import printable_lines
from .contents import Stock
from .damage import check_values
from .leftovers import extras_warnings
from .names import network_prefix
from .reader import read_checkpoint
from .shards import open_model
from .stock import model_kind, verdict

_VERDICTS = {
    "opens": "opens it",
    "unknown": "may not open it: it is not among the diffusion models and large text encoders that it is known to read",
    "misreads": "loads it without an error but decodes it wrongly",
    "refuses": "does not open it",
}
_SMALL_BYTES = 1 << 18  # biases, norms and the like


@dataclass(frozen=True)
class Summary:
    path: str
    size: int
    prefix: str
    layouts: dict[str, int]  # quantized layers by the convention that they are stored in
    schemes: dict[str, int]  # all 2-D weights, by scheme or by float type
    stock_comfyui: str  # "opens", "unknown", "misreads" or "refuses"
    metadata_keys: list[str]
    warnings: list[str]
    kind: str
    remedy: str  # empty unless stock ComfyUI misreads or refuses it

    def __str__(self) -> str:
        layouts = ", ".join(f"{name} ({count} layers)" for name, count in self.layouts.items())
        lines = [f"Warning: {warning}" for warning in self.warnings]
        lines += [f"File: {self.path} ({format_bytes(self.size)})", f"Layout: {layouts or 'not quantized'}"]
        lines += [f"Kind: {self.kind}", f"Key prefix: {self.prefix or 'none'}", "Layers:"]
        lines += [f"{count:>7} {scheme}" for scheme, count in self.schemes.items()]
        remedy = f". {self.remedy}." if self.remedy else ""
        return printable_lines([*lines, f"Stock ComfyUI: {_VERDICTS[self.stock_comfyui]}{remedy}"])


def summarize(path: Path, verify: bool = False) -> Summary:
    """Raises CheckpointError as the loader would. Large tensors are read only to `verify` them."""
    file = open_model(path)
    checkpoint = read_checkpoint(file)
    prefix = network_prefix(checkpoint.names)
    check_values(checkpoint.under(prefix), most_bytes=math.inf if verify else _SMALL_BYTES)
    kind, stock = model_kind(checkpoint.shapes), verdict(checkpoint)
    comfy_layers = Counter(checkpoint.comfy_layers.values())
    stored = checkpoint.layers.values()
    schemes = Counter(layer.format.scheme + (" 2:4" if layer.format.sparse else "") for layer in stored) + comfy_layers
    matrices = checkpoint.matrices().values()
    packed = Counter(entry.packing.name for entry in matrices if entry.packing)
    schemes += packed + Counter(str(entry.dtype).removeprefix("torch.") for entry in matrices if not entry.packing)
    return Summary(
        str(path),
        sum(size for size, _ in file.stamps.values()),
        prefix,
        dict((Counter(layer.layout for layer in stored) + comfy_layers + packed).most_common()),
        dict(schemes.most_common()),
        stock.name.lower(),
        sorted(file.metadata),
        checkpoint.warnings + extras_warnings(checkpoint.tensors, checkpoint.layers),
        kind.name,
        kind.remedy if stock >= Stock.MISREADS else "",
    )
