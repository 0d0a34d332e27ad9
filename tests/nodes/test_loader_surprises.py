"""Files that must not load into noise, and options that must not be dropped in silence."""

import json

import comfy.sd
import pytest
import torch
from safetensors.torch import load_file

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.checkpoint.container import CheckpointError
from comfyui_w8a8.ops.schemes import dequantize
from support import files, models
from support.models import relative_error
from support.patching import gain, layers, sample, with_lora

folder = pytest.fixture(files.folder)

E4M3 = torch.float8_e4m3fn
MLP = "double_blocks.0.img_mlp.0"
ROTATED = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}


@pytest.fixture(scope="module")
def flux():
    return models.state_dict("flux")


def stored(state, write):
    """Each matrix in a block, replaced by the tensors that `write` makes of it."""
    result = {}
    for key, value in state.items():
        if "blocks." in key and value.ndim == 2:
            result |= {key.removesuffix("weight") + word: part for word, part in write(value.float()).items()}
        else:
            result[key] = value
    return result


def fp8(w, key="scale_weight"):
    scale = w.abs().max() / 448
    return {"weight": (w / scale).to(E4M3)} | ({key: scale} if key else {})


def int8(w):
    scale = w.abs().amax(1, keepdim=True) / 127
    return {"weight": (w / scale).round().to(torch.int8), "weight_scale": scale}


def rotated(w):
    four = torch.ones(4, 4) - 2 * torch.eye(4).flip(1)
    return int8((w.reshape(-1, 16) @ torch.kron(four, four) / 4).reshape(w.shape))


def scaled_fp8(state):
    return stored(state, fp8) | {"scaled_fp8": torch.empty(0, dtype=E4M3)}


def warnings(report):
    """Less those about this machine."""
    return [line for line in report.splitlines() if line.startswith("Warning:") and "Fell back" not in line]


def schemes(model):
    return {layer.format.scheme for layer in layers(model).values()}


def header(tensors, spelling):
    names = [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]
    return {"_quantization_metadata": json.dumps({"layers": {spelling.format(name): ROTATED for name in names}})}


def test_scaled_fp8_stays_fp8_and_the_report_opens_with_that(flux, folder, capsys):
    path = folder.write(scaled_fp8(flux))
    model, report = folder.load(path)
    assert schemes(model) == {"fp8_dynamic"}
    assert report.startswith("Warning: 16 layers stay in the file's FP8") and "requantize" in warnings(report)[0]
    slow = "fp8_dynamic on dequant" in report
    for text in (report, folder.load(path, exclude="txt_in")[1]):
        assert ("no FP8 matmul" in warnings(text)[0]) == slow and "makes them int8_convrot" in warnings(text)[0]
    assert not warnings(folder.load(path, scheme="fp8_dynamic")[1])
    model, report = folder.load(path, requantize=True)
    assert schemes(model) == {"int8_convrot"} and not warnings(report)
    assert main(["convert", str(path), str(folder.models / "int8.safetensors")]) == 0
    assert "--requantize" in warnings(capsys.readouterr().out)[0]


def test_scaled_fp8_with_a_lora_is_saved_for_the_stock_loader(flux, folder):
    base, _ = folder.load(folder.write(scaled_fp8(flux)))
    model = with_lora(base, models.lora(base))
    again, plain = comfy.sd.load_diffusion_model(str(folder.save(model))), sample(base)
    assert "Stock ComfyUI opens" in folder.message
    assert gain(sample(again) - plain, sample(model) - plain) == pytest.approx(1, abs=0.05)


def test_fp8_without_scales_is_quantized(flux, folder):
    model, report = folder.load(folder.write({key: value.to(E4M3) for key, value in flux.items()}))
    assert schemes(model) == {"int8_convrot"} and not warnings(report)


def test_a_backend_that_cannot_run_the_stored_scheme_is_reported(flux, folder):
    _, report = folder.load(folder.write(scaled_fp8(flux)), backend="int_mm")
    assert any("int_mm cannot run" in line for line in warnings(report)) and "not int_mm" in report


@pytest.mark.parametrize("options", [{"min_features": 512}, {"group_size": "64"}, {"exclude": MLP}])
def test_every_option_that_a_quantized_file_ignores_is_reported(options, flux, folder):
    path = folder.write(stored(flux, int8))
    assert not warnings(folder.load(path)[1])
    assert "requantize" in warnings(folder.load(path, **options)[1])[0]


def test_a_scheme_that_reaches_no_float_layer_is_reported(flux, folder):
    one = {f"{MLP}.{word}": part for word, part in int8(flux[f"{MLP}.weight"].float()).items()}
    _, report = folder.load(folder.write(flux | one))
    assert "15 layers that the file holds in float stay so" in report


@pytest.mark.parametrize(("key", "cause"), [(None, "scale is missing"), ("w_scale", "it has a w_scale")])
def test_scaled_fp8_with_no_known_scale_at_all_is_refused(key, cause, flux, folder):
    with pytest.raises(CheckpointError, match=rf"layer \w+_blocks.*{cause}"):
        folder.load(folder.write(stored(flux, lambda w: fp8(w, key))))


def test_large_fp8_values_beside_the_network_are_no_missing_scale(flux, folder):
    tensors = {f"model.diffusion_model.{key}": value for key, value in scaled_fp8(flux).items()}
    tensors["text_encoders.t5xxl.transformer.shared.weight"] = torch.full((8, 8), 320.0).to(E4M3)
    assert schemes(folder.load(folder.write(tensors))[0]) == {"fp8_dynamic"}


@pytest.mark.parametrize("prefix", ["", "net."])
@pytest.mark.parametrize("spelling", ["diffusion_model.{}", "transformer.{}", "model.diffusion_model.{}"])
def test_a_rotation_in_the_header_is_found_under_another_prefix(prefix, spelling, flux, folder):
    tensors = stored(flux, rotated)
    model, _ = folder.load(folder.write(tensors, header(tensors, spelling), prefix))
    assert relative_error(dequantize(layers(model)[f"diffusion_model.{MLP}"].quant).cpu(), flux[f"{MLP}.weight"]) < 0.02


def test_a_rotation_in_the_header_that_names_no_layer_is_refused(flux, folder):
    tensors = stored(flux, rotated)
    with pytest.raises(CheckpointError, match="under names that the file does not have"):
        folder.load(folder.write(tensors, header(tensors, "old_{}")))


@pytest.mark.parametrize("word", ["weight_zero_point", "pre_quant_scale", "smooth_factor"])
def test_a_tensor_that_changes_what_the_codes_mean_is_not_ignored(word, flux, folder):
    tensors = stored(flux, int8)
    with pytest.raises(CheckpointError, match=f"layer {MLP}: .*{word}"):
        folder.load(folder.write(tensors | {f"{MLP}.{word}": torch.full((256,), 3.0)}))
    assert schemes(folder.load(folder.write(tensors | {f"{MLP}.weight_zero_point": torch.zeros(1)}))[0]) == {"int8_row"}


def test_convert_leaves_the_vae_and_conditioner_of_a_hunyuan3d_checkpoint(folder):
    beside = {f"{part}.layers.0.fc.weight": torch.randn(256, 256) for part in ("vae.transformer", "conditioner.model")}
    source = folder.write({f"model.{key}": value for key, value in models.state_dict("hunyuan3d").items()} | beside)
    target = folder.models / "int8.safetensors"
    assert main(["convert", str(source), str(target)]) == 0
    result = load_file(target)
    assert result[f"model.{MLP}.weight"].dtype == torch.int8
    assert all(torch.equal(result[key], value) for key, value in beside.items())
