"""The example workflows agree with the live node definitions, open from the template browser, and run.

They run with tiny models in place of the real files. For MOSS-Image, which the pinned ComfyUI lacks, that is a Flux2.
"""

import json

import pytest

from support import bootstrap
from support.graph import choices, inputs_of, is_link, settings

EXAMPLES = {path.stem: path for path in sorted((bootstrap.ROOT / "example_workflows").glob("*.json"))}

# A real file -> the tiny model that stands in, and the width of its text input.
TINY_MODELS = {
    "flux1-dev.safetensors": ("flux", 1024),
    "moss_image_sft_bf16.safetensors": ("flux2", 1024),
    "wan2.1_t2v_1.3B_fp16.safetensors": ("wan", 4096),
}
SMALLER = {"width": 128, "height": 128, "length": 5, "steps": 2, "probes": 8, "lora_name": "style.safetensors"}
NEWER_THAN_THE_PINNED_COMFYUI = {"moss_image"}


def to_api_format(name, definitions):
    """Reads a saved graph, checking each node's sockets and widgets against its definition."""
    saved = json.loads(EXAMPLES[name].read_text(encoding="utf-8"))
    nodes = {node["id"]: node for node in saved["nodes"] if node["type"] != "Note"}
    links = {link[0]: link[1:3] for link in saved["links"]}
    workflow = {}
    for node_id, node in nodes.items():
        definition = definitions[node["type"]]
        specs, inputs, values = inputs_of(definition), {}, list(node.get("widgets_values", ()))
        widgets = [slot["name"] for slot in node["inputs"] if "widget" in slot]
        sockets = [slot for slot in node["inputs"] if "widget" not in slot]
        live_widgets = [key for key in specs if key not in {slot["name"] for slot in sockets}]
        assert widgets == live_widgets[: len(widgets)], f"{node['type']}: values are saved by position"
        for key in widgets:
            inputs[key] = values.pop(0)
            if settings(specs[key]).get("control_after_generate"):
                values.pop(0)
        for slot in (slot for slot in sockets if slot["link"] is not None):
            source, index = links[slot["link"]]
            assert definitions[nodes[source]["type"]]["output"][index] == specs[slot["name"]][0]
            inputs[slot["name"]] = [str(source), index]
        assert set(definition["input"]["required"]) <= set(inputs) and values == [], node["type"]
        workflow[str(node_id)] = {"class_type": node["type"], "inputs": inputs}
    return workflow


def shrink(workflow):
    """The same graph on tiny models, with stand-ins for its text encoder and VAE."""
    (file,) = [node["inputs"]["unet_name"] for node in workflow.values() if "unet_name" in node["inputs"]]
    model, width = TINY_MODELS[file]
    smaller = SMALLER | {"unet_name": f"{model}.safetensors"}
    small = {}
    for node_id, node in workflow.items():
        kind, inputs = node["class_type"], node["inputs"]
        if kind == "CLIPTextEncode":
            small[node_id] = {"class_type": "StandInText", "inputs": {"text": inputs["text"], "width": width}}
        elif kind == "VAELoader":
            small[node_id] = {"class_type": "StandInVAE", "inputs": {}}
        elif not kind.endswith("CLIPLoader"):
            small[node_id] = node | {"inputs": {key: smaller.get(key, value) for key, value in inputs.items()}}
    return small


def test_the_server_lists_them(server):
    assert len(EXAMPLES) >= 5
    assert sorted(server.json("/workflow_templates")["ComfyUI-W8A8"]) == sorted(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_fits_the_nodes_and_runs(name, bench):
    workflow = to_api_format(name, bench.definitions)
    for node in workflow.values():
        specs = inputs_of(bench.definitions[node["class_type"]])
        for key, value in node["inputs"].items():
            menu = choices(specs[key])
            if menu is not None and not is_link(value) and not str(value).endswith(".safetensors"):
                assert value in {*menu, *NEWER_THAN_THE_PINNED_COMFYUI}, key

    outputs = bench.server.run(shrink(workflow)).outputs.values()

    assert any(output.get("images") for output in outputs)
    assert any("int8_convrot" in text for output in outputs for text in output.get("text", ()))


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_opens_from_the_template_browser(name, bench, editor, tmp_path):
    page = editor.page
    page.get_by_role("button", name="Templates").click()
    page.get_by_role("dialog").get_by_text(name, exact=True).first.click()
    page.get_by_role("dialog").wait_for(state="hidden")
    page.wait_for_function("(name) => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)

    opened = editor.prompt()
    editor.settle()
    page.screenshot(path=tmp_path / "template.png")

    assert not page.evaluate("app.canvas.low_quality"), "it opens too small for text to be drawn"
    for node_id, node in to_api_format(name, bench.definitions).items():
        assert node["inputs"].items() <= opened[node_id]["inputs"].items()
