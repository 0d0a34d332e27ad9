"""Every node, through the real server's HTTP interface."""

import io
import shutil

import pytest
import safetensors.torch
import torch
from PIL import Image

from support import models
from support.graph import output
from support.models import relative_error
from support.server import WorkflowError

INT8_ERROR = 0.03  # of a two-step latent against float; 0.003 to 0.01 is usual


def with_lora(bench, model):
    return bench.add("LoraLoaderModelOnly", model=model, lora_name="style.safetensors", strength_model=1.0)


def test_patch_is_close_to_float_and_leaves_its_input_alone(bench):
    original = bench.load()
    bench.latents(bench.sample(original))  # on a GPU, stock ComfyUI's first run differs a little from every later one
    (before,) = bench.latents(bench.sample(original))
    patched = bench.add("W8A8Patch", model=original)
    report = bench.add("PreviewAny", source=output(patched, 1))
    (quantized,) = bench.latents(bench.sample(patched))
    shown, returned = bench.text(patched), bench.text(report)
    (after,) = bench.latents(bench.sample(original))

    assert 0 < relative_error(quantized, before) < INT8_ERROR
    assert torch.equal(after, before)
    assert "int8_convrot" in shown and returned == shown


def test_attention_is_close_to_float_and_a_seed_repeats(bench):
    original = bench.load()
    ours = bench.add("W8A8Attention", model=bench.add("W8A8Patch", model=original), exact_blocks="single_blocks.1")
    plain, first, second = bench.latents(*(bench.sample(model) for model in (original, ours, ours)))

    assert 0 < relative_error(first, plain) < INT8_ERROR and torch.equal(second, first)
    assert "Exact blocks: single_blocks.1." in bench.text(ours)


@pytest.mark.gpu
def test_on_a_gpu_the_default_is_our_kernels_under_dynamic_vram(bench):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an NVIDIA card from Ampere on")
    patched = bench.add("W8A8Patch", model=bench.load())
    bench.latents(bench.sample(patched, seed=1))

    assert " on tc" in bench.text(patched) and "Warning" not in bench.text(patched)
    assert "prepared for dynamic VRAM loading" in bench.server.log


@pytest.mark.parametrize("backend", ["tc", "int_mm", "dequant", "bnb"])
def test_every_dense_backend_samples(bench, backend):
    if backend == "bnb":
        pytest.importorskip("bitsandbytes")
    original = bench.load()
    patched = bench.add("W8A8Patch", model=original, backend=backend)

    quantized, expected = bench.latents(bench.sample(patched), bench.sample(original))

    assert 0 < relative_error(quantized, expected) < INT8_ERROR
    report = bench.text(patched)
    assert f" on {backend}" in report or report.startswith("Warning: Fell back")


def test_every_scheme_in_the_menu_samples(bench):
    original = bench.load()
    calibration = bench.add("W8A8Calibrate", model=original, **bench.sampling(probes=0))
    schemes = bench.definitions["W8A8Patch"]["input"]["optional"]["scheme"][1]["options"]
    patched = {
        name: bench.add(
            "W8A8Patch", model=original, scheme=name, **({"calibration": calibration} if "static" in name else {})
        )
        for name in schemes
    }

    expected, *results = bench.latents(bench.sample(original), *map(bench.sample, patched.values()))

    for name, result in zip(schemes, results, strict=True):
        assert 0 < relative_error(result, expected) < (INT8_ERROR if name.startswith("int8") else 0.15), name
        assert name in bench.text(patched[name])


def test_lora_before_or_after_the_patch(bench):
    original = bench.load()
    branches = (
        original,
        with_lora(bench, original),
        bench.add("W8A8Patch", model=with_lora(bench, original)),
        with_lora(bench, bench.add("W8A8Patch", model=original)),
    )

    plain, expected, before, after = bench.latents(*map(bench.sample, branches))

    assert relative_error(plain, expected) > 3 * INT8_ERROR
    assert 0 < relative_error(before, expected) < INT8_ERROR
    assert torch.equal(before, after)


def test_result_survives_unloading(bench):
    patched = with_lora(bench, bench.add("W8A8Patch", model=bench.load()))
    (first,) = bench.latents(bench.sample(patched))

    bench.server.request("/free", {"unload_models": True})
    (again,) = bench.latents(bench.sample(patched))

    assert torch.equal(again, first)


def test_loader_gives_what_the_patch_gives(bench):
    loaded = bench.add("W8A8Loader", unet_name="flux.safetensors")
    patched = bench.add("W8A8Patch", model=bench.load())

    from_loader, from_patch, expected = bench.latents(*map(bench.sample, (loaded, patched, bench.load())))

    # On a CPU the stock loader widens the other layers to fp32, so the two need not agree to the bit.
    assert relative_error(from_loader, from_patch) < INT8_ERROR
    assert 0 < relative_error(from_loader, expected) < INT8_ERROR
    assert "int8_convrot" in bench.text(loaded)


