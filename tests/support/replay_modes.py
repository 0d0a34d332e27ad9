"""Samples with and without replay as ComfyUI runs with no flags, which only a new process can. Prints JSON."""

import ctypes
import json
import sys
from pathlib import Path
from unittest import mock


def graph_bytes():
    """What the driver holds for the allocations of graphs."""
    reserved, driver = ctypes.c_uint64(), ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    assert driver.cuDeviceGetGraphMemAttribute(0, 2, ctypes.byref(reserved)) == 0
    return reserved.value


def main():
    here = Path(__file__).parent  # on the path, its `server` would hide ComfyUI's
    sys.path[:] = [str(here.parent), *(entry for entry in sys.path if Path(entry) != here)]
    from support import bootstrap, vram_modes

    bootstrap.load_pack()
    sys.path.insert(0, str(bootstrap.find_comfyui()))
    vram_modes.start_comfyui([])
    import comfy.memory_management
    import comfy.sd
    import pytest
    import torch

    from support import models, patching, replaying, simulated_graphs

    simulated_graphs.always_replay(pytest.MonkeyPatch())
    with mock.patch.object(comfy.memory_management, "aimdo_enabled", False):  # or its layers would have no weights
        weights = models.state_dict("flux", hidden_size=1024, num_heads=8)
    source = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.bfloat16})
    pair, runs = [patching.patch(source, replay=on) for on in (True, False)], []
    evictions = [[replaying.eviction], [replaying.silent_eviction], [replaying.patch_that_starts_late]]
    for seed, given in enumerate([*evictions, *[None] * 27], 100):
        changes, (ours, lines), (theirs, _) = replaying.mixture(seed, pair, given)
        runs.append({"changes": changes, "same": ours.equal(theirs), "said": " ".join(lines)})
        runs[-1]["graph_bytes"] = graph_bytes()
    print(json.dumps({"dynamic": pair[0].is_dynamic(), "runs": runs}))


if __name__ == "__main__":
    main()
