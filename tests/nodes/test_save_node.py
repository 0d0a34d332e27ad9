"""W8A8Save: what it writes is what was sampled, for this pack's loader and for ComfyUI's."""

import comfy.model_base
import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch
from safetensors.torch import load_file

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.checkpoint.container import open_tensor_file
from support import files, models, processes
from support.models import relative_error
from support.patching import flux, gain, layers, patch, sample, with_lora

folder = pytest.fixture(files.folder)

STOCK_SAMPLES = """
import torch
bootstrap.use_comfyui(cpu=True)
import comfy.sd
from support import models
with torch.inference_mode():
    for family, path in zip(sys.argv[1::2], sys.argv[2::2]):
        try:
            result = models.sample(comfy.sd.load_diffusion_model(path), family)
        except KeyError as error:
            result = str(error)
        torch.save(result, path + ".result")
assert "comfyui_w8a8" not in sys.modules
"""


def test_the_stock_loader_opens_dense_files_and_refuses_ours_in_a_fresh_process(folder):
    source = folder.write(models.state_dict("flux"))
    converted = folder.models / "converted.safetensors"
    assert main(["convert", str(source), str(converted)]) == 0
    cases = {converted: ("flux", sample(folder.load(source)[0]))}
    for family in ("flux", "wan", "hunyuan3d", "ltx"):
        model = patch(models.load(family))
        model = with_lora(model, models.lora(model)).clone()
        cases[folder.save(model)] = family, models.sample(model, family)
    for scheme in ("int8_tensor", "int8_weight"):
        model = patch(flux(), scheme=scheme)
        cases[folder.save(model)] = "flux", sample(model)
    ours = [{"backend": "sparse"}, {"scheme": "int8_block128"}, {"scheme": "int4_weight"}, {"scheme": "fp8_dynamic"}]
    cases |= {folder.save(patch(flux(), **options)): ("flux", None) for options in ours}

    processes.script(STOCK_SAMPLES, *(part for path, (family, _) in cases.items() for part in (family, path)))
    for path, (_, expected) in cases.items():
        result = torch.load(f"{path}.result")
        if expected is None:
            assert "comfyui-w8a8" in result
        else:
            assert relative_error(result, expected) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "single_blocks.1"},
        {"backend": "sparse", "sparse_min_k": 0, "overrides": "txt_in = int8_row"},
        {"scheme": "int4_weight", "overrides": "txt_in = fp5_weight, *.linear2 = fp6_weight"},
        {"scheme": "int8_block128", "overrides": "*.qkv = fp8_dynamic"},
    ],
    ids=["dense", "sparse", "low-bit", "block"],
)
def test_a_saved_model_reloads_bit_for_bit(options, folder):
    model, _ = folder.load(folder.write(models.state_dict("flux")), **options)
    again, _ = folder.load(folder.save(model))
    assert {name: layer.format for name, layer in layers(again).items()} == {
        name: layer.format for name, layer in layers(model).items()
    }
    assert torch.equal(sample(again), sample(model))
    assert ("Stock ComfyUI opens" in folder.message) == ("exclude" in options)


@pytest.mark.parametrize("options", [{"exclude": "single_blocks.0"}, {"backend": "sparse"}], ids=["dense", "sparse"])
def test_loras_are_baked_in_and_the_model_is_unchanged(options, folder):
    base = patch(flux(), **options)
    model = with_lora(base, models.lora(base))
    early = load_file(folder.save(model))
    plain, expected = sample(base), sample(model)
    path = folder.save(model)
    assert all(torch.equal(tensor, early[key]) for key, tensor in load_file(path).items())
    again, _ = folder.load(path)
    assert gain(sample(again) - plain, expected - plain) == pytest.approx(1, abs=0.03)
    assert [layer.format for layer in layers(again).values()] == [layer.format for layer in layers(base).values()]
    assert torch.equal(sample(model), expected) and torch.equal(sample(base), plain)


def test_header_metadata_survives_either_way_in(folder):
    metadata = {"config": '{"transformer": {}}', "license": "MIT"}
    source = folder.write(models.state_dict("flux"), metadata)
    for model in (folder.load(source)[0], patch(comfy.sd.load_diffusion_model(str(source))).clone()):
        assert open_tensor_file(folder.save(model)).metadata == metadata | {"w8a8_version": "1"}
        assert "Warning" not in folder.message
    folder.save(patch(flux()))
    assert "metadata of the model's source was not copied" in folder.message


def test_a_v_prediction_model_stays_one(folder):
    state = {f"model.diffusion_model.{key}": value for key, value in models.state_dict("sdxl").items()}
    model, _ = folder.load(folder.write(state | {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}))
    again = comfy.sd.load_diffusion_model(str(folder.save(model))).model
    assert again.model_type == comfy.model_base.ModelType.V_PREDICTION and again.model_sampling.zsnr


def test_files_are_numbered_and_stay_in_the_output_folder(folder):
    model = patch(flux())
    names = [folder.save(model, prefix).relative_to(folder.output).as_posix() for prefix in ("a/b", " a\\b")]
    assert names == ["a/b_00001_.safetensors", "a/b_00002_.safetensors"]
    for prefix in ("../models/x", "a/../../x", "..\\x", str(folder.models / "x"), ""):
        with pytest.raises(ValueError, match="inside the output folder"):
            folder.save(model, prefix)
    assert sorted(path.name for path in folder.output.parent.iterdir()) == ["models", "output"]
    assert not list(folder.models.iterdir())


def test_what_a_file_cannot_hold_is_refused(folder):
    with pytest.raises(ValueError, match="no W8A8 layers"):
        folder.save(flux())
    model = patch(flux())
    bypassed, _ = comfy.sd.load_bypass_lora_for_models(model, None, models.lora(model), 1.0, 0.0)
    with pytest.raises(ValueError, match="bypass LoRA"):
        folder.save(bypassed)


def test_cancelling_leaves_no_file(folder, monkeypatch):
    model = patch(flux())
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: comfy.model_management.interrupt_current_processing()
    )
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        folder.save(model)
    assert not list(folder.output.iterdir())