def test_saved_file_holds_the_lora_and_opens_in_both_loaders(bench):
    source = with_lora(bench, bench.add("W8A8Patch", model=bench.load()))
    bench.add("W8A8Save", model=source, filename_prefix="saved/with lora")
    (expected,) = bench.latents(bench.sample(source))
    (file,) = (bench.server.folder / "output" / "saved").iterdir()
    shutil.copy(file, bench.server.model_path("diffusion_models", "saved.safetensors"))

    ours = bench.add("W8A8Loader", unet_name="saved.safetensors")
    results = bench.latents(bench.sample(ours), bench.sample(bench.load("saved")))

    assert file.name.startswith("with lora") and file.suffix == ".safetensors"
    assert safetensors.torch.load_file(file)["model.diffusion_model.single_blocks.0.linear1.weight"].dtype == torch.int8
    assert max(relative_error(result, expected) for result in results) < INT8_ERROR


def test_patch_clip_changes_the_conditioning_a_little(bench):
    model, clip = bench.load("flux_for_clip"), bench.add("StandInCLIP")
    patched = bench.add("W8A8PatchCLIP", clip=clip)
    prompts = [bench.add("CLIPTextEncode", clip=each, text="a red house") for each in (patched, clip)]

    quantized, expected = bench.latents(*(bench.sample(model, conditioning=prompt) for prompt in prompts))

    assert 0 < relative_error(quantized, expected) < INT8_ERROR
    assert "int8_convrot" in bench.text(patched)


def test_calibration_makes_pruning_less_harmful(bench):
    original = bench.load()
    first = bench.add("W8A8Calibrate", model=original, **bench.sampling(seed=1, probes=1))
    both = bench.add("W8A8Calibrate", model=original, calibration=first, **bench.sampling(seed=2, probes=0))
    sparse = dict(model=original, backend="sparse", sparse_min_k=256)
    blind, informed = bench.add("W8A8Patch", **sparse), bench.add("W8A8Patch", calibration=both, **sparse)

    expected, *pruned = bench.latents(*map(bench.sample, (original, informed, blind)))

    assert 0 < relative_error(pruned[0], expected) < relative_error(pruned[1], expected)
    assert "2:4" in bench.text(informed) and "Most sensitive" in bench.text(first)


@pytest.mark.parametrize("decode", [False, True])
def test_compare_gives_a_picture_and_figures(bench, decode):
    original = bench.load()
    inputs = bench.sampling() | ({"vae": bench.add("StandInVAE")} if decode else {})
    compare = bench.add("W8A8Compare", reference=original, candidate=bench.add("W8A8Patch", model=original), **inputs)
    saved = bench.add("SaveImage", images=compare)

    bench.run()

    picture = Image.open(io.BytesIO(bench.server.download(bench.result.outputs[saved[0]]["images"][0])))
    assert len(set(picture.convert("L").tobytes())) > 32
    assert " dB" in bench.text(compare)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "turbo"}, "backend"),
        ({"overrides": "*.qkv = int3"}, "int3"),
        ({"backend": "sparse", "scheme": "fp8_dynamic"}, "fp8_dynamic"),
    ],
)
def test_a_bad_option_is_named(bench, options, message):
    bench.sample(bench.add("W8A8Patch", model=bench.load(), **options))

    with pytest.raises(WorkflowError, match=f"W8A8Patch.*{message}"):
        bench.run()


def test_a_damaged_file_is_named(bench):
    whole = bench.server.model_path("diffusion_models", "flux.safetensors").read_bytes()
    bench.server.model_path("diffusion_models", "cut short.safetensors").write_bytes(whole[: len(whole) // 2])
    bench.sample(bench.add("W8A8Loader", unet_name="cut short.safetensors"))

    with pytest.raises(WorkflowError, match=r"cut short\.safetensors"):
        bench.run()


@pytest.mark.parametrize("node", ["W8A8Patch", "W8A8Loader"])
def test_nan_weights_are_named(bench, node):
    weights = models.state_dict("flux")
    weights["single_blocks.1.linear2.weight"][3, 5] = torch.nan
    safetensors.torch.save_file(weights, bench.server.model_path("diffusion_models", f"nan {node}.safetensors"))
    source = {"model": bench.load(f"nan {node}")} if node == "W8A8Patch" else {"unet_name": f"nan {node}.safetensors"}
    bench.sample(bench.add(node, **source))

    with pytest.raises(WorkflowError, match=r"single_blocks\.1\.linear2"):
        bench.run()


def test_a_glob_that_matches_nothing_is_the_first_line_of_the_report(bench):
    patched = bench.add("W8A8Patch", model=bench.load(), backend="dequant", exclude="no_such_block.*")
    bench.latents(bench.sample(patched))

    first_line = bench.text(patched).splitlines()[0]
    assert first_line.startswith("Warning:") and "no_such_block.*" in first_line
