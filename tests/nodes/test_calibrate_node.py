import comfy.model_management
import comfy.utils
import pytest
import torch
from comfy.samplers import sampler_object
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_custom_sampler import Noise_RandomNoise
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode
from test_patch_clip import PROMPT, encode, random_encoder
from test_patch_inputs import plain_fp8, scaled_fp8

from comfyui_w8a8.nodes.calibrate import W8A8Calibrate, W8A8CalibrateCLIP
from comfyui_w8a8.nodes.host.sampling import Sampling
from comfyui_w8a8.nodes.patch_clip import W8A8PatchCLIP
from support import models
from support.patching import flux, layers, patch, patch_report, sample, vram_budget, with_lora
from support.sampler_nodes import sampler_settings

pytestmark = pytest.mark.usefixtures("inference_mode")
SPARSE = {"backend": "sparse", "sparse_min_k": 0}


def calibrated(model, family="flux", **changes):
    return W8A8Calibrate.execute(model, **sampler_settings(family, **changes)).result[0]


@pytest.fixture(scope="module")
def stats():
    with torch.inference_mode():
        return calibrated(flux(), steps=8, seed=5)


def test_it_samples_as_ksampler_does():
    assert torch.equal(Sampling(**sampler_settings(cfg=2.0, seed=3)).run(flux()).cpu(), sample(flux(), cfg=2.0, seed=3))


@pytest.mark.parametrize("family", ["flux2", "wan", "hunyuan3d", "minimax", "ltx"])
def test_every_quantized_layer_is_reached_and_probed_and_the_model_is_unchanged(family):
    model = models.load(family)
    before = models.sample(model, family)
    stats = calibrated(model, family, probes=1)
    assert torch.equal(models.sample(model, family), before)
    quantized = layers(patch(model, calibration=stats))
    found = [stats.layer(name, layer.out_features, layer.in_features) for name, layer in quantized.items()]
    assert found
    assert all(layer.rows for layer in found)
    assert sum(bool(layer.sensitivity) for layer in found) >= 0.7 * len(found)  # text refiners run before sampling


def test_rows_come_from_every_step_and_none_from_the_probes(stats):
    image = stats.layers["double_blocks.0.img_mlp.0"]
    assert (image.calls, image.tokens) == (8, 8 * 64)


