"""pyproject.toml declares what the source imports, and nothing else."""

import ast
import re
import sys

import pytest

from support import bootstrap

tomllib = pytest.importorskip("tomllib", reason="needs Python 3.11")

NEVER_INSTALLED = {"torch", "triton", "comfy_kitchen"}  # the user's own builds; the last two are optional
FROM_COMFYUI = {
    "comfy",
    "comfy_api",
    "comfy_execution",
    "comfy_extras",
    "comfyui_version",
    "folder_paths",
    "latent_preview",
    "PIL",
    "psutil",
}


def packages(*parts):
    """Those outside the standard library that are imported by a statement, or by `import_module` with a plain name."""
    names = set()
    for path in (path for part in parts for path in (bootstrap.ROOT / part).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                names.update(name.value for name in node.args[:1] if isinstance(name, ast.Constant))
    return {name.partition(".")[0] for name in names} - {"", *sys.stdlib_module_names}


def test_imports_and_declarations_agree():
    project = tomllib.loads((bootstrap.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in project["dependencies"] + extras}

    imported = packages("cli", "kernels", "ops") | (packages("nodes") - FROM_COMFYUI)

    assert imported - NEVER_INSTALLED == declared
