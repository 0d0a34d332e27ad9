"""The files of the save nodes. Once one is gone its node runs again, where ComfyUI would only repeat its report."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import folder_paths
from comfy_execution.utils import get_executing_context

from ...ops.checkpoint.container import CheckpointError

_last_file: dict[str | None, Path] = {}
_losses: Counter[str | None] = Counter()


def output_path(filename_prefix: str) -> Path:
    """The next free name under ComfyUI's output folder, numbered as its own save nodes do."""
    root = folder_paths.get_output_directory()
    prefix = filename_prefix.strip().replace("\\", "/")
    if prefix.endswith("/"):  # ComfyUI would take the folder for a name, and write beside it
        prefix += "W8A8"
    try:
        if not prefix or not Path(root, prefix + "_").resolve().is_relative_to(Path(root).resolve()):
            raise ValueError(f"W8A8: filename_prefix must be a name inside the output folder, not {filename_prefix!r}.")
        folder, name, counter, *_ = folder_paths.get_save_image_path(prefix, root)
    except OSError as error:  # ComfyUI makes the folder
        raise CheckpointError(filename_prefix, f"cannot be used as filename_prefix ({error.strerror})") from error
    return Path(folder, f"{name}_{counter:05}_.safetensors")


def _node_id() -> str | None:
    return getattr(get_executing_context(), "node_id", None)


def remember_file(path: Path) -> None:
    _last_file[_node_id()] = path


def files_lost() -> int:
    """The running node's fingerprint. It only ever rises, so that writing the file again does not change it back."""
    node = _node_id()
    if node in _last_file and not _last_file[node].exists():
        del _last_file[node]
        _losses[node] += 1
    return _losses[node]
