"""compute-sanitizer finds no stray access in either 2:4 kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not installed"),
]


@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_no_errors(tool):
    case = f"{Path(__file__).with_name('test_gemm_sparse.py')}::test_ragged_edges_with_every_term"
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=w8a8_sparse", "--error-exitcode", "9"]
    # Without torch's pools each tensor is an allocation of its own, so that one byte past it is an error.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        [*command, sys.executable, "-m", "pytest", case], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert " passed" in done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout
