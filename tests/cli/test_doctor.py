"""`w8a8 doctor` tells working, unavailable and broken backends apart, and its exit code says so."""

import gc
import json
import sys
import weakref

import pytest
import torch

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.kernels.attention import attention_triton
from comfyui_w8a8.kernels.gemm import gemm_int_mm
from comfyui_w8a8.kernels.lora import lora_down_triton
from comfyui_w8a8.kernels.qk_rope import qk_rope_triton
from comfyui_w8a8.kernels.quantize import quantize_triton
from comfyui_w8a8.kernels.runtime.device import Card
from comfyui_w8a8.kernels.weight_only import weight_only_triton
from comfyui_w8a8.ops.diagnosis import backends, block, report
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import plan_format
from support import kernels

SMALL = ["doctor", "--device", "cpu", "--shape", "40", "128", "256"]
CPU = torch.device("cpu")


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
    monkeypatch.setattr(report, "CASES", [("int_mm", "int8_convrot")])
    monkeypatch.setattr(report, "other_kernels", lambda _: [])  # slow in Triton's interpreter, as is the block
    monkeypatch.setattr(report, "_time_block", lambda *_: ({}, []))
    code, result, rows = doctor(capsys, *SMALL)
    assert (code, rows["int_mm", "int8_convrot"]["state"]) == (1, "ok")
    assert result["warnings"][0].startswith("not using quantize_triton")


def test_it_tries_the_kernels_that_no_plain_layer_reaches(monkeypatch):
    kernels.pretend(monkeypatch, kernels.CARDS["gfx1100"])
    for module in (qk_rope_triton, lora_down_triton, weight_only_triton, attention_triton):
        monkeypatch.setattr(module, "build", lambda *_: 1 / 0)
    assert [other.state for other in backends.other_kernels(CPU)] == ["ok", *["FAILED"] * 4]
    failed = {failure.kernel for failure in report.select.failures}
    assert failed == {"qk_rope_triton", "lora_down_triton", "weight_only_triton", "attention_triton"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_three_blocks_compute_the_same_and_name_their_kernels(monkeypatch, dtype):
    pytest.importorskip("comfy_kitchen")
    monkeypatch.setattr(block, "usual_dtype", lambda _: dtype)
    plain, ours, theirs = block.TrialBlock(CPU).timings(in_comfyui=False)
    assert plain.microseconds > 0 and 0.005 < ours.error < 0.03 and 0.005 < theirs.error < 0.03
    assert ours.kernels == ("gemm_int_mm", "qk_rope_torch", "quantize_torch")
    assert theirs.kernels == ("comfy-kitchen's eager backend",)


@pytest.mark.parametrize(("ours", "said"), [(0.9, False), (1.5, True)])
def test_it_says_when_int8_is_slower_than_float(capsys, monkeypatch, ours, said):
    monkeypatch.setattr(block, "call_times", lambda calls, _: [1.0, ours, 2.0][: len(calls)])
    assert main(SMALL) == 0
    assert ("Warning: INT8 is slower than float here: a block takes 1.50 times" in capsys.readouterr().out) == said


def test_a_wrong_block_fails_although_plain_layers_pass(capsys, monkeypatch):
    monkeypatch.setattr(block, "Sink", lambda gate, residual, sink=block.Sink: sink(None, residual))
    code, result, rows = doctor(capsys, *SMALL)
    assert (code, rows["int_mm", "int8_convrot"]["state"]) == (1, "ok")
    assert result["block"]["timings"][1]["state"] == "FAILED"


def test_a_mistyped_switch_is_named(capsys, monkeypatch):
    monkeypatch.setenv("W8A8_DISABLE", "tritn")
    with pytest.raises(SystemExit, match="2"):
        main(SMALL)
    assert "W8A8_DISABLE has 'tritn'" in capsys.readouterr().err


def test_it_runs_without_comfy_kitchen(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    code, result, _ = doctor(capsys, *SMALL)
    assert (code, [row["state"] for row in result["block"]["timings"]]) == (0, ["ok", "ok", "unavailable"])


def test_comfy_kitchen_is_not_sent_to_a_matmul_that_would_end_the_process(monkeypatch):
    kernels.pretend(monkeypatch, Card("RX 7900 XTX", "gfx1100", 48, 64 << 10))
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(RuntimeError, match="crashes on a Radeon under Windows"):
        block.Kitchen(torch.device("cuda", 0), configured=True)


def test_a_card_with_no_room_for_the_block_still_gets_the_rest(capsys, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(block, "quantize", full)
    assert main(SMALL) == 0
    assert "The transformer block was not timed" in capsys.readouterr().out


def test_a_device_without_fp8_is_not_given_any(capsys, monkeypatch):
    monkeypatch.setattr(backends, "device_holds", lambda *_: False)
    assert doctor(capsys, *SMALL)[2]["tc", "fp8_dynamic"]["reason"] == "cpu has no FP8 type"


def test_afterwards_no_tensor_is_held_and_the_log_still_warns(caplog, monkeypatch):
    made = []

    def noise(*shape, make=block.noise, **options):
        made.append(weakref.ref(tensor := make(*shape, **options)))
        return tensor

    monkeypatch.setattr(block, "noise", noise)
    report.diagnose(CPU, lambda line: None, (40, 128, 256))
    gc.collect()
    assert made and not any(tensor() is not None for tensor in made)
    assert not caplog.messages
    Runner("", plan_format("int8_convrot", 128, 256)).warm_up(CPU, torch.float32)
    assert "using int_mm" in caplog.text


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
    assert [row["state"] for row in result["block"]["timings"][:2]] == ["ok", "ok"]
    assert rows["dequant", "int8_convrot"]["state"] == "ok"


@pytest.mark.gpu
def test_on_the_gpu_it_stays_within_the_room_that_the_node_makes():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    report.diagnose(kernels.DEVICE, print)
    gc.collect()
    assert torch.cuda.max_memory_allocated() - before < report.WORKSPACE_BYTES
    assert torch.cuda.memory_allocated() - before < 128 << 20  # BLAS libraries keep a workspace
