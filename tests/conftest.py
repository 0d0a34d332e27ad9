"""Loads the pack as `comfyui_w8a8`, and picks the GPU or Triton's interpreter."""

import atexit
import os
import shutil
import sys
import tempfile

import pytest
import torch

from support import bootstrap

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("W8A8_AUTOTUNE", "0")  # no outcome may hang on a timing; tests of the search turn it on
if "W8A8_CACHE_DIR" not in os.environ:
    os.environ["W8A8_CACHE_DIR"] = tempfile.mkdtemp(prefix="w8a8-cache-")
    atexit.register(shutil.rmtree, os.environ["W8A8_CACHE_DIR"], ignore_errors=True)

bootstrap.load_pack()
bootstrap.use_comfyui(cpu=not HAS_GPU)
sys.path.append(str(bootstrap.ROOT / "benchmarks"))  # its scripts import each other by name, and tests share them


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def kernel_device():
    """Where kernels run: "cuda", or "cpu" under Triton's interpreter."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def kernel(request, monkeypatch):
    """The row of a kernel table that `support.kernels.on` names."""
    from support import kernels

    return kernels.row(request.param, monkeypatch)


@pytest.fixture
def tc_device(monkeypatch):
    """A device on which the `tc` backend runs: the GPU, or the CPU with our Triton kernels in the interpreter."""
    from support import kernels

    if not HAS_GPU:
        kernels.pretend(monkeypatch, kernels.CARDS["gfx1201"])
        monkeypatch.setattr("comfyui_w8a8.ops.select._self_check", lambda *_: None)  # slow there; the test checks
        kernels.round_fp8_rightly(monkeypatch)
    return kernels.DEVICE
