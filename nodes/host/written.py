"""The files of the save nodes. Once one is gone its node runs again, where ComfyUI would only repeat its report."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from comfy_execution.utils import get_executing_context

_last_file: dict[str | None, Path] = {}
_losses: Counter[str | None] = Counter()


def named(filename_prefix: str) -> str:
    """ComfyUI would take a prefix that is only a folder for a name, and write beside that folder."""
    prefix = filename_prefix.strip()
    return f"{prefix}W8A8" if prefix.endswith(("/", "\\")) else filename_prefix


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
