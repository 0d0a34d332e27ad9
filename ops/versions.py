"""The pack's version, and the oldest torch that it runs on."""

from __future__ import annotations

import re
from importlib import metadata
from pathlib import Path

import torch

OLDEST_TORCH = "2.5"


class OldTorchError(RuntimeError):
    pass


def require_torch() -> None:
    """Called where work starts, not at import, so that ComfyUI lists the nodes and shows the message on them."""
    if torch.__version__ < f"{OLDEST_TORCH}.0.dev0":
        raise OldTorchError(f"W8A8 needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}. Update torch.")


def pack_version() -> str:
    """A checkout has its pyproject.toml, and an installed package has its metadata."""
    project = Path(__file__).parents[1] / "pyproject.toml"
    if project.exists():
        return str(re.findall(r'(?m)^version = "(.+)"', project.read_text(encoding="utf-8"))[0])
    return next((found.version for found in metadata.distributions(name="comfyui-w8a8")), "unknown")
