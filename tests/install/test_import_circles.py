"""No module of the pack imports itself, by any route."""

import ast
import graphlib
import importlib.util

import pytest

from support import bootstrap


def import_graph(root, paths):
    """Counts imports in functions and under TYPE_CHECKING."""
    modules = {".".join(("pack", *path.relative_to(root).with_suffix("").parts)): path for path in paths}
    graph = {name.removesuffix(".__init__"): set() for name in modules}
    for name, path in modules.items():
        package, found = name.rpartition(".")[0], graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                found |= {f"{base}.{alias.name}" if f"{base}.{alias.name}" in graph else base for alias in node.names}
    return graph


def test_the_pack_has_no_import_circle():
    root = bootstrap.ROOT
    paths = [path for part in ("cli", "kernels", "nodes", "ops") for path in (root / part).rglob("*.py")]
    graph = import_graph(root, [root / "__init__.py", *paths])

    assert "pack.ops.runner" in graph["pack.ops.linear"]
    graphlib.TopologicalSorter(graph).prepare()  # raises with the circle


@pytest.mark.parametrize("back", ["if TYPE_CHECKING:\n from .a import A", "def f():\n from . import a"])
def test_a_hidden_circle_is_found(back, tmp_path):
    (tmp_path / "a.py").write_text("from .b import B")
    (tmp_path / "b.py").write_text(back)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path, tmp_path.glob("*.py"))).prepare()
