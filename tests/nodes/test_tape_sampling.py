"""Whole models under ComfyUI's own patch nodes, what the node then says, and a sample of the sweep."""

import functools
import itertools
import re
import sys
import types

import comfy.model_management
import fusion_sweep
import pytest
import torch
from comfy_extras import nodes_flux, nodes_nag, nodes_pag, nodes_slg, nodes_wan

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.fused import origin
from support import blocks, models, patching, simulated_card, unseen


@functools.cache
def pair(family):
    """Fused and unfused, in weight-only INT8 and float32, where they agree to the last digits."""
    source = models.load(family, torch.float32)
    return tuple(patching.patch(source, scheme="int8_weight", fuse_blocks=on, replay=False) for on in (True, False))


@pytest.fixture
def said(caplog, monkeypatch):
    """Samples with a node's patch on both models, and returns the fused one's lines."""
    nodes = types.SimpleNamespace(
        NODE_CLASS_MAPPINGS={"NAGuidance": nodes_nag.NAGuidance, "PAG": nodes_pag.PerturbedAttentionGuidance},
        NODE_DISPLAY_NAME_MAPPINGS={"NAGuidance": "Normalized Attention Guidance"},
    )

    def sample(family, change, cfg=2.0):
        ours, theirs = map(change, pair(family))
        expected = models.sample(theirs, family, cfg=cfg)
        caplog.clear()
        with monkeypatch.context() as context, caplog.at_level("INFO", "comfyui_w8a8"):
            context.setitem(sys.modules, "nodes", nodes)  # as a server would have filled it
            result = models.sample(ours, family, cfg=cfg)
        assert models.relative_error(result, expected) < (1e-2 if torch.cuda.is_available() else 1e-4)
        return [record.getMessage() for record in caplog.records if record.module == "after_run"][1:]

    return sample


@pytest.mark.skipif(sys.version_info < (3, 11), reason="before 3.11 a function's code does not name its class")
def test_nag(said):
    lines = said("flux", lambda model: nodes_nag.NAGuidance.execute(model, 5.0, 0.5, 1.5).result[0])
    assert lines == [
        "W8A8: 3 of 3 blocks ran fused.",
        "W8A8: 1 DoubleStreamBlock: fused from their own code (4 norms, 4 activations, 4 residuals and 2 RoPEs in "
        'each), with the node "Normalized Attention Guidance" at work inside them.',
        "W8A8: 2 SingleStreamBlock: fused from their own code (1 norm, 2 activations, 1 residual and 2 RoPEs in each), "
        'with the node "Normalized Attention Guidance" at work inside them.',
    ]


def test_pag(said):
    """The test's U-Net has no middle block, where the node puts its patch, so an output block gets it."""

    def with_pag(model):
        model = nodes_pag.PerturbedAttentionGuidance.execute(model, 3.0).result[0]
        [guide] = model.model_options["sampler_post_cfg_function"]
        cells = dict(zip(guide.__code__.co_freevars, guide.__closure__, strict=True))
        cells["unet_block"].cell_contents, cells["unet_block_id"].cell_contents = "output", 3
        return model

    lines = said("sdxl", with_pag)
    assert lines[0] == "W8A8: 5 of 15 blocks ran fused."
    assert "W8A8: 10 BasicTransformerBlock: fused in parts at most, because they get only a few tokens." in lines
    assert [line.split()[1] for line in lines if "at work inside" in line] == ["1"]


def test_skip_layer_guidance_leaves_the_blocks_fused(said):
    skipping = functools.partial(nodes_slg.SkipLayerGuidanceDiT.execute, scale=3.0, start_percent=0, end_percent=1)
    lines = said("flux", lambda model: skipping(model, double_layers="0", single_layers="1").result[0])
    assert lines[0] == "W8A8: 3 of 3 blocks ran fused."


def test_a_blocks_replaced_forward_is_named(said):
    def skip(x, **_):
        return x

    def replaced(model):
        model = model.clone()
        model.add_object_patch("diffusion_model.single_blocks.0.forward", skip)
        return model

    lines = said("flux", replaced)
    assert lines[0] == "W8A8: 2 of 3 blocks ran fused."
    assert re.search(r"1 SingleStreamBlock: .* in test_tape_sampling.py has replaced their forward", "\n".join(lines))


def test_another_packs_code_is_named_by_its_folder():
    names = {"__name__": "anything"}
    exec(compile("def patch(): pass", "/ComfyUI/custom_nodes/Their-Pack/src/a.py", "exec"), names)  # noqa: S102
    assert origin.origin(functools.partial(names["patch"])) == "patch in Their-Pack"


