"""Damage that a file's header does not show: values that are not finite, and stretches of zeros."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from ..text import examples
from .container import CheckpointError, Entry
from .contents import Checkpoint, is_weight
from .names import is_token_table

# The lowest positive bit pattern that is NaN or infinite. torch has no reductions for these types.
_FIRST_NOT_FINITE = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}


def is_finite(tensor: Tensor) -> bool:
    """Makes no copy, and runs at the speed of memory."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if limit := _FIRST_NOT_FINITE.get(tensor.dtype):
        return int(tensor.view(torch.int8).amax()) < limit and int(tensor.view(torch.uint8).amax()) < 0x80 + limit
    return all(map(math.isfinite, torch.aminmax(tensor if tensor.itemsize > 1 else tensor.float())))


def value_fault(key: str, tensor: Tensor) -> str:
    """Why the tensor is of no use, if it is. Attention masks are infinite on purpose."""
    return "" if "mask" in key or is_finite(tensor) else f"tensor {key} has NaN or infinite values"


def check_values(checkpoint: Checkpoint, skip: Container[str] = (), most_bytes: float = math.inf) -> None:
    """Reads every float tensor and all FP8 codes, less those in `skip` or over `most_bytes`."""
    for key, entry in _large_parts(checkpoint):
        if entry.dtype.is_floating_point and key not in skip and entry.nbytes <= most_bytes:
            if fault := value_fault(key, entry.keep()):
                raise CheckpointError(checkpoint.path, fault)


def zero_warnings(checkpoint: Checkpoint) -> list[str]:
    """Download tools give a file its whole size first. A gap longer than a weight covers the end of one."""
    weights = ((key, entry) for key, entry in _large_parts(checkpoint) if is_weight(key) and not is_token_table(key))
    blank = [key for key, entry in weights if entry.ends_in_zeros()]
    blank += [key for key, layer in checkpoint.layers.items() if not layer.fields["scale"].read().any()]
    if not blank:
        return []
    return [
        f"{checkpoint.path.name} has only zeros in all or part of {examples(dict.fromkeys(blank))}. "
        "Pruned and untrained layers look like this, but so does an unfinished download; compare the file's hash with "
        "the published one."
    ]


def _large_parts(checkpoint: Checkpoint) -> Iterator[tuple[str, Entry]]:
    """All but a quantized layer's scales and the like, which are checked when the layer is recognised."""
    yield from checkpoint.tensors.items()
    yield from ((key, layer.fields["codes"]) for key, layer in checkpoint.layers.items())
