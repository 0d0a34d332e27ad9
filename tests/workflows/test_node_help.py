"""Every node explains itself: in its tooltips, on its help page and in the manual."""

import ast

from support import bootstrap
from support.graph import choices, inputs_of, settings

NODES = {"W8A8Patch", "W8A8Loader", "W8A8PatchCLIP", "W8A8Save", "W8A8Calibrate", "W8A8Compare", "W8A8Attention"}


def test_every_node_input_and_output_has_a_tooltip(bench):
    assert set(bench.our_definitions) >= NODES
    for name, node in bench.our_definitions.items():
        assert node["description"], name
        assert [key for key, spec in inputs_of(node).items() if not settings(spec).get("tooltip")] == [], name
        assert len(node["output_tooltips"]) == len(node["output"]) and all(node["output_tooltips"]), name


def test_help_pages_and_manual_name_every_input(bench):
    manual = (bootstrap.ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    for name, node in bench.our_definitions.items():
        page = bench.server.request(f"/extensions/ComfyUI-W8A8/docs/{name}.md").decode()
        assert page.startswith(f"# {node['display_name']}") and f"`{name}`" in manual
        assert "|---" not in page, f"{name}: the help panel is too narrow for a table"
        for text in (page, manual):
            assert [key for key in inputs_of(node) if f"`{key}`" not in text] == [], name


def test_manual_names_every_value_of_every_option(bench):
    manual = (bootstrap.ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    values = [value for spec in inputs_of(bench.definitions["W8A8Patch"]).values() for value in choices(spec) or ()]

    assert values and [value for value in values if f"`{value}`" not in manual] == []


def test_messages_name_nodes_by_title(bench):
    """An id shows nowhere on screen."""
    ids = set(bench.our_definitions)
    found = []
    for path in (path for part in ("cli", "nodes", "ops") for path in (bootstrap.ROOT / part).rglob("*.py")):
        tree = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        unseen = {node.value for node in tree if isinstance(node, ast.Expr) or getattr(node, "arg", "") == "node_id"}
        texts = (node.value for node in tree if isinstance(node, ast.Constant) and node not in unseen)
        found += [(path.name, text) for text in texts if any(name in str(text) for name in ids)]
    assert ids and found == []
