"""What is wanted is what runs, whoever loads the model, and merging costs no more than it must."""

import copy
import gc
import weakref

import comfy.hooks
import comfy.lora_convert
import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_merging import ModelMergeSimple

from comfyui_w8a8.kernels.runtime.log import warn_once
from comfyui_w8a8.ops.schemes import dequantize
from support import files, models
from support.adapters import QKV, adapter, noise, response
from support.models import relative_error
from support.patching import flux, layers, loading_by_hand, patch, patch_report, sample, sample_with_hook, with_lora

pytestmark = pytest.mark.usefixtures("inference_mode")
folder = pytest.fixture(files.folder)


@pytest.mark.parametrize("instead_of", ["partially_load", "model_use_more_vram"])
def test_a_pack_that_loads_by_hand_gets_loras_merges_and_hooks(instead_of):
    model = patch(flux())
    styled = with_lora(with_lora(model, adapter("dora")), models.lora(model))

    def results():
        return torch.stack([sample(styled), sample_with_hook(styled, adapter("lokr", 1.0)), sample(model)])

    expected = results()
    with loading_by_hand(instead_of):
        assert torch.equal(results(), expected)


def test_a_patcher_that_is_given_another_class_applies_its_lora_once():
    model = patch(flux())
    styled = with_lora(with_lora(model, adapter("lokr")), models.lora(model))
    expected = sample(styled)
    sample(with_lora(model, adapter("lora")))
    styled.__class__ = ModelPatcher
    assert torch.equal(sample(styled), expected)


def test_a_hook_that_a_clone_took_out_is_put_back():
    model, hooks = patch(flux()), comfy.hooks.create_hook_lora(adapter("lora"), 1.0, 0.0)
    model.register_all_hook_patches(hooks, comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model))
    model.apply_hooks(hooks)
    model.clone().unpatch_hooks()
    model.apply_hooks(hooks)
    assert model.get_model_object(QKV).side is not None


@pytest.mark.parametrize("scheme", ["int8_convrot", "int4_weight", "fp8_dynamic"])
def test_a_merge_rounds_once_while_the_float_model_is_there_and_does_not_keep_it(scheme):
    def error(model):
        response(model)
        return relative_error(dequantize(model.get_model_object(QKV).quant).cpu(), wanted)

    source, change = flux(), adapter("diff", 0.05)
    exact = source.get_model_object(QKV).weight.float()
    wanted, patched = exact + change[f"{QKV}.diff"], patch(source.clone(), scheme=scheme)
    rounding = relative_error(dequantize(patched.get_model_object(QKV).quant), exact)
    other = with_lora(source, adapter("lora"))
    response(other)  # the float model now has another LoRA in its weights
    assert error(with_lora(patched, change)) < 1.05 * rounding
    comfy.model_management.unload_all_models()
    gone = weakref.ref(source.model)
    del source, other
    gc.collect()
    assert gone() is None
    assert 1.05 * rounding < error(with_lora(patched, change)) < 2.2 * rounding


def test_a_merge_of_two_quantized_models_is_the_quantized_merge():
    first, second = flux(torch.float32), flux(torch.float32, seed=1)
    exact = response(ModelMergeSimple().merge(first, second, 0.5)[0])
    ours = ModelMergeSimple().merge(patch(first, scheme="int4_weight"), patch(second, scheme="int4_weight"), 0.5)[0]
    rounding = relative_error(response(patch(first, scheme="int4_weight")), response(first))
    assert relative_error(response(ours), exact) < 1.1 * rounding


@pytest.mark.parametrize("options", [{"scheme": "int4_weight"}, {"backend": "sparse", "sparse_min_k": 0}])
def test_a_patch_that_changes_nothing_changes_no_bit(options, caplog):
    warn_once.cache_clear()
    styled = with_lora(patch(flux(), **options), adapter("lora"))
    model = patch(flux(), **options)
    unfit = {f"{QKV}.lora_down.weight": noise(4, 384, seed=1), f"{QKV}.lora_up.weight": noise(1152, 4, seed=2)}
    unfit_lokr = {f"{QKV}.lokr_w1": noise(4, 4, seed=1), f"{QKV}.lokr_w2": noise(9, 9, seed=2)}
    assert torch.equal(response(with_lora(styled, unfit)), response(styled))
    assert f"A LoRA does not fit {QKV}" in caplog.text
    for same in (with_lora(model, unfit_lokr), with_lora(model, {f"{QKV}.diff": torch.zeros(768, 256)})):
        assert torch.equal(response(same), response(model))
    ModelMergeSimple().merge(model, model, 0.3)[0].patch_model()
    assert not model.applied._unmerged


