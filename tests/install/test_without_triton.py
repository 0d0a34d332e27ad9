"""On a GPU whose Triton is missing, or cannot build its launcher as on portable Windows, the nodes lose nothing."""

import pytest
import torch

from support import bootstrap, models, processes, workbench
from support.server import Server


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["missing", "no compiler"])
def test_the_cuda_kernels_run_and_nothing_warns(fault, tmp_path):
    if torch.version.hip:
        pytest.skip("a Radeon needs Triton")
    if fault == "missing":
        env = processes.without(tmp_path / "site", "triton")
    else:
        env = {"CC": str(tmp_path / "no-such-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "empty-cache")}
    server = workbench.stock(Server(tmp_path, env=env | {"W8A8_CACHE_DIR": str(tmp_path / "empty-cache")}))
    bootstrap.copy_pack(server.custom_nodes / "ComfyUI-W8A8")
    with server:
        bench = workbench.Workbench(server)
        original = bench.load()
        patched = bench.add("W8A8Patch", model=original)
        quantized, expected = bench.latents(bench.sample(patched), bench.sample(original))
        report = bench.text(patched)
        attending = bench.add("W8A8Attention", model=patched)
        (attended,) = bench.latents(bench.sample(attending))

    assert 0 < models.relative_error(quantized, expected) < 0.05 and models.relative_error(attended, expected) < 0.05
    assert "Warning" not in report and "quantize_cuda" in report, report
