"""Compiled kernels and tuning results on disk. Losing an entry costs time and nothing else."""

from __future__ import annotations

import hashlib
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from .log import log

# An entry is this tag, the SHA-256 of the content, then the content. The tag carries the format's version.
_TAG = b"w8a8-cache-1\n"


def cache_directory() -> Path:
    """It may not exist yet."""
    if chosen := os.environ.get("W8A8_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "comfyui-w8a8"


def _header(content: bytes) -> bytes:
    return _TAG + hashlib.sha256(content).digest()


def read_entry(name: str) -> bytes | None:
    """The content, or None if the entry is missing, damaged or of another version."""
    try:
        data = (cache_directory() / name).read_bytes()
    except OSError:
        return None
    content = data[len(_header(b"")) :]
    return content if data.startswith(_header(content)) else None


def write_entry(name: str, content: bytes) -> None:
    """Write atomically, so that other processes see all of it or none."""
    folder = cache_directory()
    partial = folder / f"{name}.{uuid.uuid4().hex}.part"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_header(content) + content)
        os.replace(partial, folder / name)
    except OSError as error:
        log.warning("W8A8: cannot write its cache (%s). Set W8A8_CACHE_DIR.", error)
        with suppress(OSError):
            partial.unlink()
