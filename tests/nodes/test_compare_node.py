import math

import comfy.sd
import pytest
import torch
from comfy.samplers import KSAMPLER, sampler_object
from comfy_extras.nodes_custom_sampler import Noise_RandomNoise, SamplerCustom

from comfyui_w8a8.nodes.compare import W8A8Compare
from comfyui_w8a8.nodes.comparison.result import Comparison, Sample
from comfyui_w8a8.nodes.comparison.sheet import draw
from comfyui_w8a8.nodes.host import comparing
from comfyui_w8a8.nodes.host.sampling import Sampling
from support import models
from support.patching import flux, layers, patch, sample, vram_budget, with_lora
from support.sampler_nodes import sampler_settings

pytestmark = pytest.mark.usefixtures("inference_mode")


def compare(reference, candidate, vae=None, **changes):
    return comparing.compare(reference, candidate, Sampling(**sampler_settings(**changes)), vae)


def first_channels_vae():
    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, dtype=torch.float32)
    vae.first_stage_model.decode = lambda latent: latent[:, :3] / 8
    return vae


def test_the_figures_are_those_of_two_plain_samplings():
    model, vae = flux(), first_channels_vae()
    quantized = patch(model)
    result = compare(model, quantized, vae)
    latents = [sample(model), sample(quantized)]
    inner = [model.model.process_latent_in(latent) for latent in latents]
    assert result.latent_snr == pytest.approx(-20 * math.log10(models.relative_error(inner[1], inner[0])), abs=0.01)
    squared = float((vae.decode(latents[0]) - vae.decode(latents[1])).square().mean())
    assert result.psnr == pytest.approx(-10 * math.log10(squared), abs=0.01)
    assert (result.reference.weight_bytes, result.candidate.weight_bytes) == (
        model.model_size(),
        quantized.model_size(),
    )
    assert f"Latent SNR {result.latent_snr:.1f} dB, PSNR {result.psnr:.1f} dB" in str(result)


@pytest.mark.parametrize("budget", [1 << 40, 1 << 20])
def test_the_chart_singles_out_the_damaged_layer_and_counts_loras_on_both_sides(budget):
    model = flux()
    model = with_lora(model, models.lora(model))
    candidate = patch(model, overrides="single_blocks.1.linear1 = int4_weight")
    with vram_budget(budget):
        result = compare(model, candidate)
    worst, second = result.worst_layers[:2]
    assert (worst.name, worst.kind) == ("single_blocks.1.linear1", "int4_weight")
    assert worst.error > 0.05 > 0.02 > second.error > 0.005
    assert {f"diffusion_model.{layer.name}" for layer in result.layers} == set(layers(candidate))
    assert ("offloaded" in str(result)) == (budget < 1 << 40)


def test_a_lora_on_one_side_only_shows_as_error():
    model = flux()
    result = compare(model, with_lora(model, models.lora(model)))
    assert {layer.kind for layer in result.layers} == {"not W8A8"}
    assert result.worst_layers[0].error > 0.1


@pytest.mark.parametrize("scheduler", ["karras", "normal", "linear_quadratic"])
def test_layers_are_compared_in_the_middle_of_any_schedule(scheduler):
    model, times = flux(), []
    model.model.diffusion_model.register_forward_pre_hook(lambda _, args: times.append(float(args[1][0])))
    comparing._record_layers(model, Sampling(**sampler_settings(scheduler=scheduler)))
    assert times[-1] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("side", [0, 1])
def test_the_chart_is_the_same_if_another_pack_compiled_one_side(side):
    model = flux()
    pair = [model, patch(model)]
    expected = compare(*pair).layers
    pair[side].add_object_patch("diffusion_model", torch.compile(pair[side].model.diffusion_model, backend="eager"))
    with torch.compiler.set_stance("force_eager"):
        assert compare(*pair).layers == expected


@pytest.mark.parametrize("prepare", [lambda model: model, patch], ids=["float", "quantized"])
def test_a_model_against_itself(prepare):
    model = prepare(flux(dtype=torch.float32))
    result = compare(model, model)
    assert "The results are identical" in str(result)
    assert not result.layers
    assert draw(result).isfinite().all()


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_loading_and_warm_up_are_not_timed(monkeypatch, steps):
    model, clock = flux(), [0.0]
    costs = iter([500.0] + [2.0] * 9)

    def slow_call(*_):
        clock[0] += next(costs)

    def slow_load(_):
        clock[0] += 1000

    monkeypatch.setattr(comparing.time, "perf_counter", lambda: clock[0])
    model.model.diffusion_model.register_forward_pre_hook(slow_call)
    model.add_callback("on_pre_run", slow_load)
    _, (step_seconds, *_) = comparing._timed(model, Sampling(**sampler_settings(steps=steps)))
    assert step_seconds == 2


