"""LoRAs of every kind on a quantized model, through ComfyUI's stock loaders."""

import comfy.hooks
import comfy.model_management
import comfy.sample
import comfy.sd
import pytest
import safetensors.torch
import torch
from comfy_extras.nodes_lora_extract import LORAType, calc_lora_model
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSubtract

from comfyui_w8a8.nodes.host.lora import state as applied
from comfyui_w8a8.nodes.host.lora.merging import baked_weight
from comfyui_w8a8.ops.schemes import dequantize
from support import models
from support.adapters import QKV, adapter, noise, response
from support.patching import (
    flux,
    gain,
    kernel_calls,
    layers,
    patch,
    replaced,
    sample,
    sample_with_hook,
    vram_budget,
    with_lora,
)

pytestmark = pytest.mark.usefixtures("inference_mode")


def counting_merges(merges):
    return replaced(applied, "merge", lambda merge: lambda *args: merges.append(args[2]) or merge(*args))


def test_a_lora_before_or_after_the_node_matches_float():
    model = flux()
    lora = models.lora(model, strength=0.5)
    reference = sample(with_lora(model, lora))
    after, before = sample(with_lora(patch(model), lora)), sample(patch(with_lora(model, lora)))
    assert torch.equal(after, before)
    assert models.relative_error(after, reference) < 0.025 < models.relative_error(sample(model), reference) / 4


def test_stacked_sliced_and_scaled_loras_sum_to_what_comfyui_would_merge():
    sliced = {}
    for seed, part in enumerate(("to_q", "to_v")):
        name = f"transformer.transformer_blocks.0.attn.{part}"
        sliced[f"{name}.lora_A.weight"] = noise(3, 256, seed=seed, size=0.1)
        sliced[f"{name}.lora_B.weight"] = noise(256, 3, seed=seed + 5, size=0.1)
        sliced[f"{name}.alpha"] = torch.tensor(1.5)

    def stack(model):
        model = with_lora(with_lora(model, adapter("lora"), -0.7), sliced, 1.3)
        factors = (noise(768, 2, seed=7), noise(2, 64, seed=8, size=0.1), None, None, None, None)
        model.add_patches({(f"{QKV}.weight", (1, 128, 64)): comfy.weight_adapter.LoRAAdapter(set(), factors)}, 0.5)
        return model

    patched = stack(patch(flux(torch.float32)))
    response(patched)
    side = patched.get_model_object(QKV).side
    delta = comfy.lora.calculate_weight(patched.patches[f"{QKV}.weight"], torch.zeros(768, 256), "")
    assert len(patched.patches[f"{QKV}.weight"]) == 4
    assert not patched.applied.merged
    torch.testing.assert_close((side.up @ side.down).cpu(), delta, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["lora", "lokr", "diff"])
def test_a_change_far_below_one_rounding_step_keeps_its_effect(kind):
    model, lora = flux(torch.float32), adapter(kind, size=0.002)
    lora.pop(f"{QKV}.diff_b", None)
    patched = patch(model)
    true_change = response(with_lora(model, adapter(kind) | {f"{QKV}.diff_b": torch.zeros(768)})) - response(model)
    change = response(with_lora(patched, lora)) - response(patched)
    assert gain(change, true_change * 0.002 / 0.3) == pytest.approx(1, abs=0.1 if kind != "lora" else 0.01)


def test_changing_or_removing_a_lora_touches_no_weight():
    patched = patch(flux())
    lora, plain = models.lora(patched), sample(patched)
    weights = [layer.weight for layer in layers(patched).values()]
    loads = []
    with replaced(type(patched), "load", lambda load: lambda *args, **kwargs: loads.append(1) or load(*args, **kwargs)):
        strong, weak = sample(with_lora(patched, lora)), sample(with_lora(patched, lora, 0.5))
        assert torch.equal(sample(patched), plain)
    assert not loads
    assert all(layer.weight is weight for layer, weight in zip(layers(patched).values(), weights, strict=True))
    assert gain(weak - plain, strong - plain) == pytest.approx(0.5, abs=0.1)
    comfy.model_management.unload_all_models()
    assert torch.equal(sample(with_lora(patched, lora, 0.5)), weak)


@pytest.mark.parametrize("kind", ["dora", "loha", "lokr", "oft", "diff"])
def test_other_adapters_are_merged_and_can_be_taken_out(kind):
    model = flux()
    patched = patch(model)
    plain, reference = response(patched), response(with_lora(model, adapter(kind)))
    assert models.relative_error(plain, reference) > 0.1
    assert models.relative_error(response(with_lora(patched, adapter(kind))), reference) < 0.025
    assert torch.equal(response(patched), plain)


@pytest.mark.parametrize("order", [("lora", "dora"), ("dora", "lora")])
def test_mixed_adapters_keep_their_order(order):
    def stack(model):
        return with_lora(with_lora(model, adapter(order[0], 1.0)), adapter(order[1], 1.0))

    patched = stack(patch(flux()))
    assert models.relative_error(response(patched), response(stack(flux()))) < 0.025
    assert (patched.get_model_object(QKV).side is not None) == (order[1] == "lora")


def test_an_offloaded_layer_is_merged_once_and_stays_on_the_kernels():
    patched = with_lora(patch(flux()), adapter("dora"))
    resident, merges = sample(patched, steps=4), []
    with vram_budget(0), counting_merges(merges), kernel_calls() as calls:
        assert torch.equal(sample(patched, steps=4), resident)
    assert patched.loaded_size() < patched.model_size() / 10
    assert merges == [f"{QKV}.weight"]
    assert calls[QKV] == 4


