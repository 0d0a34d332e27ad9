"""`w8a8 convert` and `w8a8 inspect`, as typed."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.checkpoint.container import open_tensor_file
from comfyui_w8a8.ops.checkpoint.reader import read_checkpoint
from comfyui_w8a8.ops.schemes import dequantize
from support import layouts, memory, processes

Q = "blocks.0.attn.q.weight"


@pytest.fixture
def w8a8(capsys):
    def run(*arguments, status=0):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in arguments and not status else err if status else out

    return run


@pytest.fixture
def source(tmp_path):
    return layouts.save(tmp_path / "modèle.safetensors", layouts.network(), {"license": "MIT"})


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.safetensors"


def stored(path):
    return read_checkpoint(open_tensor_file(path))


def test_convert_names_an_option_that_does_nothing(w8a8, source, target):
    assert "sparse_fraction does nothing unless" in w8a8("convert", source, target, "--sparse-fraction", 0.5)


def test_convert_quantizes_the_blocks_and_copies_the_rest(w8a8, source, target):
    assert "may not open this file" in w8a8("convert", source, target)  # ComfyUI knows no such architecture
    result, original = stored(target), load_file(source)
    assert result.metadata["license"] == "MIT"
    assert sorted(result.names) == sorted(original) and len(result.layers) == 6
    assert all(torch.equal(entry.read(), original[key]) for key, entry in result.tensors.items())
    for key, layer in result.layers.items():
        assert 0 < (dequantize(layer.load()) - original[key]).norm() < 0.01 * original[key].float().norm()
    summary = w8a8("inspect", target, "--json")
    assert summary["layouts"] == {"ComfyUI INT8": 6} and summary["stock_comfyui"] == "unknown"
    assert summary["schemes"] == {"int8_convrot": 6, "bfloat16": 2}


def test_options_reach_the_layers(w8a8, source, target):
    options = ["--exclude", "Blocks.0.mlp, typo", "--exclude", "blocks.1", "--overrides", "*.q = int4_weight"]
    result = w8a8("convert", source, target, *options, "--scheme", "int8_row", "--json")
    assert {layer["name"]: layer["scheme"] for layer in result["layers"] if layer["scheme"] != "float"} == {
        "blocks.0.attn.q": "int4_weight",
        "blocks.2.attn.q": "int4_weight",
        "blocks.2.mlp.up": "int8_row",
    }
    assert "'typo' matches no" in result["warnings"][0]
    assert result["stock_comfyui"] == w8a8("inspect", target, "--json")["stock_comfyui"] == "refuses"


def test_sparse_conversion_warns(w8a8, source, target):
    assert w8a8("convert", source, target, "--backend", "sparse", "--sparse-min-k", "0").startswith("Warning:")
    assert w8a8("inspect", target, "--json")["schemes"]["int8_row 2:4"] == 6


def test_foreign_int8_is_rewritten_with_its_codes_unless_asked(w8a8, tmp_path, target):
    tensors, expected = layouts.encode(layouts.network(), lambda key: "bitsandbytes" if "mlp" in key else "fast quarot")
    source = layouts.save(tmp_path / "foreign.safetensors", tensors, prefix="diffusion_model.")
    assert "bitsandbytes (3 layers)" in (text := w8a8("inspect", source)) and "does not open it" in text
    assert "already quantized" in w8a8("convert", source, target, "--scheme", "int8_tensor")
    assert torch.equal(load_file(target)[Q], tensors[Q])
    assert w8a8("inspect", target, "--json")["layouts"] == {"ComfyUI INT8": 6}
    w8a8("convert", source, target, "--scheme", "int8_tensor", "--requantize", "--overwrite", "--exclude", "blocks.0")
    assert w8a8("inspect", target, "--json")["schemes"] == {"int8_tensor": 4, "float32": 2, "bfloat16": 2}
    torch.testing.assert_close(load_file(target)[Q], expected[Q])


def test_only_the_network_of_an_all_in_one_file_is_quantized(w8a8, tmp_path, target):
    parts = ("model.diffusion_model.", "text_encoders.")
    tensors = {prefix + key: value for prefix in parts for key, value in layouts.network().items()}
    w8a8("convert", layouts.save(tmp_path / "all.safetensors", tensors), target)
    result = load_file(target)
    assert result[parts[0] + Q].dtype == torch.int8 and torch.equal(result[parts[1] + Q], tensors[parts[1] + Q])


def test_nothing_is_overwritten_unasked(w8a8, source, target):
    before = source.read_bytes()
    target.write_bytes(b"mine")
    assert "--overwrite" in w8a8("convert", source, target, status=1)
    assert "source itself" in w8a8("convert", source, source.parent / "." / source.name, "--overwrite", status=1)
    assert target.read_bytes() == b"mine" and source.read_bytes() == before


def test_failures_say_why_and_write_nothing(w8a8, source, target, tmp_path):
    assert "Use one of" in w8a8("convert", source, target, "--scheme", "int9", status=2)
    assert "must end in .safetensors" in w8a8("convert", source, tmp_path / "out.pt", status=2)
    assert "no layer to quantize" in w8a8("convert", source, target, "--min-features", "9999", status=1)
    assert "needs an input scale" in w8a8("convert", source, target, "--scheme", "fp8_static", status=1)
    assert "was not written" in w8a8("convert", source, tmp_path / "absent" / target.name, status=1)
    assert "absent.safetensors: cannot be read" in w8a8("inspect", tmp_path / "absent.safetensors", status=1)
    layouts.save(source, layouts.network() | {Q: torch.full((256, 256), torch.nan)})
    assert "blocks.0.attn.q' has NaN" in w8a8("convert", source, target, status=1)
    source.write_bytes(source.read_bytes()[:-1])
    assert "truncated" in w8a8("inspect", source, status=1)
    assert list(tmp_path.iterdir()) == [source]


def test_a_pickled_type_that_no_file_can_hold(w8a8, tmp_path, target):
    torch.save(layouts.network() | {"freqs": torch.zeros(2, dtype=torch.complex128)}, source := tmp_path / "model.pth")
    assert "tensor freqs has the unknown type" in w8a8("convert", source, target, status=1)


def test_a_full_gpu_gets_a_remedy(w8a8, source, target, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("comfyui_w8a8.ops.convert.pipeline.quantize_layer", full)
    assert "--device cpu" in w8a8("convert", source, target, status=1)
    assert list(target.parent.iterdir()) == [source]


def test_a_full_disk_leaves_no_file(w8a8, source, target):
    resource = pytest.importorskip("resource", reason="limits the size of files, which Windows cannot")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
    try:
        message = w8a8("convert", source, target, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "out.safetensors: was not written" in message
    assert list(target.parent.iterdir()) == [source]


def test_a_killed_conversion_leaves_no_file_under_its_name(source, target):
    stall = f"""
