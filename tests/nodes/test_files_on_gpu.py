"""The loader and the save node give the same results with dynamic VRAM on and off."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from support import file_modes, layouts, models, processes
from support.models import relative_error

pytestmark = pytest.mark.gpu

MODES = {"dynamic": [], "static": ["--disable-dynamic-vram"], "resident": ["--gpu-only"]}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("models"), models.state_dict("flux")
    mixed = itertools.cycle(["blockwise", "fp8 static", "toolkit hadanorm", "bitsandbytes", None])
    choices = {"float": lambda key: None, "native": lambda key: "native convrot", "mixed": lambda key: next(mixed)}
    for name, choose in choices.items():
        layouts.save(folder / f"{name}.safetensors", layouts.encode(state, choose)[0])
    outputs = {mode: tmp_path_factory.mktemp(mode) for mode in MODES}

    def run(mode):
        env = {"W8A8_CACHE_DIR": str(outputs[mode] / "cache")}
        processes.python(file_modes.__file__, folder, outputs[mode], *MODES[mode], env=env)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, MODES))
    return outputs


@pytest.mark.parametrize("mode", MODES)
def test_a_cached_start_is_read_from_the_disk_and_gives_the_same_bits(mode, outputs):
    results = torch.load(outputs[mode] / "results.pt")
    for word, (line, on_disk, latent) in zip(("wrote", "read"), results["cache"], strict=True):
        assert line.startswith(f"Cache: {word}") and on_disk == (mode == "dynamic")
        assert torch.equal(latent, results["float"]["latent"])


@pytest.mark.parametrize("name", ["float", "native", "mixed"])
@pytest.mark.parametrize("mode", MODES)
def test_loading_and_saving_do_not_depend_on_the_memory_mode(mode, name, outputs):
    result, static = (torch.load(outputs[key] / "results.pt")[name] for key in (mode, "static"))
    assert result["on_disk"] == (mode == "dynamic" and name != "float")
    assert torch.equal(result["again"], result["latent"])
    assert relative_error(result["latent"], static["latent"]) < 0.01
    assert relative_error(result["reloaded"], result["latent"]) < 0.03

    before, after = (load_file(outputs[mode] / f"{name}-{when}.safetensors") for when in ("before", "after"))
    expected = load_file(outputs["static"] / f"{name}-before.safetensors")
    assert before.keys() == after.keys() == expected.keys()
    for other in (after, expected):
        assert [key for key in before if not torch.equal(before[key].float(), other[key].float())] == []
