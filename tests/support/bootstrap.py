"""Makes the checkout and ComfyUI importable for tests and scripts. Needs only the standard library to load."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "comfyui_w8a8"
PINNED_COMFYUI = ROOT / ".dev" / "ComfyUI"
SHIPPED = ("__init__.py", "__main__.py", "cli", "kernels", "nodes", "ops", "web", "example_workflows", "pyproject.toml")


def load_pack() -> ModuleType:
    """Imports the checkout as `comfyui_w8a8`, whatever its folder is called."""
    # On sys.path, these two would offer `nodes` and `kernels` in place of ComfyUI's and of the PyPI package.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in (ROOT, ROOT / "tests")]
    if PACKAGE not in sys.modules:
        spec = importlib.util.spec_from_file_location(PACKAGE, ROOT / "__init__.py")
        assert spec and spec.loader
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[PACKAGE])
    return sys.modules[PACKAGE]


def copy_pack(destination: Path) -> None:
    """Copies what an installation needs. A link would do, but Windows may not allow one."""
    destination.mkdir(parents=True)
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
        elif (ROOT / name).is_file():
            shutil.copy2(ROOT / name, destination)


def find_comfyui() -> Path | None:
    """The ComfyUI at COMFYUI_PATH, else the one this pack is installed in, else the copy that ./dev unpacked."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not _is_comfyui(Path(named)):
            raise FileNotFoundError(f"COMFYUI_PATH is {named}, which holds no ComfyUI (main.py and comfy/)")
        return Path(named).resolve()
    return next(filter(_is_comfyui, (ROOT.parent.parent, PINNED_COMFYUI)), None)


def use_comfyui(cpu: bool) -> None:
    """Lets `import comfy...` work, on the CPU or the GPU. Only ComfyUI's argument list is loaded here."""
    if comfyui := find_comfyui():
        sys.path.insert(0, str(comfyui))
        importlib.import_module("comfy.cli_args").args.cpu = cpu


def _is_comfyui(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfy").is_dir()
