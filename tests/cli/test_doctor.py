"""`w8a8 doctor` tells working, unavailable and broken backends apart, and its exit code says so."""

import json

import pytest
import torch

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.kernels.gemm import gemm_int_mm
from comfyui_w8a8.kernels.quantize import quantize_triton
from support import kernels

SMALL = ["doctor", "--device", "cpu", "--shape", "40", "128", "256"]


def doctor(capsys, *arguments):
    code = main([*arguments, "--json"])
    result = json.loads(capsys.readouterr().out)
    return code, result, {(row["backend"], row["scheme"]): row for row in result["backends"]}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    kernels.forget_choices(monkeypatch)


@pytest.fixture
def spoil(monkeypatch):
    """Passes the results of a kernel's module through a function."""

    def install(module, change):
        build = module.build
        monkeypatch.setattr(module, "build", lambda *args: lambda *operands: change(build(*args)(*operands)))

    return install


def test_on_the_cpu_it_gives_each_backends_state_and_reason(capsys):
    code, result, rows = doctor(capsys, *SMALL)
    assert (code, result["version"], result["problems"]) == (0, 1, [])
    assert torch.__version__ in result["environment"]["torch"]
    assert rows["int_mm", "int8_convrot"]["state"] == "ok"
    assert 0.003 < rows["int_mm", "int8_convrot"]["error"] < 0.01
    assert rows["int_mm", "int8_convrot"]["kernels"] == ["quantize_torch", "gemm_int_mm"]
    assert rows["dequant", "int8_convrot"]["microseconds"] > 0
    missing = rows["tc", "int8_convrot"]
    assert (missing["state"], missing["microseconds"]) == ("unavailable", None)
    assert "GPU" in missing["reason"]
    assert missing["remedy"]


def test_text_gives_a_shared_reason_once(capsys):
    assert main(SMALL) == 0
    text = capsys.readouterr().out
    assert text.count("the kernels need an NVIDIA or AMD GPU") == 1
    assert text.endswith("Everything that can run here passed its check.\n")


def test_require_sets_the_exit_code(capsys):
    assert doctor(capsys, *SMALL, "--require", "int_mm")[0] == 0
    code, result, _ = doctor(capsys, *SMALL, "--require", "int_mm", "--require", "tc")
    assert (code, result["problems"]) == (1, ["tc is required and does not run."])


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_a_wrong_result_fails(capsys, spoil, factor):
    spoil(gemm_int_mm, lambda y: y * factor)
    code, _, rows = doctor(capsys, *SMALL)
    assert (code, rows["int_mm", "int8_convrot"]["state"]) == (1, "FAILED")
    assert "numerical self-check" in rows["int_mm", "int8_convrot"]["reason"]
    assert rows["dequant", "int8_convrot"]["state"] == "ok"


def test_a_compilers_message_is_shown_whole(capsys, spoil):
    def broken(*args):
        raise RuntimeError("Python.h: No such file or directory\ncompilation terminated.")

    spoil(gemm_int_mm, broken)
    assert main(SMALL) == 1
    assert "Python.h: No such file" in capsys.readouterr().out


def test_a_failed_kernel_counts_although_the_layer_has_another(capsys, monkeypatch):
    kernels.pretend(monkeypatch, kernels.CARDS["gfx1100"])
    monkeypatch.setattr(quantize_triton, "build", lambda *_: 1 / 0)
    monkeypatch.setattr("comfyui_w8a8.cli.diagnosis.CASES", [("int_mm", "int8_convrot")])
    code, result, rows = doctor(capsys, *SMALL)
    assert (code, rows["int_mm", "int8_convrot"]["state"]) == (1, "ok")
    assert result["warnings"][0].startswith("not using quantize_triton")


@pytest.mark.parametrize("bad", ["--device cuda:99", "--device meta", "--shape 0 8 8", "--shape 1 1000000 1000000"])
def test_bad_arguments_are_usage_errors(capsys, bad):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *bad.split()])
    assert bad.split()[0] + ":" in capsys.readouterr().err


def test_an_odd_shape_still_gets_a_report(capsys):
    code, _, rows = doctor(capsys, "doctor", "--device", "cpu", "--shape", "1", "7", "9")
    assert (code, rows["sparse", "int8_row"]["state"]) == (0, "unavailable")


@pytest.mark.gpu
def test_on_the_gpu_nothing_fails(capsys):
    code, result, rows = doctor(capsys, "doctor", "--shape", "300", "512", "1024")
    assert code == 0, result
    assert rows["dequant", "int8_convrot"]["state"] == "ok"
