"""The nodes in ComfyUI's real front end. Screenshots go to pytest's temporary folder."""

import json
import re

import pytest
import safetensors.torch

from support import models
from support.graph import inputs_of

MARKUP = "<b>bold</b>"


@pytest.fixture(params=["classic", "vue"])
def renderer(request, editor):
    editor.set("Comfy.VueNodes.Enabled", request.param == "vue")
    yield request.param
    editor.set("Comfy.VueNodes.Enabled", False)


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

    lines = editor.report("W8A8Patch", "Warning").splitlines()
    page.screenshot(path=tmp_path / "report.png")
    assert lines[0].startswith("Warning:") and MARKUP in lines[0]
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
    assert editor.report("W8A8Patch", "Warning").splitlines() == lines


def test_help_page_opens_from_the_node(editor, bench):
    bench.add("W8A8Patch")
    editor.load(bench.nodes)

    editor.page.mouse.click(*editor.point("W8A8Patch", "title"))
    editor.page.get_by_role("button", name="Node Info").click()

    assert editor.page.get_by_role("heading", name="Reading the report").text_content()
    assert editor.page.locator(".markdown-content").evaluate("(page) => page.scrollWidth <= page.clientWidth")
    editor.page.get_by_text("Parameters", exact=True).click()
    panel = editor.page.get_by_test_id("properties-panel")
    panel.get_by_text("sparse_min_k").wait_for()
    assert panel.locator("[data-w8a8-report]").count() == 0
    editor.page.get_by_role("button", name="Toggle properties panel").first.click()


def test_a_report_is_current_or_says_that_it_is_old(editor, bench, renderer, tmp_path):
    page, patch = editor.page, "W8A8Patch"
    bench.sample(bench.add(patch, model=bench.load(), backend="dequant", sparse_min_k=0), steps=1)
    editor.open(bench.nodes)
    editor.run()
    dense = editor.report(patch, "Quantized")

    editor.edit(patch, "node.pos = [node.pos[0] + 20, node.pos[1]]")
    editor.command("Comfy.Undo")
    assert editor.report(patch, "Quantized") == dense
    editor.set_widget(patch, "backend", "sparse")
    editor.set_widget(patch, "exclude", ", ".join(f"enough_to_scroll_{line}" for line in range(20)))
    editor.report(patch, "OLD REPORT: the workflow has changed")
    editor.run()
    editor.report(patch, "Warning: Pruned.*Connect W8A8 Calibrate,")
    page.screenshot(path=tmp_path / "pruned.png")

    editor.box(patch).click()
    page.mouse.wheel(0, 100)
    page.wait_for_function("(box) => box.scrollTop > 0", arg=editor.box(patch).element_handle())
    editor.set_widget(patch, "exclude", "doubel_blocks.0")
    editor.run()
    pruned = editor.report(patch, "Warning: Pruned.*doubel_blocks")
    assert editor.box(patch).evaluate("(box) => box.scrollTop") == 0

    editor.command("Workspace.PreviousOpenedWorkflow")
    editor.command("Workspace.NextOpenedWorkflow")
    assert editor.report(patch, "Warning") == pruned
    editor.edit(patch, "node.mode = 4")
    editor.run()
    editor.report(patch, "OLD REPORT")
    editor.edit(patch, "node.mode = 0")
    editor.report(patch, "OLD REPORT: from an earlier run")

    editor.set_widget(patch, "overrides", "nonsense")
    editor.run()
    editor.report(patch, "Error: overrides: cannot read 'nonsense'")
    page.screenshot(path=tmp_path / "error.png")
    editor.edit("KSampler", "node.disconnectInput(1)")  # the server refuses this workflow
    editor.run()
    editor.report(patch, "OLD REPORT: from an earlier run")


def test_what_a_run_said_is_current_or_says_that_it_is_old(editor, bench, renderer, tmp_path):
    patch = "W8A8Patch"
    bench.sample(bench.add(patch, model=bench.load(), backend="dequant"))
    editor.open(bench.nodes)
    editor.run()  # which also draws the next seed
    editor.shown(
        patch, r"Last run, in KSampler #\d+:\n[\d.]+ m?s a step, over 2 steps.*3 of 3 blocks ran fused.*Quantized"
    )
    editor.page.screenshot(path=tmp_path / "run.png")

    editor.set_widget("KSampler", "steps", 1)
    editor.shown(patch, "OLD: an earlier sampling run, in KSampler.*over 2 steps")
    editor.edit("KSampler", "node.widgets.find((each) => each.name === 'control_after_generate').value = 'fixed'")
    editor.run()
    once = editor.shown(patch, "Last run.*the only step")
    editor.run()  # all of it is cached
    assert editor.shown(patch, "Last run") == once and "2 steps" not in once

    renumbered = json.loads(re.sub(r'"(\d+)"(?=[:,])', r'"10\1"', json.dumps(bench.nodes)))
    editor.open(renumbered)  # ComfyUI gives this node the cached model of the other one
    editor.run()
    editor.shown(patch, r"Last run, in KSampler #10\d+:.*over 2 steps")


