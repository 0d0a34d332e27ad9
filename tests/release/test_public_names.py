"""The release's public names still stand, with additions only at the end."""

import json

import public_names
import pytest

from support import bootstrap, processes


def stored(name):
    return json.loads((public_names.SAMPLES / name).read_text(encoding="utf-8"))


def breaks(old, new, where=""):
    """What `new` has lost or changed, and what it has added without a default."""
    if isinstance(old, dict | list) and type(new) is type(old):
        old, new = (dict(enumerate(table)) if isinstance(table, list) else table for table in (old, new))
        for key in old:
            yield from breaks(old[key], new[key], f"{where}/{key}") if key in new else [f"{where}/{key} is gone"]
        for key in new.keys() - old.keys():
            if isinstance(new[key], dict) and new[key].get("optional") is False:
                yield f"{where}/{key} is new and has no default"
    elif old != new:
        yield f"{where} was {old!r} and is {new!r}"


@pytest.mark.parametrize("part", ["nodes", "python", "operators", "variables", "command"])
def test_names(part, tmp_path):
    today = public_names.command(tmp_path) if part == "command" else getattr(public_names, part)()
    assert list(breaks(stored("names.json")[part], json.loads(json.dumps(today)))) == []


@pytest.mark.parametrize(
    ("change", "allowed"),
    [
        (lambda inputs: inputs.append({"name": "new", "optional": True}), True),
        (lambda inputs: inputs.append({"name": "new", "optional": False}), False),
        (lambda inputs: inputs.insert(-1, {"name": "new", "optional": True}), False),
        (lambda inputs: inputs[1].update(default="tc"), False),
        (lambda inputs: inputs[1]["values"].pop("bnb"), False),
        (list.pop, False),
    ],
)
def test_the_comparison_allows_only_optional_additions_at_the_end(change, allowed):
    old, new = (stored("names.json")["nodes"]["W8A8Loader"] for _ in range(2))
    change(new["inputs"])
    assert any(breaks(old, new)) != allowed


def test_a_saved_workflow_gives_each_value_to_the_widget_that_it_came_from():
    saved, definitions = stored("workflow.json"), public_names.nodes()
    assert len(saved["nodes"]) == 6
    for node in saved["nodes"]:
        slots = []
        for spec in (spec for spec in definitions[node["type"]]["inputs"] if spec["type"] in public_names.WIDGETS):
            slots += [spec["name"], None] if spec.get("control_after_generate") else [spec["name"]]
        read = {name: value for name, value in zip(slots, node["widgets_values"], strict=False) if name}
        assert read == saved["extra"]["values_by_name"][node["type"]]


def test_dev_keeps_its_commands():
    text = processes.python(bootstrap.ROOT / "dev", "--help")
    assert "./dev demo" in text and "./dev test" in text
