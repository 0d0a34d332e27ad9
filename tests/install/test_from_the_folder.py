"""`python FOLDER doctor`, with nothing installed, on an interpreter that is set up as portable ComfyUI's is."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support import bootstrap, processes

# Runs last, and says what the names `kernels`, `nodes` and `ops` would import.
WITNESS = """
import atexit, importlib.util
names = "kernels", "nodes", "ops"
atexit.register(lambda: print([spec.origin for spec in map(importlib.util.find_spec, names) if spec]))
"""


@pytest.fixture
def folder(tmp_path):
    bootstrap.copy_pack(tmp_path / "my nodes (é)" / "ComfyUI-W8A8 v1.2")
    return tmp_path / "my nodes (é)" / "ComfyUI-W8A8 v1.2"


@pytest.mark.skipif(os.name == "nt" or sys.version_info < (3, 11), reason="makes a ._pth interpreter the POSIX way")
def test_an_embedded_interpreter_runs_the_doctor(folder, tmp_path):
    (home := tmp_path / "python_embeded").mkdir()
    python = shutil.copy(Path(sys.executable).resolve(), home / "python")
    (home / "python._pth").write_text("\n".join([*filter(None, sys.path), "import site"]))
    assert processes.run(python, "-c", "import sys; print(sys.flags.isolated)").strip() == "1"

    printed = processes.run(python, "-s", folder, "doctor", "--device", "cpu", "--shape", "8", "128", "256", "--json")

    assert json.loads(printed)["problems"] == []


@pytest.mark.parametrize("target", [".", "__main__.py"])
def test_the_packs_folders_hide_no_other_package(folder, tmp_path, target):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(WITNESS)
    (site / "kernels.py").touch()

    version, origins = processes.python(target, "--version", cwd=folder, env={"PYTHONPATH": str(site)}).splitlines()

    assert version.startswith("w8a8 0.")
    assert origins == repr([str(site / "kernels.py")])