def test_a_lora_that_ruins_a_layer_names_it():
    patched = patch(flux())
    plain = sample(patched)
    with pytest.raises(ValueError, match=f"{QKV}.*NaN"):
        sample(with_lora(patched, adapter("diff", size=float("nan"))))
    assert torch.equal(sample(patched), plain)


@pytest.mark.parametrize("quantized", ["first", "second", "both"])
def test_model_merges(quantized):
    def merged(a, b):
        result = ModelMergeSimple().merge(a, b, 0.7)[0]
        return response(result)

    first, second = flux(), with_lora(flux(seed=1), adapter("dora"))
    reference = merged(first, second)
    if quantized != "second":
        first = patch(first)
    if quantized != "first":
        second = patch(second)
        response(second)  # its DoRA is in its weights now, and must not be counted twice
    assert models.relative_error(merged(first, second), reference) < 0.025


@pytest.mark.parametrize("options", [{"scheme": "int4_weight"}, {"backend": "sparse", "sparse_min_k": 0}])
def test_a_patch_that_is_switched_off_rounds_nothing(options):
    patched = patch(flux(), **options)
    plain = response(patched)
    for model in (ModelMergeSimple().merge(patched, flux(seed=1), 1.0)[0], with_lora(patched, adapter("loha"), 0.0)):
        assert torch.equal(response(model), plain)
        assert model.model_size() == patched.model_size()
    patched.add_patches({f"{QKV}.weight": ("set", (noise(768, 256, seed=1),))}, 0.0)
    assert models.relative_error(response(patched), plain) > 1


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_an_extracted_difference_counts_each_patch_once(budget):
    def extracted(model):
        difference = ModelSubtract().merge(with_lora(model, adapter("lora")), flux(seed=1), 1.0)[0]
        with vram_budget(budget):
            tensors = calc_lora_model(difference, 4, "diffusion_model.", "diffusion_model.", {}, LORAType.FULL_DIFF)
        return safetensors.torch.load(safetensors.torch.save(tensors))[f"{QKV}.diff"]

    assert models.relative_error(extracted(patch(flux())), extracted(flux())) < 0.02


def test_a_node_that_patches_weights_itself_does_not_double_a_lora():
    styled = with_lora(patch(flux()), adapter("lora"))
    expected = response(styled)
    styled.patch_weight_to_device(f"{QKV}.weight", styled.load_device)
    assert torch.equal(response(styled), expected)


def test_a_model_merge_gets_only_weights_and_none_on_the_load_device():
    patched = patch(flux(), scheme="int4_weight")
    response(patched)
    second = patched.clone()
    second.offload_device = torch.device("meta")  # differs from the load device on a CPU too
    offered = second.get_key_patches("diffusion_model.")
    assert offered.keys() == flux().get_key_patches("diffusion_model.").keys()
    assert all(offered[f"{name}.weight"][0][0].is_meta for name in layers(patched))


def test_baking_gives_the_same_weight_loaded_or_not():
    patched = patch(flux())
    stored = patched.get_model_object(QKV).quant.codes.clone()
    styled = with_lora(with_lora(patched, adapter("dora")), adapter("lora"))
    before = baked_weight(styled, QKV)
    response(styled)
    assert torch.equal(baked_weight(styled, QKV).codes, before.codes)
    assert torch.equal(baked_weight(patched, QKV).codes.cpu(), stored)
    with_side = styled.get_model_object(QKV).weight.dequantize()
    assert models.relative_error(dequantize(before).cpu(), with_side.cpu()) < 0.025


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_scheduled_hooks_match_float_and_leave_nothing_behind(kind):
    model = with_lora(flux(), models.lora(flux()))
    patched, hook, merges = patch(model), adapter(kind, 1.5), []
    plain = sample(patched, steps=4, cfg=1.5)
    true_change = sample_with_hook(model, hook) - sample(model, steps=4, cfg=1.5)
    with counting_merges(merges):
        change = sample_with_hook(patched, hook) - plain
    assert gain(change, true_change) == pytest.approx(1, abs=0.1)
    assert len(merges) == (2 if kind == "dora" else 0)
    assert torch.equal(sample(patched, steps=4, cfg=1.5), plain)


@pytest.mark.parametrize("family", ["flux", "minimax"])
def test_bypass_loras_work_before_and_after_the_node(family):
    def bypass(model):
        return comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0)[0]

    model = models.load(family)
    lora, patched = models.lora(model, strength=0.5), patch(model)
    plain, reference = models.sample(patched, family), models.sample(with_lora(model, lora), family)
    loaded = bypass(model)
    models.sample(loaded, family)
    for candidate in (bypass(patched), patch(loaded)):
        assert models.relative_error(models.sample(candidate, family), reference) < 0.03
    assert models.relative_error(plain, reference) > 0.1
    assert torch.equal(models.sample(patched, family), plain)


def test_bypass_loras_that_later_comfyui_lists_by_key_are_carried_over(monkeypatch):
    added, stored = [], [(comfy.weight_adapter.LoRAAdapter(set(), ()), 0.5, (0, 256 * part, 256)) for part in (0, 2)]
    manager = comfy.weight_adapter.BypassInjectionManager()
    model = flux()
    model.set_injections("bypass_lora", manager.create_injections(model.model))
    manager.adapters[QKV] = stored
    monkeypatch.setattr(type(manager), "add_adapter", lambda _, key, adapter, *rest: added.append((key, *rest)))
    patch(model)
    assert added == [(QKV, *entry[1:]) for entry in stored]
