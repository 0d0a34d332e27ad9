"""The nodes in ComfyUI's real front end. Screenshots go to pytest's temporary folder."""

import json

import pytest

from support.graph import inputs_of

MARKUP = "<b>bold</b>"


def report_lines(editor, containing):
    report = editor.page.locator(".w8a8-report:visible", has_text=containing)
    report.wait_for()
    return report.locator("> div").all_text_contents()


def patch_inputs(editor):
    (inputs,) = [node["inputs"] for node in editor.prompt().values() if node["class_type"] == "W8A8Patch"]
    return inputs


def test_find_wire_queue_read_save_and_reload(editor, bench, tmp_path):
    page = editor.page
    bench.sample(bench.load())
    editor.load(bench.nodes)

    editor.add_by_search("W8A8 patch", "W8A8 Patch Model", 1200, 480)
    editor.connect("UNETLoader", "MODEL", "W8A8Patch", "model")
    editor.connect("W8A8Patch", "MODEL", "KSampler", "model")
    editor.choose("W8A8Patch", "backend", "dequant")
    page.locator("textarea[placeholder^=exclude]:visible").fill(MARKUP)
    editor.queue()

    lines = report_lines(editor, "Quantized")
    page.screenshot(path=tmp_path / "report.png")
    assert lines[0].startswith("Warning:") and MARKUP in lines[0]
    assert page.locator(".w8a8-report b").count() == 0
    assert page.locator(".w8a8-warning:visible").all_text_contents() == lines[:1]
    assert any("int8_convrot on dequant" in line for line in lines)
    before = patch_inputs(editor)
    assert set(before) <= set(inputs_of(bench.definitions["W8A8Patch"]))

    page.mouse.click(*editor.point("KSampler", "title"))
    page.keyboard.press("Control+s")
    page.get_by_role("textbox", name="Enter the filename").fill("with W8A8")
    with page.expect_response(lambda response: "/userdata/" in response.url and response.request.method == "POST"):
        page.get_by_role("button", name="Confirm").click()
    saved = bench.server.json("/userdata/workflows%2Fwith%20W8A8.json")
    assert "dequant" in json.dumps(saved) and "Quantized" not in json.dumps(saved)

    editor.restart()
    page.get_by_role("button", name="Workflows (w)").click()
    page.get_by_role("treeitem", name="with W8A8").click()
    editor.node_id("W8A8Patch")
    page.get_by_role("button", name="Workflows (w)").click()
    assert patch_inputs(editor) == before
    editor.queue()  # the node is cached now, and must report all the same
    assert report_lines(editor, "Quantized") == lines


def test_help_page_opens_from_the_node(editor, bench):
    bench.add("W8A8Patch")
    editor.load(bench.nodes)

    editor.page.mouse.click(*editor.point("W8A8Patch", "title"))
    editor.page.get_by_role("button", name="Node Info").click()

    assert editor.page.get_by_role("heading", name="Reading the report").text_content()
    editor.page.get_by_role("button", name="Toggle properties panel").first.click()


@pytest.mark.parametrize("vue_nodes", [False, True])
def test_report_shows_in_both_node_renderers_and_returns_with_its_tab(editor, bench, vue_nodes, tmp_path):
    editor.set("Comfy.VueNodes.Enabled", vue_nodes)
    bench.sample(bench.add("W8A8Patch", model=bench.load(), min_features=129 + vue_nodes))
    editor.load(bench.nodes)
    editor.queue()
    lines = report_lines(editor, "Quantized")
    editor.page.screenshot(path=tmp_path / "report.png")
    assert editor.page.locator(".w8a8-report:visible").bounding_box()["height"] > 60

    editor.command("Workspace.PreviousOpenedWorkflow")
    editor.command("Workspace.NextOpenedWorkflow")

    assert report_lines(editor, "Quantized") == lines
    editor.set("Comfy.VueNodes.Enabled", False)