def test_the_sheet_holds_both_results_and_their_difference():
    model = flux()
    result = compare(model, patch(model, backend="sparse", sparse_min_k=0), first_channels_vae())
    sheet = draw(result)[0]
    reference, candidate, difference = (sheet[86:598:32, left : left + 512 : 32] for left in (24, 560, 1096))
    assert torch.allclose(reference, result.reference.pictures[0], atol=0.003)
    assert torch.allclose(candidate, result.candidate.pictures[0], atol=0.003)
    true = (result.candidate.pictures[0] - result.reference.pictures[0]).abs()
    assert torch.corrcoef(torch.stack([difference.flatten(), true.flatten()]))[0, 1] > 0.99
    assert sheet[700:].std() > 0.1


@pytest.mark.parametrize("family", ["flux2", "wan", "hunyuan3d", "minimax", "ltx"])
def test_any_kind_of_latent_gives_one_picture_without_a_vae(family):
    model = models.load(family)
    image, text = W8A8Compare.execute(model, patch(model), **sampler_settings(family)).result
    assert (image.shape[0], image.shape[3], image.dtype) == (1, 3, torch.float32)
    assert 0 <= image.min() < image.max() <= 1
    assert "preview PSNR" in text
    assert "int8_convrot" in text


def test_a_broken_candidate_is_called_broken():
    broken = flux()
    broken.model.diffusion_model.single_blocks[0].linear2.weight[0, 0] = math.nan
    image, text = W8A8Compare.execute(flux(), broken, **sampler_settings()).result
    assert text.startswith("Warning: the candidate gave NaN")
    assert "single_blocks.0.linear2" in text
    assert image.isfinite().all()


def test_models_of_different_kinds_are_refused():
    with pytest.raises(ValueError, match=r"different kinds of latent \(Flux and Wan21\)"):
        compare(flux(), models.load("wan"))


def test_a_custom_sampler_replaces_the_widgets():
    model = flux()
    sigmas, sampler, noise = torch.tensor([1.0, 0.7, 0.2, 0.0]), sampler_object("heun"), Noise_RandomNoise(7)
    settings = sampler_settings(cfg=2.0, seed=1, sigmas=sigmas, sampler=sampler, noise=noise)
    prompts = settings["positive"], settings["negative"]
    expected = SamplerCustom.execute(model, True, 7, 2.0, *prompts, sampler, sigmas, settings["latent_image"]).result[0]
    assert torch.equal(Sampling(**settings).run(model), expected["samples"])


@pytest.mark.parametrize("family", ["wan", "minimax"])
def test_an_expert_is_compared_on_its_own_sigmas_without_the_noise_that_is_left(family):
    model, sigmas, sampler = models.load(family), torch.tensor([1.0, 0.95, 0.9, 0.875]), sampler_object("euler")
    settings, seen = sampler_settings(family, sigmas=sigmas), []
    inputs = settings["positive"], settings["negative"], sampler, sigmas, settings["latent_image"]
    expected = SamplerCustom.execute(model, True, 0, 1.0, *inputs).result[1]["samples"]
    assert torch.equal(Sampling(**settings).run(model).unbind()[0], expected.unbind()[0])

    model.set_model_unet_function_wrapper(
        lambda run, call: seen.append(float(call["timestep"][0])) or run(call["input"], call["timestep"], **call["c"])
    )
    result = comparing.compare(model, patch(model), Sampling(**settings))
    assert min(seen) == pytest.approx(0.9) and result.layers
    assert "estimates of the finished result" in str(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 1, "sampler_name": "dpm_adaptive"}, "dpm_adaptive made no step"),
        ({"sampler": KSAMPLER(lambda model, x, *_, **__: x)}, "that is wired in made no step"),
        ({"sigmas": torch.ones(1)}, "sigmas holds no step"),
    ],
)
def test_a_sampler_that_never_calls_the_model_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        compare(flux(), flux(), **changes)


def video(scale):
    return Sample(
        torch.ones(8) * scale, torch.linspace(0, 0.5, 9).view(9, 1, 1, 1).expand(9, 8, 8, 3) * scale, 1, 1, 0, None
    )


@pytest.mark.parametrize(
    ("error", "words"), [(0.05, "very close"), (0.1, "close"), (0.3, "different"), (0.5, "far apart")]
)
def test_closeness_is_said_first_and_in_words(error, words):
    assert str(Comparison(video(1), video(1 + error), [], True)).startswith(f"The results are {words}: ")


def test_a_video_shows_frames_from_first_to_last_and_names_its_worst():
    result = Comparison(video(1), video(1.5), [], True)
    centres = draw(result)[0, 214:598:256, 152:536:256, 0]
    assert centres.flatten().tolist() == pytest.approx([0, 3 / 16, 5 / 16, 8 / 16], abs=0.003)
    assert "Picture 9 of 9 differs most: PSNR 12.0 dB" in str(result)
