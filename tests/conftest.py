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