def scaled_fp8(seed=0):
    """A Flux with every linear layer in ComfyUI's scaled FP8, and the float weights that it stands for."""
    file, exact = models.state_dict("flux", seed=seed), {}
    for key, w in list(file.items()):
        exact[key] = w
        if w.dim() == 2:
            scale = w.float().abs().max() / 448
            codes = (w.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            config = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
            file |= {key: codes, f"{key}_scale": scale, key.removesuffix("weight") + "comfy_quant": config}
            exact[key] = (codes.float() * scale).bfloat16()
    return file, comfy.sd.load_diffusion_model_state_dict(exact)


def test_a_control_lora_widens_a_stored_layer_and_can_be_stacked_saved_and_removed(folder):
    def controlled(model):
        for seed in (1, 2):
            lora = {
                "img_in.lora_A.weight": noise(8, 128, seed=seed) / 16,
                "img_in.lora_B.weight": noise(256, 8, seed=3),
            }
            model = with_lora(model, comfy.lora_convert.convert_lora_bfl_control(lora), 0.1)
        return model

    file, exact = scaled_fp8()
    model = folder.load(folder.write(file))[0]
    plain, wide = sample(model), controlled(model)
    assert "diffusion_model.img_in" in layers(model)
    result = sample(wide)
    assert relative_error(result, sample(controlled(exact))) < 0.05 < relative_error(plain, result) / 2
    assert wide.model_size() == pytest.approx(model.model_size() + 256 * 64, abs=16)
    assert torch.equal(sample(model), plain)
    assert comfy.utils.load_torch_file(str(folder.save(wide)))["model.diffusion_model.img_in.weight"].shape[1] == 128


def test_models_that_keep_some_of_comfyuis_fp8_layers_can_be_merged_and_hooked():
    (first, first_exact), (second, second_exact) = scaled_fp8(), scaled_fp8(1)
    first, second = (patch(comfy.sd.load_diffusion_model_state_dict(file)) for file in (first, second))
    exact = sample(ModelMergeSimple().merge(first_exact, second_exact, 0.5)[0])
    assert relative_error(sample(ModelMergeSimple().merge(first, second, 0.5)[0]), exact) < 0.05
    hook = adapter("lora", 1.0) | {"diffusion_model.double_blocks.0.img_attn.proj.diff_b": torch.ones(256)}
    assert relative_error(sample_with_hook(first, hook), sample_with_hook(first_exact, hook)) < 0.08


def test_a_deep_copy_computes_the_same_and_is_its_own():
    model = patch(flux())
    styled = with_lora(with_lora(model, adapter("dora")), models.lora(model))
    plain, expected = sample(model), sample(styled)
    loaded_copy, x = copy.deepcopy(styled.get_model_object(QKV)), torch.ones(2, 256, device=model.load_device)
    loaded_result = styled.get_model_object(QKV)(x.to(loaded_copy.dtype))
    comfy.model_management.unload_all_models()
    assert torch.equal(loaded_copy(x.to(loaded_copy.dtype)), loaded_result)
    for source, result in ((model, plain), (styled, expected), (with_lora(model, models.lora(model)), None)):
        result = sample(source) if result is None else result
        comfy.model_management.unload_all_models()
        clone = source.clone()
        clone.add_object_patch("diffusion_model", copy.deepcopy(model.model.diffusion_model))
        if source is not model:  # ComfyUI would take the copy to be loaded as well
            sample(model)
        assert torch.equal(sample(clone), result)
    assert torch.equal(sample(model), plain)


def test_a_lora_before_the_node_has_the_layers_quantized_once_while_nothing_else_changes():
    def codes(strength, **options):
        patched, report = patch_report(with_lora(source, adapter("lora"), strength), fuse_blocks=False, **options)
        return patched.get_model_object(QKV).quant.codes, report, sample(patched)

    source = flux()
    first, second = codes(1.0), codes(0.5)
    assert (second[0] is first[0], second[1]) == (True, first[1])
    assert torch.equal(second[2], sample(with_lora(patch(flux(), fuse_blocks=False), adapter("lora"), 0.5)))
    plain = codes(0.5, scheme="int8_row")[0]
    assert not torch.equal(plain, first[0])
    source.get_model_object(QKV).weight.neg_()
    edited = codes(0.5, scheme="int8_row")[0]
    assert torch.equal(edited, -plain)
    kept = weakref.ref(edited)
    comfy.model_management.unload_all_models()
    source = edited = None
    gc.collect()
    assert kept() is None