import sys; sys.path.insert(0, {str(processes.TESTS)!r})
from support import bootstrap; bootstrap.load_pack()
from pathlib import Path
from comfyui_w8a8.ops.checkpoint.convert import Options, convert_file
step = lambda: (print(flush=True), input())
convert_file(Path(sys.argv[1]), Path(sys.argv[2]), Options(), progress=lambda total: step)
"""
    before = source.read_bytes()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", stall, source, target], **pipes) as child:
        child.stdin.write(b"\n" * 10)
        child.stdin.flush()
        assert all(child.stdout.readline() for _ in range(11))
        child.kill()
    assert [path.suffix for path in target.parent.iterdir() if path != source] == [".partial"]
    assert source.read_bytes() == before


@memory.needs_linux
def test_convert_holds_a_few_layers_and_needs_no_comfyui(source, target, tmp_path):
    block = layouts.network(1, 1024)
    state = {key.replace(".0.", f".{index}."): value for index in range(48) for key, value in block.items()}
    large = layouts.save(tmp_path / "large.safetensors", state)
    measure = """
from support import memory
bootstrap.load_pack()
from comfyui_w8a8.cli.main import main
convert = lambda source: main(["convert", source, sys.argv[3], "--overwrite", "--device", "cpu"])
convert(sys.argv[1])
status, peak = memory.peak_growth(lambda: convert(sys.argv[2]))
assert status == 0 and "comfy" not in sys.modules
print(peak)
"""
    peak = int(processes.script(measure, source, large, target).split()[-1])
    layer_in_float32 = 2 * state["blocks.0.mlp.up.weight"].nbytes
    print(f"peak {peak / 1e6:.0f} MB for a file of {large.stat().st_size / 1e6:.0f} MB")
    assert peak < 8 * layer_in_float32 < large.stat().st_size / 4


@pytest.mark.parametrize("command", ["convert", "inspect", "doctor"])
def test_help(command, w8a8):
    assert command in w8a8("--help") and "--json" in w8a8(command, "--help")
