"""Tensors that no layout accounts for. Each is known to be harmless, is passed on with a warning, or is refused."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

import torch

from ..text import examples
from .container import CheckpointError, Entry
from .contents import SAMPLING_KEYS, Checkpoint, LayerError, layer_name
from .other_tools import REMEDY

# How another tool rounds activations. The weight means the same without them.
ACTIVATION_RANGE = re.compile(r"(input|output|_weight_act_quant|[qkv])_(scale|zero_point)|scale_input|weight_shape")
_OFFSET = re.compile(r"zero|offset")
_OF_A_QUANTIZER = re.compile(
    r"zero|offset|smooth|svd_|rotat|hadamard|hadanorm|transform|_(in|out)put\.weight|^_?weight[_.]|._scale|scale.|^SCB"
)


def attached(keys: Iterable[str], layers: Collection[str]) -> dict[str, list[str]]:
    """For each layer's name, what follows it in each key at any depth below it, less its bias."""
    found: dict[str, list[str]] = {name: [] for name in layers}
    for key in keys:
        for dot in re.finditer(r"\.", key):
            name, word = key[: dot.start()], key[dot.end() :]
            if name in found and word != "bias":
                found[name].append(word)
    return found


def changes_codes(word: str) -> bool:
    """Whether a tensor beside a weight is named like one that changes what the weight means."""
    return bool(_OF_A_QUANTIZER.search(word)) and not ACTIVATION_RANGE.fullmatch(word)


def check_extras(extras: Mapping[str, Entry], described: bool) -> list[str]:
    """Of a quantized layer's other tensors, those to drop. Raises LayerError for one that may change its codes.

    If a config has `described` the codes in full, a tensor of no such name is taken for the model's own.
    """
    harmless = []
    for word, entry in extras.items():
        if ACTIVATION_RANGE.fullmatch(word) or (_OFFSET.search(word) and not entry.read().float().any()):
            harmless.append(word)
        elif changes_codes(word) or not described:
            raise LayerError(f"it has a {word}, so its codes are in a layout that this pack cannot decode; {REMEDY}")
    return harmless


def check_stray_codes(checkpoint: Checkpoint, network: str) -> None:
    """Refuse a matrix of bytes that belongs to no layer: it can only be a weight, under a name that is not known."""
    for key, entry in checkpoint.tensors.items():
        name, _, word = key.rpartition(".")
        fits = len(entry.shape) == 2 or (len(entry.shape) > 2 and key.startswith(network))  # not a preview picture
        is_codes = entry.dtype in (torch.int8, torch.uint8) and fits and name and not re.search("mask|bias", word)
        if is_codes and f"{name}.weight" not in checkpoint.comfy_layers:
            cause = f"tensor {key} holds {entry.dtype} codes in a layout that this pack cannot decode; {REMEDY}"
            raise CheckpointError(checkpoint.path, cause)


def unused_warnings(checkpoint: Checkpoint, keys: Iterable[str]) -> list[str]:
    """For the tensors that a model has no place for. Some only mark the kind of model, and have done their work."""
    unused = sorted(key for key in keys if key not in SAMPLING_KEYS and not key.startswith("__"))
    text = f"{checkpoint.path.name} has tensors that the model does not use: {examples(unused)}."
    return [f"{text} If they belong to another tool's method, results are wrong."] if unused else []


def extras_warnings(tensors: Iterable[str], layers: Iterable[str]) -> list[str]:
    """For a caller with no model to ask whether it uses the `tensors` below quantized `layers`."""
    below = attached(tensors, list(map(layer_name, layers)))
    keys = [f"{name}.{word}" for name, words in below.items() for word in words]
    text = f"Some quantized layers have more than a weight and a bias, and the model may not use it: {examples(keys)}."
    return [text] if keys else []
