"""What a file holds and whether stock ComfyUI opens it, as a record and as text."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..convert.report import format_bytes
from .container import open_tensor_file
from .contents import Checkpoint, Stock
from .names import network_prefix, stock_finds, stock_renames
from .reader import read_checkpoint

_VERDICTS = {
    "opens": "opens it",
    "misreads": "loads it without an error but decodes it wrongly; use W8A8Loader or w8a8 convert",
    "refuses": "does not open it; use W8A8Loader or w8a8 convert",
}


@dataclass(frozen=True)
class Summary:
    path: str
    size: int
    prefix: str
    layouts: dict[str, int]  # quantized layers by the convention that they are stored in
    schemes: dict[str, int]  # all 2-D weights, by scheme or by float type
    stock_comfyui: str  # "opens", "misreads" or "refuses"
    metadata_keys: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        layouts = ", ".join(f"{name} ({count} layers)" for name, count in self.layouts.items())
        lines = [f"Warning: {warning}" for warning in self.warnings]
        lines += [f"File: {self.path} ({format_bytes(self.size)})", f"Layout: {layouts or 'not quantized'}"]
        lines += [f"Key prefix: {self.prefix or 'none'}", "Layers:"]
        lines += [f"{count:>7} {scheme}" for scheme, count in self.schemes.items()]
        return "\n".join([*lines, f"Stock ComfyUI: {_VERDICTS[self.stock_comfyui]}"])


def summarize(path: Path) -> Summary:
    """Checks every config and scale on the way, and raises CheckpointError as the loader would."""
    file = open_tensor_file(path)
    checkpoint = read_checkpoint(file)
    prefix = network_prefix(checkpoint.names)
    foreign = Counter(checkpoint.foreign.values())
    stored = checkpoint.layers.values()
    schemes = Counter(layer.format.scheme + (" 2:4" if layer.format.sparse else "") for layer in stored) + foreign
    schemes += Counter(str(entry.dtype).removeprefix("torch.") for entry in checkpoint.matrices().values())
    return Summary(
        str(path),
        path.stat().st_size,
        prefix,
        dict((Counter(layer.layout for layer in stored) + foreign).most_common()),
        dict(schemes.most_common()),
        _verdict(checkpoint.under(prefix), prefix).name.lower(),
        sorted(file.metadata),
        checkpoint.warnings,
    )


def _verdict(network: Checkpoint, prefix: str) -> Stock:
    if network.mended or not stock_finds(prefix):
        return Stock.REFUSES
    if network.quantized and stock_renames(network.names):
        return Stock.MISREADS
    return max((layer.stock for layer in network.layers.values()), default=Stock.OPENS)