def test_a_patch_that_lies_outside_its_nodes_class_is_traced_to_the_node(monkeypatch):
    classes = {
        "cache": nodes_flux.FluxKVCache,
        "other": nodes_flux.FluxGuidance,
        "talk": nodes_wan.WanInfiniteTalkToVideo,
    }
    nodes = types.SimpleNamespace(NODE_CLASS_MAPPINGS=classes, NODE_DISPLAY_NAME_MAPPINGS={"cache": "Flux KV Cache"})
    monkeypatch.setitem(sys.modules, "nodes", nodes)
    named = origin.origin(nodes_flux.KV_Attn_Input())
    assert named == 'KV_Attn_Input in nodes_flux.py (used by the node "Flux KV Cache")'
    assert origin.origin(nodes_wan.MultiTalkGetAttnMapPatch()).endswith('model_multitalk.py (used by the node "talk")')
    assert "node" not in origin.origin(type("KV_Attn_Input", (), {"__call__": lambda _: None})())


@pytest.mark.parametrize(("answer", "reason"), [(int, "keep changing"), (lambda _: object(), "cannot be checked")])
def test_a_patch_that_no_tape_can_follow_is_named(answer, reason, monkeypatch):
    monkeypatch.setattr(fused.taping, "_SPARE_RECORDINGS", 1)
    block, arguments, _ = unseen.build("flux_single")
    model, steps = torch.nn.ModuleList([block]), itertools.count()
    fused.apply(model)
    options = {"patches": {"attn1_patch": [lambda *_, **__: {"step": answer(next(steps))}]}}
    unseen.assert_same(block, arguments, {"transformer_options": options}, calls=6)
    assert re.search(f"{reason}, with .* in test_tape_sampling.py at work", fused.account.lines(model)[1])


@pytest.mark.parametrize("family", ["ltx", "sdxl"])
def test_a_run_does_not_depend_on_those_before_it_and_records_nothing_again(family):
    model = patching.patch(models.load(family))
    first = models.sample(model, family, steps=2)
    comfy.model_management.unload_all_models()
    with unseen.recordings() as made:
        models.sample(model, family, steps=1)
        assert torch.equal(models.sample(model, family, steps=2), first)
    assert not made


def test_a_run_without_any_fused_block_says_so():
    model = patching.patch(patching.flux())
    fused.journal.start_run()
    assert fused.account.lines(model.model)[0].startswith("No block ran fused")
    assert fused.account.lines(pair("flux")[1].model) == []


@pytest.mark.parametrize("name", ["SD3", "AuraFlow", "LTXAV", "Anima", "WAN21_Vace", "Kandinsky5", "HiDream"])
def test_a_sample_of_the_sweep(name):
    row = fusion_sweep.sweep(name)
    assert row["error"] < (1e-2 if torch.cuda.is_available() else 1e-5)
    assert all(block.is_fused != (name == "HiDream") for block in row["blocks"]) and row["blocks"]  # it routes tokens


@pytest.mark.parametrize(("name", "gains"), [("QwenImage", (4, 4, 4, 4, 2)), ("Krea2", (2, 1, 2, 4, 2))])
def test_a_network_with_a_reference_at_timestep_zero(name, gains, monkeypatch):
    tiny = fusion_sweep.TINY[name]
    references = [noise(*tiny.latent).to(blocks.DEVICE)]
    extras = {"ref_latents": references, "ref_latents_method": "index_timestep_zero"}
    monkeypatch.setitem(fusion_sweep.TINY, name, tiny._replace(extras=extras))
    row = fusion_sweep.sweep(name)
    assert row["error"] < (1e-2 if torch.cuda.is_available() else 1e-5)
    assert max(block.gains for block in row["blocks"]) == gains and all(block.is_fused for block in row["blocks"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="simulates a card; the server's tests use the real one")
@pytest.mark.parametrize("room", [1 << 40, 1 << 20])
def test_under_dynamic_vram_with_a_lora(room, monkeypatch, inference_mode):
    source = models.load("ltx", torch.float32)
    lora = models.lora(source)
    ours, theirs = (patching.patch(source, scheme="int8_weight", fuse_blocks=on) for on in (True, False))
    expected = models.sample(patching.with_lora(theirs, lora), "ltx")
    simulated_card.offload_to_card(monkeypatch)
    monkeypatch.setattr(simulated_card.PageTable, "room", room)
    model = patching.with_lora(simulated_card.paged(ours, monkeypatch), lora)
    try:
        assert models.relative_error(models.sample(model, "ltx"), expected) < 1e-4
        assert [block.gains for block in fused.account.blocks(model.model)] == [(2, 1, 3, 3, 2)] * 2
    finally:
        comfy.model_management.unload_all_models()


@pytest.mark.skipif(torch.cuda.is_available(), reason="simulates a card; test_patch_memory.py uses the real one")
def test_streamed_weights_are_fused_like_resident_ones(monkeypatch, inference_mode):
    """MiniMax adds its residuals by range. On a GPU, any difference shows in the bits."""
    model = patching.patch(models.load("minimax"), replay=False)
    expected = models.sample(model, "minimax")
    simulated_card.offload_to_card(monkeypatch)
    monkeypatch.setattr(simulated_card.PageTable, "room", 0)
    try:
        assert torch.equal(models.sample(simulated_card.paged(model, monkeypatch), "minimax"), expected)
    finally:
        comfy.model_management.unload_all_models()
    gains = [block.gains for block in fused.account.blocks(model.model) if block.name == "DiTBlock"]
    assert gains == [(2, 2, 6, 0, 0)] * 2
