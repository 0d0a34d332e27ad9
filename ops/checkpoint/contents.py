"""What a model file holds, once its layout has been recognised."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import torch

from ..device_types import device_holds
from ..schemes import dequantize
from ..weights import QuantWeight, WeightFormat
from .container import Entry

_T = TypeVar("_T")

# Keys beside the network that tell ComfyUI what an SDXL model predicts.
SAMPLING_KEYS = ("v_pred", "ztsnr", "edm_mean", "edm_std", "edm_vpred.sigma_max", "edm_vpred.sigma_min")


class LayerError(ValueError):
    """What is wrong with one layer. The reader adds the names of the file and the layer."""


class Stock(IntEnum):
    """What ComfyUI's own loader makes of a layer. A file's verdict is the largest of its layers'."""

    OPENS = 0
    UNKNOWN = 1
    MISREADS = 2
    REFUSES = 3


@dataclass(frozen=True)
class StoredLayer:
    """A quantized linear layer. `fields` are those of a `QuantWeight`; the large ones have not been read."""

    layout: str  # the name of the convention that it was stored in
    format: WeightFormat
    fields: dict[str, Entry]
    stock: Stock

    @property
    def shape(self) -> tuple[int, int]:
        return self.format.out_features, self.format.in_features

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.fields.values())

    @property
    def file_bytes(self) -> int:
        return self.nbytes

    def load(self) -> QuantWeight:
        return QuantWeight(self.format, **{name: entry.keep() for name, entry in self.fields.items()})

    def decoded(self, device: torch.device | str = "cpu") -> Entry:
        """The float32 [N, K] weight. The codes are read and not mapped, so that they leave no pages behind."""

        def read() -> torch.Tensor:
            where = device if device_holds(torch.device(device), self.fields["codes"].dtype) else "cpu"
            fields = {name: entry.read().to(where) for name, entry in self.fields.items()}
            return dequantize(QuantWeight(self.format, **fields))

        return Entry(torch.float32, self.shape, read)


@dataclass
class Checkpoint:
    """Everything is keyed as in a state dict, so a layer goes by the key of its weight: `blocks.0.q.weight`."""

    path: Path
    metadata: dict[str, str]
    tensors: dict[str, Entry] = field(default_factory=dict)  # all that is not part of `layers`
    layers: dict[str, StoredLayer] = field(default_factory=dict)
    comfy_layers: dict[str, str] = field(default_factory=dict)  # among `tensors`, those left to ComfyUI, by format
    stay_float: dict[str, str] = field(default_factory=dict)  # weights that must not be quantized, with the reason
    decoded: list[str] = field(default_factory=list)  # among `tensors`, those that the file holds as codes and a scale
    unused: set[str] = field(default_factory=set)  # what a model turned out to have no place for
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stock_opens: bool = True  # ComfyUI's loaders find these tensors in the file, in these shapes
    prefix: str = ""  # what `under` has taken off the keys

    @property
    def names(self) -> list[str]:
        return [*self.tensors, *self.layers]

    @property
    def packed_bytes(self) -> int:
        """What the tensors take in the file if any of them is packed, as in GGUF; else 0."""
        entries = self.tensors.values()
        return sum(entry.file_bytes for entry in entries) if any(entry.packing for entry in entries) else 0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        weights: dict[str, Entry | StoredLayer] = {**self.tensors, **self.layers}
        return {key: weight.shape for key, weight in weights.items()}

    @property
    def quantized(self) -> bool:
        return bool(self.layers or self.comfy_layers)

    def matrices(self) -> dict[str, Entry]:
        """The float weights that may belong to linear layers."""
        return {
            key: entry
            for key, entry in self.tensors.items()
            if is_weight(key)
            and len(entry.shape) == 2
            and entry.dtype.is_floating_point
            and key not in self.comfy_layers
        }

    def under(self, prefix: str) -> Checkpoint:
        """The part whose keys start with `prefix`, without it."""

        def part(table: dict[str, _T]) -> dict[str, _T]:
            return {key.removeprefix(prefix): value for key, value in table.items() if key.startswith(prefix)}

        decoded = list(part(dict.fromkeys(self.decoded)))
        tensors = {key: self.tensors[key] for key in SAMPLING_KEYS if key in self.tensors} | part(self.tensors)
        layers, comfy_layers, stay_float = part(self.layers), part(self.comfy_layers), part(self.stay_float)
        whole = replace(self, prefix=self.prefix + prefix, decoded=decoded)
        return replace(whole, tensors=tensors, layers=layers, comfy_layers=comfy_layers, stay_float=stay_float)


def is_weight(key: str) -> bool:
    return key.endswith(".weight")


def layer_name(key: str) -> str:
    return key.removesuffix(".weight")
