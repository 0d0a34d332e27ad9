"""A torch or a Triton that is too old gets a message. `./dev test --oldest` runs the oldest that are not."""

import pytest
import torch

from comfyui_w8a8 import quantize_model
from comfyui_w8a8.cli.main import main
from comfyui_w8a8.kernels.runtime import obstacles
from comfyui_w8a8.ops.versions import require_torch
from support import kernels

MESSAGE = "W8A8 needs torch 2.5 or later, and this is 2.4.1+cu121"


def set_torch(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))


def test_an_old_torch_is_named_before_any_work(monkeypatch, capsys):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256))
    set_torch(monkeypatch, "2.4.1+cu121")
    with pytest.raises(RuntimeError) as raised:
        quantize_model(model)
    assert MESSAGE in str(raised.value) and type(model[0]) is torch.nn.Linear
    assert main(["doctor"]) == 1
    assert MESSAGE in capsys.readouterr().err


@pytest.mark.parametrize("version", ["2.5.0a0+git1234", "2.5.1+rocm6.2", "2.10.0", "3.0.0"])
def test_later_builds_of_torch_pass(monkeypatch, version):
    set_torch(monkeypatch, version)
    assert require_torch() is None


@pytest.mark.parametrize(
    ("version", "old"), [("2.3.1", True), ("3.2.0", True), ("3.3.0+git1", False), ("3.10.0", False)]
)
def test_an_old_triton_stops_only_the_triton_kernels(monkeypatch, version, old):
    kernels.pretend(monkeypatch, kernels.CARDS["sm_86"])
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", version)
    monkeypatch.setattr(obstacles, "_triton_import_obstacle", obstacles._triton_import_obstacle.__wrapped__)
    monkeypatch.setattr(obstacles, "disabled", frozenset)
    reason = obstacles.triton_obstacle(kernels.DEVICE)
    assert (reason and reason.text) == (f"the kernels need Triton 3.3 or later, and this is {version}" if old else None)
    assert obstacles.nvidia_obstacle(kernels.DEVICE) is None


@pytest.mark.parametrize(("cuda", "old"), [("11.8", True), ("12.4", True), ("12.6", False), ("13.0", False)])
def test_an_old_cuda_stops_only_the_sparse_kernels(monkeypatch, cuda, old):
    kernels.pretend(monkeypatch, kernels.CARDS["sm_86"])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(obstacles.nvrtc, "obstacle", lambda: None)
    monkeypatch.setattr(obstacles, "disabled", frozenset)
    assert (f"with CUDA {cuda}" in str(obstacles.ampere_obstacle(kernels.DEVICE))) == old
    assert obstacles.cuda_obstacle(kernels.DEVICE) is None