def test_the_attention_node_says_where_the_calls_went(editor, bench, renderer, tmp_path):
    node = "W8A8Attention"
    bench.sample(bench.add(node, model=bench.load(), exact_steps=1))
    editor.open(bench.nodes)
    editor.run()
    editor.shown(node, "Last run.* of 6 attention calls ran in INT8.*3 ran exact .*exact_steps.*The guard moves")
    editor.page.screenshot(path=tmp_path / "attention.png")


def test_a_report_in_a_subgraph_returns_with_its_tab(editor, bench, renderer, tmp_path):
    bench.sample(bench.add("W8A8Patch", model=bench.load(), backend="dequant"), steps=1)
    editor.open(bench.nodes)
    editor.edit("W8A8Patch", "app.rootGraph.convertToSubgraph(new Set([node]))")
    enter = "app.canvas.setGraph(app.rootGraph.nodes.find((node) => node.subgraph).subgraph)"
    editor.run()

    editor.command("Workspace.PreviousOpenedWorkflow")
    editor.command("Workspace.NextOpenedWorkflow")
    editor.page.evaluate(enter)
    editor.report("W8A8Patch", "Quantized")
    editor.page.screenshot(path=tmp_path / "subgraph.png")

    editor.page.evaluate("app.canvas.setGraph(app.rootGraph)")
    editor.set_widget("UNETLoader", "weight_dtype", "fp8_e4m3fn")
    editor.page.evaluate(enter)
    editor.report("W8A8Patch", "OLD REPORT")


def test_calibrate_save_and_compare(editor, bench, renderer, tmp_path):
    model = bench.load()
    inputs = bench.sampling(sigmas=bench.add("BasicScheduler", model=model, steps=2))
    calibration = bench.add("W8A8Calibrate", model=model, probes=0, **inputs)
    bench.add(
        "W8A8SaveCalibration", calibration=calibration, filename_prefix=f"w8a8_calibrations/{renderer}%date:yyyy%"
    )
    bench.add("PreviewImage", images=bench.add("W8A8Compare", reference=model, candidate=model, **inputs))
    editor.load(bench.nodes)
    editor.page.evaluate("app.canvas.ds.scale = 0.65; app.canvas.ds.offset = [100, 0]")  # all in sight, with text
    editor.run()

    editor.report("W8A8Calibrate", "Calibrated")
    assert re.search(rf"{renderer}\d{{4}}_00001_", editor.report("W8A8SaveCalibration", "Wrote"))
    editor.report("W8A8Compare", "The results are identical")
    editor.page.screenshot(path=tmp_path / "calibrate.png")

    editor.edit("PreviewImage", "node.graph.remove(node)")
    editor.set_widget("W8A8Compare", "seed", 5)
    editor.run()
    editor.report("W8A8Compare", "OLD REPORT")
    editor.report("W8A8Calibrate", "Calibrated")


def test_the_other_nodes_show_their_reports(editor, bench, renderer, tmp_path):
    tensors = {f"model.diffusion_model.{key}": value for key, value in models.state_dict("flux").items()}
    safetensors.torch.save_file(tensors, bench.server.model_path("checkpoints", f"{renderer}.safetensors"))
    bench.add("PreviewAny", source=bench.add("W8A8CheckpointLoader", ckpt_name=f"{renderer}.safetensors"))
    calibration = bench.add("W8A8CalibrateCLIP", clip=bench.add("StandInCLIP"), prompts="a house", probes=0)
    bench.add("W8A8SaveCalibration", calibration=calibration, filename_prefix=f"w8a8_calibrations/text_{renderer}")
    bench.run()
    loaded = bench.add("W8A8LoadCalibration", calibration_name=f"text_{renderer}_00001_.safetensors")
    bench.add("PreviewAny", source=loaded)
    bench.add("W8A8Doctor")
    editor.load(bench.nodes)
    editor.edit("W8A8Doctor", "node.pos = [1100, 100]")
    editor.page.evaluate("app.canvas.ds.scale = 0.65; app.canvas.ds.offset = [100, 100]")
    editor.run()

    editor.report("W8A8CheckpointLoader", ".*Quantized")
    assert editor.report("W8A8CalibrateCLIP", "Calibrated") and editor.report("W8A8LoadCalibration", "Calibrated")
    editor.report("W8A8Doctor", ".*dequant")
    editor.page.screenshot(path=tmp_path / "others.png")


def test_a_taller_node_gives_its_room_to_the_report(editor, bench, tmp_path):
    bench.add("W8A8Patch", exclude="double_blocks.0")
    editor.load(bench.nodes)
    heights = []
    for _ in range(2):
        editor.edit("W8A8Patch", "node.setSize([node.size[0], node.size[1] + 100])")
        editor.settle()
        heights.append(editor.page.evaluate("app.graph.nodes[0].widgets.at(-1).computedHeight"))
    editor.page.screenshot(path=tmp_path / "tall.png")
    assert heights[1] - heights[0] == pytest.approx(100, abs=1)


@pytest.mark.parametrize("words", ["int8", "quantization"])
def test_search_finds_the_patch_node_near_the_top(editor, words):
    editor.load({})
    editor.search(words, 700, 500)
    editor.page.get_by_role("option", name="W8A8 Patch Model").first.wait_for()
    first = editor.page.get_by_role("option").all_text_contents()[:5]
    editor.page.keyboard.press("Escape")
    editor.page.get_by_role("dialog").wait_for(state="hidden")
    assert any("W8A8 Patch Model" in text for text in first), first
