"""A model that is cut into several files, given its folder, its index or any one of them."""

from __future__ import annotations

import re
from pathlib import Path

from ..text import examples
from .container import SAFETENSORS_SUFFIXES, CheckpointError, TensorFile, open_tensor_file, parse_json_object
from .gguf_file import is_gguf, open_gguf

SHARD_NAME = re.compile(r"(.*)-(\d{5,6})-of-(\d{5,6})(\..+)")
_NETWORK_FOLDERS = ("transformer", "unet")  # of a diffusers pipeline


def open_model(path: Path | str) -> TensorFile:
    """One file, or all the shards as one. Raises CheckpointError if a shard is missing."""
    path = Path(path)
    try:
        paths = _model_files(path)
        missing = [shard.name for shard in paths if not shard.exists()]
    except OSError as error:
        raise CheckpointError(path, f"cannot be read ({error.strerror or error})") from error
    if len(paths) == 1:
        return _open(paths[0])
    if missing:
        raise CheckpointError(path, f"the model is in {len(paths)} shards, and this folder lacks {examples(missing)}")
    model = TensorFile(path, {}, {}, {}, stock_opens=False)
    for shard in map(_open, paths):
        if twice := sorted(model.entries.keys() & shard.entries.keys()):
            raise CheckpointError(shard.path, f"another shard also holds {examples(twice)}; they are not of one set")
        model.entries |= shard.entries
        model.metadata |= shard.metadata
        model.stamps |= shard.stamps
        model.warnings += shard.warnings
        model.mappable &= shard.mappable
    return model


def _open(path: Path) -> TensorFile:
    return open_gguf(path) if is_gguf(path) else open_tensor_file(path)


def _model_files(path: Path) -> list[Path]:
    if path.is_dir():
        return _in_folder(next((path / name for name in _NETWORK_FOLDERS if (path / name).is_dir()), path))
    return _in_index(path) if path.name.endswith(".index.json") else _siblings(path)


def _siblings(path: Path) -> list[Path]:
    found = SHARD_NAME.fullmatch(path.name)
    if found is None:
        return [path]
    stem, number, count, suffix = found.groups()
    paths = [path.with_name(f"{stem}-{at:0{len(number)}}-of-{count}{suffix}") for at in range(int(count) + 1)]
    if path not in paths:
        return [path]
    return paths if paths[0].exists() else paths[1:]  # a few sets have a shard 0 as well


def _in_index(path: Path) -> list[Path]:
    try:
        table = parse_json_object(path.read_bytes()).get("weight_map")
        if not isinstance(table, dict) or not table:
            raise ValueError("has no weight_map")
        return [path.with_name(name) for name in sorted(set(map(str, table.values())))]
    except ValueError as error:
        raise CheckpointError(path, f"this is no index of shards beside it: {error}") from error


def _in_folder(folder: Path) -> list[Path]:
    models: list[list[Path]] = []
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in SAFETENSORS_SUFFIXES and not any(path in model for model in models):
            models.append(_siblings(path))
    if not models:
        raise CheckpointError(folder, "this folder holds no safetensors file")
    if len(models) > 1:
        names = examples([model[0].name for model in models])
        raise CheckpointError(folder, f"this folder holds several models; name one of {names}")
    return models[0]