def test_calibrated_pruning_beats_magnitude_with_a_lora_and_offloaded(stats):
    model = flux()
    lora = models.lora(model)
    reference = sample(with_lora(model, lora))
    plain, plain_report = patch_report(model, **SPARSE)
    better, report = patch_report(model, calibration=stats, **SPARSE)
    assert "The picture will suffer. Measured weight error: 36%" in plain_report
    assert "with the calibration" in report
    result = sample(with_lora(better, lora))
    assert models.relative_error(result, reference) < 0.8 * models.relative_error(
        sample(with_lora(plain, lora)), reference
    )
    with vram_budget(better.model_size() // 3):
        assert torch.equal(sample(with_lora(better, lora)), result)


def test_a_quality_target_moves_layers_and_gains(stats):
    model = flux()
    moved, report = patch_report(model, calibration=stats, scheme="int4_weight", quality_target=32)
    assert "moved for quality_target" in report
    errors = [models.relative_error(sample(m), sample(model)) for m in (moved, patch(model, scheme="int4_weight"))]
    assert errors[0] < 0.6 * errors[1]


def test_chained_nodes_add_up_also_with_a_lora_in_between(stats):
    model = flux()
    both = calibrated(with_lora(model, models.lora(model)), calibration=stats, probes=0)
    assert both.layers["single_blocks.0.linear1"].calls == 10


@pytest.mark.parametrize("load", [scaled_fp8, plain_fp8])
def test_an_fp8_model_is_calibrated_and_known_by_its_weights(load):
    stats = calibrated(load(), probes=0)
    assert "error compensation" in patch_report(load(), calibration=stats, exclude="single_blocks.*")[1]
    with pytest.raises(ValueError, match="has other weights"):
        patch(flux(seed=1), calibration=stats)


def refuse(graph, example_inputs):
    raise AssertionError("compiled")


def test_a_compiled_model_is_calibrated_without_compiling():
    model = flux()
    set_torch_compile_wrapper(model, refuse)
    assert calibrated(model, probes=0).layers["single_blocks.0.linear1"].calls == 2


@pytest.mark.parametrize("calibrate_the_clone", [False, True])
def test_a_loaded_clone_that_another_pack_compiled_changes_nothing(calibrate_the_clone):
    model = flux()
    clone = model.clone()
    clone.add_object_patch("diffusion_model", torch.compile(model.model.diffusion_model, backend=refuse))
    comfy.model_management.load_models_gpu([clone])
    stats = calibrated(clone if calibrate_the_clone else model, probes=1)
    assert (stats.model, stats.has_sensitivity) == ("Flux", True)
    assert "error compensation" in patch_report(model, calibration=stats)[1]


@pytest.mark.parametrize("node", [EasyCacheNode, LazyCacheNode])
def test_a_step_cache_hides_neither_steps_nor_sensitivity(node):
    cached = node.execute(flux(), 3.0, 0.0, 1.0, False).result[0]
    stats = calibrated(cached, steps=6, probes=1)
    assert (stats.layers["single_blocks.0.linear1"].calls, stats.has_sensitivity) == (6, True)
    assert not torch.equal(sample(cached, steps=6), sample(flux(), steps=6))  # it still has its cache


def test_another_model_and_a_patched_model_are_refused(stats):
    with pytest.raises(ValueError, match=r"different model \(Flux\): its layer .*double_blocks\.0.* has other weights"):
        patch(flux(seed=1), calibration=stats)
    with pytest.raises(ValueError, match=r"different model \(Flux\): it has no layer"):
        patch(models.load("wan"), calibration=stats)
    with pytest.raises(ValueError, match="Calibrate the float model"):
        calibrated(patch(flux()))


def test_the_probes_show_progress_and_can_be_cancelled(monkeypatch):
    model, totals = flux(), []
    before = sample(model)

    class CancellingBar(comfy.utils.ProgressBar):
        def update(self, value):
            totals.append(self.total)
            comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "ProgressBar", CancellingBar)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        calibrated(model)
    assert totals[0] > 10
    assert not any(module._forward_pre_hooks for module in model.model.modules())
    assert torch.equal(sample(model), before)


def test_sigmas_set_the_steps_and_the_call_that_is_probed():
    stats = calibrated(flux(), steps=20, sigmas=torch.tensor([1.0, 0.9, 0.8]), probes=1)
    assert stats.layers["double_blocks.0.img_mlp.0"].calls == 2 and stats.has_sensitivity


def test_a_sampler_and_noise_replace_the_widgets():
    model, name = flux(), "double_blocks.0.img_mlp.0"
    wired = calibrated(model, seed=1, sampler=sampler_object("heun"), noise=Noise_RandomNoise(7), probes=0)
    typed, other = (calibrated(model, seed=seed, sampler_name="heun", probes=0) for seed in (7, 1))
    assert wired.layers[name].calls == typed.layers[name].calls > calibrated(model, probes=0).layers[name].calls
    assert wired.layers[name].peak == typed.layers[name].peak != other.layers[name].peak


@pytest.mark.parametrize("kind", ["clip", "qwen"])
def test_a_text_encoder_is_calibrated_and_then_prunes_better(kind):
    clip = random_encoder(kind)
    exact = encode(clip)
    stats, text = W8A8CalibrateCLIP.execute(clip, f"{PROMPT}\r\n\n a lighthouse at dusk\n", probes=1).result
    assert "of TextEncoder" in text and stats.has_sensitivity
    assert max(layer.calls for layer in stats.layers.values()) == 2
    plain, better = (W8A8PatchCLIP.execute(clip, calibration=each, **SPARSE).result[0] for each in (None, stats))
    assert models.relative_error(encode(better), exact) < 0.8 * models.relative_error(encode(plain), exact)
    assert torch.equal(encode(clip), exact)
    with pytest.raises(ValueError, match="prompts is empty"):
        W8A8CalibrateCLIP.execute(clip, " \n")
