"""Builds workflows in ComfyUI's API format, against a server's live node definitions."""

import itertools
from typing import Any

from .server import Workflow

Definitions = dict[str, dict[str, Any]]  # what /object_info returns


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def choices(spec: list) -> list | None:
    """The values that an input offers, if it is a menu. Older nodes list them in place of the type."""
    return spec[0] if isinstance(spec[0], list) else spec[1]["options"] if spec[0] == "COMBO" else None


def settings(spec: list) -> dict[str, Any]:
    return spec[1] if len(spec) > 1 else {}


def inputs_of(definition: dict[str, Any]) -> dict[str, list]:
    """Every visible input, in the order of the node's widgets."""
    return {
        name: definition["input"][group][name]
        for group in ("required", "optional")
        for name in definition["input_order"].get(group, ())
    }


class Graph:
    def __init__(self, definitions: Definitions, nodes: Workflow | None = None) -> None:
        self.definitions = definitions
        self.nodes: Workflow = {} if nodes is None else nodes

    def add(self, class_type: str, **inputs: Any) -> list:
        """Adds a node, with the default of every required widget not given. Returns a link to its first output."""
        defaults = {}
        for name, spec in self.definitions[class_type]["input"].get("required", {}).items():
            if "default" in settings(spec):
                defaults[name] = settings(spec)["default"]
            elif menu := choices(spec):
                defaults[name] = menu[0]
        node_id = next(key for key in map(str, itertools.count(1)) if key not in self.nodes)
        self.nodes[node_id] = {"class_type": class_type, "inputs": defaults | inputs}
        return [node_id, 0]


def output(link: list, index: int) -> list:
    """A link to another output of the same node."""
    return [link[0], index]
