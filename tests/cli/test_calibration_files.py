"""Saving a calibration, and converting a file with it."""

import copy
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from comfyui_w8a8 import load_calibration, quantize_model, save_calibration
from comfyui_w8a8.cli.main import main
from support.calibration import Stack, calibrated


@pytest.fixture(scope="module")
def measured():
    model = Stack((1, 3, 9))
    return model, calibrated(model)


@pytest.fixture
def saved(measured, tmp_path):
    save_calibration(measured[1], tmp_path / "stats.safetensors")
    return tmp_path / "stats.safetensors"


def converted(model, **options):
    model = copy.deepcopy(model)
    quantize_model(model, **options)
    return model.state_dict()


def test_a_loaded_calibration_converts_as_the_original(measured, saved):
    model, stats = measured
    options = {"backend": "sparse", "sparse_min_k": 0, "sparse_fraction": 0.4}
    expected, result = (converted(model, calibration=one, **options) for one in (stats, load_calibration(saved)))
    assert "blocks.0.fc.meta" in result and result.keys() == expected.keys()
    assert all(torch.equal(result[key], expected[key]) for key in expected)
    with pytest.raises(ValueError, match="exists"):
        save_calibration(stats, saved)


def test_convert_uses_it_and_refuses_it_for_another_model(measured, saved, tmp_path, capsys):
    model, stats = measured
    source, target = tmp_path / "model.safetensors", tmp_path / "int8.safetensors"
    command = ["convert", str(source), str(target), "--calibration", str(saved), "--device", "cpu"]
    for other in (Stack(seed=5), Stack(width=256)):
        save_file(other.state_dict(), source)
        assert main(command) == 1 and not target.exists()
        assert "different model" in capsys.readouterr().err
    save_file(model.state_dict(), source)
    assert main(command) == 0
    codes = load_file(target)["blocks.1.fc.weight"]
    assert torch.equal(codes, converted(model, calibration=stats)["blocks.1.fc.codes"])
    assert not torch.equal(codes, converted(model)["blocks.1.fc.codes"])
    assert main([*command, "--overwrite", "--quality-target", "90"]) == 1
    assert "no layer to quantize" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda header, _: header.update(version=2), "version 2"),
        (lambda header, _: header.update(layers=[]), "lists no layers"),
        (lambda header, _: header["layers"]["blocks.0.fc"].update(peak="big"), "blocks.0.fc: its peak"),
        (lambda header, _: header["layers"]["blocks.0.fc"].update(in_features=64), "blocks.0.fc: its rows cannot be"),
        (lambda _, tensors: tensors["blocks.2.fc.rows"][3].fill_(0xFF), "blocks.2.fc: its rows hold NaN"),
        (lambda header, _: header.clear(), "is not a calibration"),
    ],
)
def test_a_damaged_file_is_named(saved, damage, message):
    with safe_open(saved, "pt") as file:
        header = json.loads(file.metadata()["w8a8_calibration"])
    tensors, damaged = load_file(saved), saved.with_stem("damaged")
    damage(header, tensors)
    save_file(tensors, damaged, {"w8a8_calibration": json.dumps(header)} if header else None)
    with pytest.raises(ValueError, match=f"damaged.safetensors.*{message}"):
        load_calibration(damaged)
