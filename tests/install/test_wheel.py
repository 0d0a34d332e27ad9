"""The pack as a Python package, installed outside the checkout on a machine with no ComfyUI and no Triton."""

import importlib.metadata
import json
import os
import zipfile

import pytest
import safetensors.torch
import torch

from support import bootstrap, processes

PIP_FLAGS = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")


def install(source, target):
    processes.python("-m", "pip", "install", *PIP_FLAGS, "--no-compile", "--target", target, source)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    processes.python("-m", "pip", "wheel", *PIP_FLAGS, "--wheel-dir", folder, repository)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install(wheel, folder)
    return folder


@pytest.fixture(scope="module")
def env(site):
    return processes.without(site, "comfy", "comfy_kitchen", "triton") | {"PYTHONDONTWRITEBYTECODE": "1"}


def test_wheel_holds_every_source_and_nothing_else(wheel, repository):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {name for name in contents(repository) if name.split("/")[0] in ("cli", "kernels", "nodes", "ops")}

    assert packed == {f"{bootstrap.PACKAGE}/{name}" for name in {*sources, "__init__.py"}}
    assert any(name.endswith(".cu") for name in packed) and any(name.endswith(".cuh") for name in packed)


def test_wheel_asks_for_nothing_that_could_replace_torch(site):
    (distribution,) = importlib.metadata.distributions(path=[str(site)])

    assert [name for name in distribution.requires if "extra ==" not in name] == ["filelock", "numpy"]


def test_git_url_installs_the_same_package(repository, site, tmp_path):
    install(f"git+{repository.as_uri()}", tmp_path)

    assert contents(tmp_path / bootstrap.PACKAGE) == contents(site / bootstrap.PACKAGE)


def test_python_api(env, site, tmp_path):
    source = """
import torch, comfyui_w8a8
from comfyui_w8a8 import QuantLinear, calibrate, quantize_model
model, x = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3))), torch.randn(32, 256)
with torch.no_grad():
    expected = model(x)
    quantize_model(model, overrides={"*": "int8_convrot"}, calibration=calibrate(model, lambda: model(x)))
    assert all(isinstance(layer, QuantLinear) for layer in model)
    print(comfyui_w8a8.__file__, ((model(x) - expected).norm() / expected.norm()).item(), sep="\\n")
"""
    origin, error = processes.python("-c", source, cwd=tmp_path, env=env).splitlines()

    assert origin.startswith(str(site))
    assert 0 < float(error) < 0.03


def test_commands(env, site, tmp_path):
    def w8a8(*arguments):
        return processes.run(
            site / "bin" / ("w8a8.exe" if os.name == "nt" else "w8a8"), *arguments, cwd=tmp_path, env=env
        )

    weights = {f"blocks.{index}.attn.qkv.weight": torch.randn(768, 256).bfloat16() for index in range(2)}
    safetensors.torch.save_file(weights, tmp_path / "float.safetensors")

    w8a8("convert", "float.safetensors", "int8.safetensors")

    converted = safetensors.torch.load_file(tmp_path / "int8.safetensors")
    assert {converted[key].dtype for key in weights} == {torch.int8}
    assert "int8_convrot" in json.dumps(json.loads(w8a8("inspect", "--json", "int8.safetensors")))
    assert "int_mm" in w8a8("doctor")
