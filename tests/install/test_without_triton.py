"""On a GPU whose Triton is missing, or cannot build its launcher as on portable Windows, the nodes still work."""

import pytest

from support import bootstrap, models, processes, workbench
from support.server import Server


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["missing", "no compiler"])
def test_falls_back_and_says_how_to_get_the_fast_path(fault, tmp_path):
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

    assert 0 < models.relative_error(quantized, expected) < 0.05
    warning = bench.text(patched).splitlines()[0]
    print(warning)
    assert warning.startswith("Warning: Fell back") and "Triton" in warning and "install" in warning.lower()
