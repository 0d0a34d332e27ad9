"""What users stored with the release opens whole, and computes what it did."""

import lzma

import pytest
import torch
from public_names import SAMPLES, network
from safetensors.torch import load_file

from comfyui_w8a8 import load_calibration, quantize_model, save_calibration
from comfyui_w8a8.ops.checkpoint.container import open_tensor_file
from comfyui_w8a8.ops.checkpoint.reader import read_checkpoint
from comfyui_w8a8.ops.runner import Runner
from support import files, models
from support.patching import layers

OUTPUTS = torch.load(SAMPLES / "outputs.pt")
STATES = torch.load(SAMPLES / "states.pt")
X = OUTPUTS["x"]
CLOSE = 1e-3  # INT8 itself is ten times as far from float


def quantized(**options):
    model = network()
    model.load_state_dict(load_file(SAMPLES / "float.safetensors"))
    if options.get("calibration"):
        options["calibration"] = load_calibration(SAMPLES / "calibration.safetensors")
    quantize_model(model, min_features=0, **options)
    return model


@pytest.mark.parametrize("name", OUTPUTS["files"])
def test_model_file(name):
    checkpoint = read_checkpoint(open_tensor_file(SAMPLES / "files" / f"{name}.safetensors"))
    (layer,), (bias,) = checkpoint.layers.values(), checkpoint.tensors.values()
    y = Runner("", layer.format)(X, layer.load(), bias.read().float())
    assert models.relative_error(y, OUTPUTS["files"][name]) < CLOSE and not checkpoint.warnings


@pytest.fixture
def folder(tmp_path, monkeypatch):
    yield from files.folder(tmp_path, monkeypatch)


def test_a_saved_model_opens_in_the_loader(folder):
    path = folder.models / "flux.safetensors"
    path.write_bytes(lzma.decompress((SAMPLES / "flux.safetensors.xz").read_bytes()))
    model, report = folder.load(path)
    assert all(word in report for word in ("int8_convrot", "int4_weight", "fp8_dynamic", "int8_block128", "2:4"))
    assert layers(model).keys() == OUTPUTS["flux"].keys()
    for name, layer in layers(model).items():
        y = layer(X.repeat(1, 4)[:, : layer.in_features])[:, -6:]
        assert models.relative_error(y, OUTPUTS["flux"][name]) < CLOSE, name
    assert models.sample(model, "flux").isfinite().all()


@pytest.mark.parametrize("name", STATES)
def test_state_dict(name):
    options, state = STATES[name]
    model = quantized(**options)
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(state)
    assert models.relative_error(model["blocks"][0](X), OUTPUTS["files"][name]) < CLOSE


@pytest.mark.parametrize("name", OUTPUTS["modules"])
def test_pickled_module(name, kernel_device):
    module = torch.load(SAMPLES / "modules.pt", weights_only=False)[name]
    assert models.relative_error(module(X), OUTPUTS["modules"][name]) < CLOSE
    y = module.to(kernel_device).half()(X.to(kernel_device).half())
    assert models.relative_error(y.cpu(), OUTPUTS["modules"][name]) < 0.04


def test_calibration(tmp_path):
    path = SAMPLES / "calibration.safetensors"
    calibration = load_calibration(path)
    (stats,) = calibration.layers.values()
    assert (stats.rows, stats.tokens, stats.calls) == (96, 96, 1)
    save_calibration(calibration, again := tmp_path / "again.safetensors")
    tensors = load_file(again)
    assert all(torch.equal(tensors[key], tensor) for key, tensor in load_file(path).items())
    y = quantized(scheme="fp8_static", calibration=True)["blocks"][0](X)
    assert models.relative_error(y, OUTPUTS["files"]["fp8_static"]) < CLOSE
