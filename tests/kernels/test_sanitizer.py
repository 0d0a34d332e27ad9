"""compute-sanitizer finds no stray access in the CUDA kernels, on ragged shapes."""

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


CASES = [
    "test_gemm_sparse.py::test_ragged_edges_with_every_term",
    "test_gemm_dense.py::test_ragged_edges_with_every_term",
    "test_attention.py::test_every_tile_with_ragged_lengths",
    "test_attention.py::test_dropped_keys_count_for_nothing",
    "test_attention.py::test_head_dims",
    "test_attention_folded.py::test_ragged_streams_have_the_bits_of_the_two_kernels",
    "test_gemm_dense.py::test_lora_down",
    "test_act_quant.py::test_float32_input",
    "test_qk_rope.py::test_matches_the_formula_and_writes_nothing_else",
    "test_weight_only_kernels.py::test_ragged_shapes_with_bias_and_strided_input",
    "test_weight_only_kernels.py::test_dequantizing_some_rows_is_exact_and_writes_nothing_else",
]


@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_no_errors(tool):
    # racecheck does not know what the barriers of the Hopper kernels order.
    cases = [str(Path(__file__).parent / case) for case in CASES[tool == "racecheck" :]]
    left_out = "not triton and not shape2" + " and not attention_hopper" * (tool == "racecheck")
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=w8a8_", "--error-exitcode", "9"]
    # Without torch's pools each tensor is an allocation of its own, so that one byte past it is an error.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        [*command, sys.executable, "-m", "pytest", *cases, "-k", left_out],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert " passed" in done.stdout
    assert "SUMMARY: 0 " in done.stdout
