"""The loader and the save node on shards, on tensors that the model lacks or ignores, and on FP8's special cases."""

import re

import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch

from comfyui_w8a8.nodes import save
from comfyui_w8a8.nodes.patch import W8A8Patch
from comfyui_w8a8.ops.checkpoint.container import CheckpointError
from comfyui_w8a8.ops.convert.report import format_bytes
from support import files, layouts, models
from support.models import relative_error
from support.patching import layers, patch, sample

folder = pytest.fixture(files.folder)

MLP = "double_blocks.0.img_mlp.0"


@pytest.fixture(scope="module")
def flux():
    return models.state_dict("flux")


def schemes(model):
    return {layer.format.scheme for layer in layers(model).values()}


@pytest.mark.parametrize("layout", [None, "native convrot"])
def test_any_shard_loads_the_whole_model(layout, flux, folder):
    tensors = layouts.encode(flux, lambda key: layout)[0]
    paths = layouts.save_shards(folder.models, tensors, 3)
    assert torch.equal(sample(folder.load(paths[1])[0]), sample(folder.load(folder.write(tensors))[0]))
    paths[2].unlink()
    with pytest.raises(CheckpointError, match=f"lacks {paths[2].name}"):
        folder.load(paths[0])


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("held", [torch.bfloat16, torch.float32])
def test_the_loader_and_the_patch_node_give_one_file_the_same_sizes(stored, held, flux, folder, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "unet_dtype", lambda *_, **__: held)
    state = {key: value.to(stored) for key, value in flux.items()}
    reports = folder.load(folder.write(state))[1], W8A8Patch.execute(files.stock(state)).result[1]

    loaded, patched = (
        [line for line in text.splitlines() if re.search("Weights:|size before", line)] for text in reports
    )
    assert loaded == patched and len(loaded) == 1 + (held == torch.float32)
    assert loaded[0].startswith(f"Weights: {format_bytes(files.stock(state).model_size())} ->")


@pytest.mark.parametrize("diffusers", [False, True])
def test_tensors_that_the_model_ignores_are_named(diffusers, flux, folder):
    state = files.flux_in_diffusers_names(flux) if diffusers else flux
    assert "0.safetensors" not in folder.load(folder.write(state))[1]
    report = folder.load(folder.write(state | {"extra.0.weight": layouts.matrix(), "gain": torch.ones(3)}))[1]
    assert "Warning: 1.safetensors has tensors that the model does not use: extra.0.weight, gain." in report


@pytest.mark.parametrize("family", sorted({*models.FAMILIES} - {"sdxl"}))
def test_a_sound_file_gets_no_warning(family, folder):
    path = folder.write(models.state_dict(family))
    assert path.name not in folder.load(path, exclude="*")[1]


def test_a_missing_bias_is_named(flux, folder):
    report = folder.load(folder.write({key: value for key, value in flux.items() if key != f"{MLP}.bias"}))[1]
    assert f"lacks tensors that the model has: {MLP}.bias." in report
    split = files.flux_in_diffusers_names(flux)
    del split["transformer_blocks.0.attn.to_k.bias"]
    with pytest.raises(CheckpointError, match=r"img_attn\.qkv\.bias: one of the weights"):
        folder.load(folder.write(split))


def test_the_rest_of_an_all_in_one_file_is_named_and_not_checked(flux, folder):
    tensors = {f"model.diffusion_model.{key}": value for key, value in flux.items()}
    report = folder.load(folder.write(tensors | {"vae.a.weight": torch.full((3,), torch.nan)}))[1]
    assert "Only the diffusion model was loaded, and not the file's vae." in report


@pytest.mark.parametrize("requantize", [False, True])
def test_nan_among_fp8_codes(requantize, flux, folder):
    tensors = layouts.encode(flux, lambda key: "fp8")[0]
    tensors[f"{MLP}.weight"].view(torch.uint8)[5, 7] = 0xFF
    with pytest.raises(CheckpointError, match=rf"0\.safetensors: .*{MLP}.* has NaN"):
        folder.load(folder.write(tensors), requantize=requantize)


def test_a_file_that_is_replaced_while_it_loads(flux, folder, monkeypatch):
    path, new = folder.write(flux), folder.write(flux, {"title": "longer"})
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: new.exists() and new.replace(path))
    with pytest.raises(CheckpointError, match=r"0\.safetensors: the file was changed or replaced"):
        folder.load(path)


def test_a_model_with_nan_is_not_saved(flux, folder):
    model = patch(files.stock(flux | {f"{MLP}.bias": flux[f"{MLP}.bias"] * torch.nan}))
    with pytest.raises(CheckpointError, match=rf"was not written: tensor .*{MLP}\.bias has NaN"):
        folder.save(model)
    assert not list(folder.output.iterdir())


@pytest.mark.parametrize("prefix", ["x" * 300, "x" * 300 + "/model"])
def test_an_unusable_name_is_refused_before_saving_starts(prefix, folder, monkeypatch):
    monkeypatch.setattr(save, "save_patcher", lambda *_: pytest.fail("the work has started"))
    with pytest.raises(CheckpointError, match="xxx"):
        save.W8A8Save.execute(None, prefix)


def test_fp8_is_converted_where_the_device_lacks_the_type(flux, folder, monkeypatch):
    monkeypatch.setattr("comfyui_w8a8.ops.convert.pipeline.device_holds", lambda device, dtype: dtype.itemsize > 1)
    tensors, expected = layouts.encode(flux, lambda key: "fp8 legacy")
    model, report = folder.load(path := folder.write(tensors))
    assert schemes(model) == {"int8_convrot"} and "has no FP8 type, so the FP8 layers were decoded" in report
    assert relative_error(sample(model), sample(files.stock(expected))) < 0.02
    with pytest.raises(CheckpointError, match="cannot run fp8_dynamic"):
        folder.load(path, scheme="fp8_dynamic")


@pytest.mark.parametrize(("layout", "count"), [("fp8 float input", 16), ("native float input", 0)])
def test_the_full_precision_flag_holds_back_int8_and_not_fp8(layout, count, flux, folder):
    tensors, expected = layouts.encode(flux, lambda key: layout)
    model, report = W8A8Patch.execute(comfy.sd.load_diffusion_model(str(folder.write(tensors)))).result
    assert len(layers(model)) == count and ("16 FP8 layers were marked" in report) == bool(count)
    assert relative_error(sample(model), sample(files.stock(expected))) < 0.02
