"""A model that is cut into several files, given its folder, its index or any one of them."""

from __future__ import annotations

import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from ..text import examples
from .container import SAFETENSORS_SUFFIXES, CheckpointError, TensorFile, open_tensor_file, parse_json_object
from .gguf_file import is_gguf, open_gguf

SHARD_NAME = re.compile(r"(.*)-(\d{5,6})-of-(\d{5,6})((?: ?\(\d+\))?\..+)")  # browsers number a second download
_INDEX_NAME = "*.index.*json"  # diffusers puts a variant, such as fp16, before the last word
_NETWORK_FOLDERS = ("transformer", "transformer_2", "unet")  # of a diffusers pipeline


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
    folder = path.parent if path.name == "model_index.json" and path.is_file() else path
    if not folder.is_dir():
        return _in_index(path) if fnmatch(path.name, _INDEX_NAME) else _siblings(path)
    networks = [name for name in _NETWORK_FOLDERS if (folder / name).is_dir()]
    if len(networks) > 1:
        raise CheckpointError(folder, f"this pipeline has several networks; name one of {examples(networks)}")
    return _in_folder(folder.joinpath(*networks))


def _siblings(path: Path) -> list[Path]:
    found = SHARD_NAME.fullmatch(path.name)
    if found is None:
        return _listed_with(path)
    stem, number, count, suffix = found.groups()
    paths = [path.with_name(f"{stem}-{at:0{len(number)}}-of-{count}{suffix}") for at in range(int(count) + 1)]
    if path not in paths:
        return [path]
    return paths if paths[0].exists() else paths[1:]  # a few sets have a shard 0 as well


def _listed_with(path: Path) -> list[Path]:
    """The set that an index beside the file puts it in, or the file alone."""
    for index in sorted(path.parent.glob(_INDEX_NAME)):
        with suppress(CheckpointError, OSError):
            if path in (paths := _in_index(index)):
                return paths
    return [path]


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
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith("._")):  # those are macOS's
        if path.suffix.lower() in SAFETENSORS_SUFFIXES and not any(path in model for model in models):
            models.append(_siblings(path))
    if not models:
        raise CheckpointError(folder, "this folder holds no safetensors file")
    if len(models) > 1:
        names = examples([model[0].name for model in models])
        raise CheckpointError(folder, f"this folder holds several models; name one of {names}")
    return models[0]
