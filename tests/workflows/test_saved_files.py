"""The save nodes under ComfyUI's cache, and a calibration's way through a file."""

import pytest
import torch

from support.server import WorkflowError


def calibrated(bench):
    return bench.add("W8A8Calibrate", model=bench.load(), probes=0, **bench.sampling())


@pytest.mark.parametrize("kind", ["model", "calibration"])
def test_a_file_is_written_again_only_once_it_is_gone(bench, kind):
    if kind == "model":
        bench.add("W8A8Save", model=bench.add("W8A8Patch", model=bench.load()), filename_prefix="again_model/")
    else:
        bench.add("W8A8SaveCalibration", calibration=calibrated(bench), filename_prefix="again_calibration/")
    folder = bench.server.folder / "output" / f"again_{kind}"
    for _ in range(2):
        bench.run()
        bench.run()
        (file,) = folder.iterdir()
        assert file.name == "W8A8_00001_.safetensors"
        file.unlink()


def test_a_saved_calibration_gives_the_same_model_and_a_damaged_one_is_named(bench):
    fresh = calibrated(bench)
    saved = bench.add("W8A8SaveCalibration", calibration=fresh, filename_prefix="w8a8_calibrations/kept")
    bench.run()
    assert bench.text(saved).startswith("Wrote")
    loaded = bench.add("W8A8LoadCalibration", calibration_name="kept_00001_.safetensors")
    model, few = bench.load(), "double_blocks, single_blocks.1"
    patched = [bench.add("W8A8Patch", model=model, exclude=few, calibration=each) for each in (fresh, loaded)]

    assert torch.equal(*bench.latents(*map(bench.sample, patched)))
    assert "error compensation" in bench.text(patched[1]) and bench.text(loaded).startswith("Calibrated")

    file = bench.server.folder / "output" / "w8a8_calibrations" / "kept_00001_.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(WorkflowError, match="kept_00001_"):
        bench.run()
