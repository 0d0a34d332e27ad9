"""Other tools' files, damage, shards and awkward names, as the command meets them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from comfyui_w8a8 import load_quantized
from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.checkpoint import contents, writer
from comfyui_w8a8.ops.checkpoint import layouts as stored_layouts
from comfyui_w8a8.ops.checkpoint.container import CheckpointError, open_tensor_file
from comfyui_w8a8.ops.checkpoint.damage import is_finite
from comfyui_w8a8.ops.checkpoint.reader import read_checkpoint
from support import layouts, processes
from support.layouts import LAYOUTS, NATIVE, config, matrix

LAYER = "blocks.0.attn.q"
Q = f"{LAYER}.weight"


@pytest.fixture
def w8a8(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        text = "".join(capsys.readouterr())
        assert code == status, text
        return text

    return run


def write(tensors, metadata=None):
    return layouts.save(Path("in.safetensors"), tensors, metadata)


def with_layer(parts):
    rest = {key: value for key, value in layouts.network().items() if key != Q}
    return rest | {f"{LAYER}.{word}": part for word, part in parts.items()}


def read(path):
    return read_checkpoint(open_tensor_file(path))


def refused(w8a8, source, cause):
    assert cause in w8a8("inspect", source, "--verify", status=1)
    assert cause in w8a8("convert", source, "out.safetensors", status=1)
    assert not list(Path().glob("out*")) and not list(Path().glob("*.partial"))


CODES, PACKED, SCALE = (
    torch.ones(256, 256, dtype=torch.int8),
    torch.ones(256, 128, dtype=torch.uint8),
    torch.ones(256, 1),
)
UNREADABLE = {
    "NF4": {"weight": PACKED, "weight.absmax": SCALE},
    "quanto's packed": {"weight._data._data": PACKED, "weight._scale": SCALE, "weight._shift": SCALE},
    "GPTQ": {"qweight": PACKED.int(), "scales": SCALE},
    "compressed-tensors": {"weight_packed": PACKED.int(), "weight_scale": SCALE},
    "SDNQ": {"weight": CODES, "scale": SCALE},
    "_weight_zero_point": {"_weight_qdata": CODES, "_weight_scale": SCALE, "_weight_zero_point": CODES[:, :1]},
    "v_input.weight": {"weight": CODES, "weight_scale": SCALE, "v_input.weight": matrix(), **config(NATIVE)},
    "it has a mystery": {"weight": CODES, "weight_scale": SCALE, "mystery": SCALE},
    "scales that differ": {"weight": CODES, "weight_scale": SCALE, "scale_weight": 2 * SCALE},
    "q.w8 holds torch.int8 codes": {"w8": CODES, "s8": SCALE},
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_what_cannot_be_read_is_refused_by_name(cause, w8a8):
    refused(w8a8, write(with_layer(UNREADABLE[cause])), cause)


def test_real_nf4_is_refused(w8a8):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(256, 256, quant_type="nf4").to("cpu")
    refused(w8a8, write(with_layer(layer.state_dict())), f"layer {LAYER}: it is in bitsandbytes' 4-bit format")


def test_torchao_is_rewritten_without_its_header_unless_it_is_packed(w8a8):
    parts, _ = layouts.torchao(matrix(256))
    header = {Q: json.dumps({"_type": "Int8Tensor"}), "tensor_names": "[]", "license": "MIT"}
    refused(w8a8, write(with_layer(parts), header | {Q: json.dumps({"_type": "Int4Tensor"})}), "torchao's Int4Tensor")
    assert "torchao (1 layers)" in w8a8("inspect", write(with_layer(parts), header))
    w8a8("convert", "in.safetensors", "out.safetensors")
    assert read("out.safetensors").metadata.keys() == {"license", "w8a8_version"}
    assert torch.equal(load_file("out.safetensors")[Q], parts["_weight_qdata"])


def test_sdnq_is_read_only_where_its_settings_say_that_it_is_plain(w8a8):
    parts, expected = layouts.scaled(matrix(256), key="scale")
    settings = {"quant_method": "sdnq", "use_hadamard": False}
    Path("config.json").write_text(json.dumps({"quantization_config": settings}))
    torch.testing.assert_close(read(write(with_layer(parts))).layers[Q].decoded().read(), expected)
    refused(w8a8, write(with_layer(parts | {"scale": parts["scale"].T})), "transposed")
    refused(w8a8, write(with_layer(parts | {"svd_up": matrix()})), "it has a svd_up")
    Path("quantization_config.json").write_text(json.dumps(settings | {"use_hadamard": True}))
    refused(w8a8, write(with_layer(parts)), "SDNQ's layout, with use_hadamard")


def test_load_quantized_finds_nan_among_fp8_codes(w8a8):
    parts, _ = LAYOUTS["fp8"][0](matrix())
    parts["weight"].view(torch.uint8)[3, 4] = 0x7F
    module = torch.nn.Sequential(torch.nn.Linear(256, 192, bias=False))
    with pytest.raises(CheckpointError, match=r"tensor 0\.weight has NaN"):
        load_quantized(module, write({f"0.{word}": part for word, part in parts.items()}))


def test_a_convolution_of_quanto_is_decoded(w8a8):
    parts, expected = layouts.quanto(matrix())
    parts["weight._data"] = parts["weight._data"].reshape(192, 64, 2, 2)
    parts["weight._scale"] = parts["weight._scale"].reshape(192, 1, 1, 1)
    tensors = read(write({f"conv.{word}": part for word, part in parts.items()})).tensors
    assert list(tensors) == ["conv.weight"] and torch.equal(tensors["conv.weight"].read().flatten(1), expected)


def test_extra_tensors_of_a_float_layer_are_passed_on_and_named(w8a8):
    extras = {f"{LAYER}.gain": torch.ones(3), "blocks.1.attn.q.smooth_scale": torch.ones(256)}
    text = w8a8("convert", write(layouts.network() | extras), "out.safetensors")
    assert f"may not use it: {LAYER}.gain." in text and "another quantizer's smooth_scale): blocks.1.attn.q" in text
    assert extras.keys() < load_file("out.safetensors").keys() and f"{LAYER}.gain" in w8a8("inspect", "out.safetensors")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_fnuz(dtype, w8a8):
    parts, expected = layouts.scaled(matrix(256), dtype=dtype)
    plain = matrix().to(dtype)
    w8a8("convert", write(with_layer(parts) | {"head.weight": plain}), "out.safetensors")
    result = read("out.safetensors")
    torch.testing.assert_close(result.layers[Q].decoded().read(), expected, rtol=0, atol=2e-6)
    assert torch.equal(result.tensors["head.weight"].read().float(), plain.float())


def test_fp8_is_decoded_on_the_cpu_for_a_device_without_it(w8a8, monkeypatch):
    parts, expected = LAYOUTS["fp8"][0](matrix(256))
    layer = read(write(with_layer(parts))).layers[Q]
    assert layer.decoded("meta").read().is_meta
    monkeypatch.setattr(contents, "device_holds", lambda device, dtype: False)
    assert torch.equal(layer.decoded("meta").read(), expected)


@pytest.mark.parametrize("dtype", [layouts.E4M3, layouts.E5M2])
def test_every_fp8_code_is_told_rightly(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert [is_finite(codes[at : at + 1]) for at in range(256)] == codes.float().isfinite().tolist()


@pytest.mark.parametrize("key", [f"{LAYER}.bias", "img_in.weight"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_values_that_are_not_finite(key, value, w8a8):
    state = layouts.network() | {"attn_mask": torch.full((4, 4), -torch.inf)}
    w8a8("inspect", write(state), "--verify")
    state[key].view(-1)[100] = value
    refused(w8a8, write(state), f"tensor {key} has NaN or infinite values")


@pytest.mark.parametrize("gap", [(0.75, 1), (0.3, 0.6)])
def test_an_unfinished_download_gets_a_warning(gap, w8a8):
    source = write(layouts.network())
    assert "Warning" not in w8a8("inspect", source)
    data = bytearray(source.read_bytes())
    start, stop = (int(share * len(data)) for share in gap)
    data[start:stop] = bytes(stop - start)
    source.write_bytes(data)
    for command in (["inspect", source], ["convert", source, "out.safetensors"]):
        assert "Warning: in.safetensors has only zeros in all or part of blocks." in w8a8(*command)


def test_a_lost_or_blank_config(w8a8):
    tensors, expected = layouts.encode(layouts.network(), lambda key: "native convrot")
    blank = tensors | {f"{LAYER}.comfy_quant": torch.zeros(40, dtype=torch.uint8)}
    refused(w8a8, write(blank), f"layer {LAYER}: its config holds only zeros")
    header = {"_quantization_metadata": json.dumps({"layers": {LAYER: NATIVE | {"convrot": True}}})}
    torch.testing.assert_close(read(write(blank, header)).layers[Q].decoded().read(), expected[Q])
    del tensors[f"{LAYER}.comfy_quant"]
    assert f"but none to {LAYER}." in w8a8("inspect", write(tensors))
    refused(w8a8, write(tensors, {"w8a8_version": "1"}), f"layer {LAYER}: its config is missing")


def test_inspect_builds_no_rotation_matrix(w8a8, monkeypatch):
    monkeypatch.setattr(stored_layouts, "sylvester", lambda size: pytest.fail("a matrix was built"))
    assert "1 int8_row" in w8a8("inspect", write(with_layer(LAYOUTS["sylvester convrot"][0](matrix(256))[0])))


def test_a_source_that_changes_or_goes_is_named(w8a8):
    source = write(layouts.network())
    entry = open_tensor_file(source).entries[Q]
    write(layouts.network(), {"title": "new"})
    with pytest.raises(CheckpointError, match=r"in\.safetensors: the file was changed or replaced"):
        entry.read()
    source.unlink()
    with pytest.raises(CheckpointError, match=r"in\.safetensors: can no longer be read"):
        entry.read()


def test_shards_by_folder_index_or_any_shard(w8a8):
    w8a8("convert", write(layouts.network()), "whole.safetensors")
    (folder := Path("pipeline/transformer")).mkdir(parents=True)
    shards, whole = layouts.save_shards(folder, layouts.network(), 3), load_file("whole.safetensors")
    sources = [folder.parent, folder, folder / "model.safetensors.index.json", shards[0]]
    for source in sources:
        w8a8("convert", source, "joined.safetensors", "--overwrite")
        torch.testing.assert_close(load_file("joined.safetensors"), whole, rtol=0, atol=0)
    assert "does not open it" in w8a8("inspect", shards[0])
    assert "named like one shard" in w8a8("convert", folder, shards[1], "--overwrite", status=1)
    shutil.copy("in.safetensors", folder)
    assert "several models" in w8a8("inspect", folder, status=1)
    (folder / "in.safetensors").replace(shards[1])
    assert "another shard also holds" in w8a8("inspect", folder, status=1)
    shards[1].unlink()
    for source in sources:
        refused(w8a8, source, f"lacks {shards[1].name}")


@pytest.mark.parametrize("name", ["model-{}-of-2.safetensors", "model-0000{}-of-00002 (1).safetensors"])
def test_shards_under_other_names_are_not_taken_for_the_model(name, w8a8):
    (folder := Path("unet")).mkdir()
    state = layouts.network()
    names = {key: name.format(1 + index % 2) for index, key in enumerate(state)}
    first, second = (
        layouts.save(folder / shard, {key: state[key] for key in state if names[key] == shard})
        for shard in sorted({*names.values()})
    )
    (folder / "other.index.json").write_text("{")
    (folder / f"._{first.name}").write_bytes(b"what macOS leaves on other disks")
    sources = [first, folder]
    if "(1)" not in name:
        sources.append(folder / "model.safetensors.index.fp16.json")
        sources[-1].write_text(json.dumps({"weight_map": names}))
    for source in sources:
        w8a8("convert", source, "joined.safetensors", "--overwrite")
        assert sorted(read("joined.safetensors").names) == sorted(state)
    second.unlink()
    for source in sources:
        refused(w8a8, source, f"lacks {second.name}")


def test_a_pipeline_with_two_networks_is_not_taken_for_one(w8a8):
    for name in ("transformer", "transformer_2"):
        (folder := Path("pipeline", name)).mkdir(parents=True)
        layouts.save(folder / "model.safetensors", layouts.network())
    (index := Path("pipeline/model_index.json")).write_text("{}")
    for source in (index.parent, index):
        refused(w8a8, source, "name one of transformer, transformer_2")
    shutil.rmtree(folder)
    w8a8("convert", index, "whole.safetensors")


def test_files_that_stock_comfyui_cannot_open_but_are_whole(w8a8):
    state = layouts.network()
    Path("long.safetensors").write_bytes(write(state).read_bytes() + bytes(50))
    Path("in.safetensors").rename("misnamed.ckpt")
    torch.save(state, "pickle.safetensors")
    torch.save({"model": state, "epoch": 3, "rng": torch.ones(2)}, "run.pth")
    for name in ("long.safetensors", "misnamed.ckpt", "pickle.safetensors", "run.pth"):
        assert "does not open it" in w8a8("inspect", name) and sorted(read(name).names) == sorted(state)
    assert "50 bytes after" in w8a8("inspect", "long.safetensors") and "not read: rng" in w8a8("inspect", "run.pth")
    torch.save({"model": state, "ema": state}, "run.pth")
    refused(w8a8, "run.pth", "several models (model, ema)")


def test_names_stay_plain_text(w8a8):
    name = "blocks.0.\x1b[2J\nStock ComfyUI: opens it\u202e\x9b"
    texts = [w8a8("inspect", write({f"{name}.weight": CODES}), status=1), w8a8("inspect", name, status=1)]
    source = write(layouts.network() | {f"{name}.weight": torch.zeros(4, 4), f"{LAYER}.{name}": torch.ones(1)})
    texts += [w8a8("inspect", source), w8a8("convert", source, "out.safetensors")]
    texts += [w8a8("convert", source, "no.safetensors", "--min-features", "9999", status=1)]
    texts += [w8a8("convert", source, name, status=2)]
    for text in texts:
        assert r"\x1b[2J\nStock ComfyUI: opens it\u202e\x9b" in text and not re.search("[\x1b\u202e\x9b]", text)


@pytest.mark.parametrize("name", ["\u6a21" * 300, "absent/out", "a:b", "NUL"])
def test_an_unusable_name_is_refused_before_the_source_is_opened(name, w8a8, monkeypatch):
    monkeypatch.setattr(writer, "_ON_WINDOWS", True)
    assert "was not written" in w8a8("convert", "no-source", f"{name}.safetensors", status=1)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("locks", [3, 99])
def test_a_finished_file_survives_a_lock_on_its_name(locks, w8a8, monkeypatch):
    tries, replace = [], Path.replace

    def locked(self, target):
        tries.append(self)
        if len(tries) <= locks:
            raise PermissionError(13, "in use")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", locked)
    monkeypatch.setattr(writer.time, "sleep", lambda seconds: None)
    text = w8a8("convert", write(layouts.network()), "out.safetensors", status=int(locks > 3))
    finished = tries[0] if locks > 3 else Path("out.safetensors")
    assert finished.name in text and len(read(finished).layers) == 6


def test_version(w8a8):
    name, version = w8a8("--version").split()
    assert name == "w8a8" and f'version = "{version}"' in (processes.TESTS.parent / "pyproject.toml").read_text()
