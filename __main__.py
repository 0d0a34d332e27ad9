"""The `w8a8` command with nothing installed: `python path/to/this/folder doctor`. ComfyUI never runs this file."""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    folder, package = Path(__file__).resolve().parent, "comfyui_w8a8"
    # Python has put the folder on its path, where our `nodes` and `kernels` would hide other packages of those names.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    # By its location, since the folder's name need not be one that Python can import.
    spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[package])
    sys.exit(importlib.import_module(f"{package}.cli.main").main())
