"""W8A8Patch on tiny models of ComfyUI's real architectures."""

import asyncio
import gc
import re
import weakref

import comfy.model_management
import comfy.utils
import pytest
import torch

import comfyui_w8a8
from comfyui_w8a8.nodes.patch import W8A8Patch
from comfyui_w8a8.ops.convert.options import Options
from comfyui_w8a8.ops.schemes import SCHEMES
from support import models
from support.patching import flux, kernel_calls, layers, patch, patch_report, sample, with_lora

pytestmark = pytest.mark.usefixtures("inference_mode")


def snapshot(model):
    return {key: value.cpu().clone() for key, value in model.model.state_dict().items()}


def assert_unchanged(model, before):
    after = snapshot(model)
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key], before[key]) for key in before)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family_samples_through_every_quantized_layer(family):
    model = models.load(family)
    weights, reference = snapshot(model), models.sample(model, family, steps=1)
    patched = patch(model)
    with kernel_calls() as calls:
        result = models.sample(patched, family, steps=1)
    assert len(layers(patched)) >= 8
    assert [name for name in layers(patched) if not calls[name]] == []
    assert 0 < models.relative_error(result, reference) < 0.04
    with kernel_calls() as calls:
        assert torch.equal(models.sample(model, family, steps=1), reference)
    assert not calls
    assert_unchanged(model, weights)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "fp8_static"])
def test_every_scheme_survives_being_moved_by_the_host(scheme):
    model = flux()
    patched = patch(model, scheme=scheme)
    result = sample(patched)
    assert {layer.format.scheme for layer in layers(patched).values()} == {scheme}
    assert 0 < models.relative_error(result, sample(model)) < (0.25 if scheme[:4] in ("int4", "fp5_") else 0.1)
    comfy.model_management.unload_all_models()
    patched.model.to(torch.device("meta"))
    assert all(tensor.is_meta for layer in layers(patched).values() for tensor in layer.quant.tensors().values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_compute_types(dtype):
    model = flux(dtype)
    assert 0 < models.relative_error(sample(patch(model)), sample(model)) < 0.03


def test_patching_while_a_lora_clone_is_loaded_takes_the_plain_weights():
    model = flux()
    expected = sample(patch(model))
    clone = with_lora(model, models.lora(model))
    with_effect = sample(clone)
    assert torch.equal(sample(patch(model)), expected)
    assert torch.equal(sample(clone), with_effect)


def test_two_patched_copies_and_the_original_take_turns():
    model = flux()
    copies = [model, patch(model), patch(model, scheme="int8_tensor")]
    first = [sample(copy) for copy in copies]
    assert not torch.equal(first[1], first[2])
    assert all(torch.equal(sample(copy), expected) for copy, expected in zip(copies, first, strict=True))


def test_the_patched_model_does_not_keep_the_original_alive():
    model = flux()
    weight = weakref.ref(model.model.diffusion_model.double_blocks[0].img_attn.qkv.weight)
    patched = patch(model)
    del model
    gc.collect()
    assert weight() is None
    assert sample(patched).isfinite().all()


def test_the_report_is_shown_and_returned_with_true_sizes():
    model = flux()
    output = W8A8Patch.execute(model, exclude="single_blocks.1")
    patched, text = output.result
    assert output.ui.as_dict()["text"] == (text,)
    assert f"Quantized {len(layers(patched))} of " in text
    sizes = [float(size) * 1e6 for size in re.search(r"([\d.]+) MB -> ([\d.]+) MB", text).groups()]
    assert sizes == pytest.approx([model.model_size(), patched.model_size()], rel=0.01)
    assert "3 float (excluded): diffusion_model.single_blocks.1.linear1" in text


def test_overrides_reach_the_layers():
    patched = patch(flux(), overrides="*.linear1 = int8_weight\n*.linear2 = float\ntxt_in = int8_row")
    schemes = {name.removeprefix("diffusion_model."): layer.format.scheme for name, layer in layers(patched).items()}
    assert (schemes["single_blocks.0.linear1"], schemes["txt_in"]) == ("int8_weight", "int8_row")
    assert "single_blocks.0.linear2" not in schemes
    assert sample(patched).isfinite().all()


def test_progress_counts_up_to_every_linear_layer(monkeypatch):
    updates = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *_, **__: updates.append((value, total)))
    _, text = patch_report(flux())
    value, total = updates[-1]
    assert value == total
    assert f"of {total} linear layers" in text


def test_the_nodes_register_with_the_defaults_of_the_options():
    async def node_list():
        return await (await comfyui_w8a8.comfy_entrypoint()).get_node_list()

    schemas = {node.GET_SCHEMA().node_id: node.GET_SCHEMA() for node in asyncio.run(node_list())}
    for node_id in ("W8A8Patch", "W8A8PatchCLIP"):
        source, *inputs = schemas[node_id].inputs
        assert schemas[node_id].category == "W8A8"
        assert all(widget.tooltip for widget in (source, *inputs))
        assert [widget.id for widget in inputs if not widget.optional] == ["backend", "sparse_min_k", "situ"]
        assert Options.of(**{widget.id: getattr(widget, "default", None) for widget in inputs}) == Options()
        assert {widget.id for widget in inputs} == set(vars(Options()))
