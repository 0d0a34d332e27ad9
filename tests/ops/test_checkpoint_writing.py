"""Any quantized weight reloads bit for bit, and a failed write leaves nothing behind."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from comfyui_w8a8.ops.checkpoint.container import DTYPES, CheckpointError, open_tensor_file
from comfyui_w8a8.ops.checkpoint.reader import read_checkpoint
from comfyui_w8a8.ops.checkpoint.saving import save_model
from comfyui_w8a8.ops.checkpoint.writer import write_tensors
from comfyui_w8a8.ops.schemes import SCHEMES, plan_format, quantize
from comfyui_w8a8.ops.sparsity import magnitude_mask
from support import layouts
from support.layouts import LAYOUTS, matrix

KEY = "blocks.0.q.weight"


def write(path, weight):
    return save_model(path, {}, {KEY: lambda: weight}, {}, overwrite=True)


def read(path):
    return read_checkpoint(open_tensor_file(path)).layers[KEY].load()


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (a, b)))


def assert_round_trip(path, weight):
    write(path, weight)
    again = read(path)
    assert again.format == weight.format
    assert again.tensors().keys() == weight.tensors().keys()
    assert all(same_bits(tensor, again.tensors()[name]) for name, tensor in weight.tensors().items())


def sparse_weight(scheme="int8_row", **changes):
    fmt = replace(plan_format(scheme, 192, 256), sparse=True, **changes)
    weight = quantize(matrix() * magnitude_mask(matrix()), fmt)
    return replace(weight, down=matrix(8, 256).bfloat16(), up=matrix(192, 8).bfloat16())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("seed", range(3))
def test_every_scheme_round_trips(scheme, seed, tmp_path):
    rng = random.Random(f"{scheme}{seed}")
    n, k = rng.choice([2, 96, 130, 256]), rng.choice([128, 192, 320, 512])
    fmt = plan_format(scheme, n, k)
    if scheme in ("int4_weight", "int8_weight"):
        fmt = replace(fmt, group=[0, 32, 128][seed])
    weight = quantize(matrix(n, k, seed), fmt)
    if scheme == "fp8_static":
        weight = replace(weight, input_scale=torch.tensor(0.03))
    assert_round_trip(tmp_path / "a.safetensors", weight)


@pytest.mark.parametrize("scheme", ["int8_row", "int8_tensor", "int8_weight", "int4_weight"])
def test_sparse_weights_round_trip_with_their_correction(scheme, tmp_path):
    assert_round_trip(tmp_path / "a.safetensors", sparse_weight(scheme))


@pytest.mark.parametrize("name", LAYOUTS)
def test_foreign_layouts_round_trip(name, tmp_path):
    source = layouts.save(tmp_path / "a.safetensors", LAYOUTS[name][0](matrix())[0], prefix="blocks.0.q.")
    assert_round_trip(tmp_path / "b.safetensors", read(source))


def test_dense_int8_is_written_in_the_native_layout(tmp_path):
    path = tmp_path / "a.safetensors"
    weight = quantize(matrix(192, 320), plan_format("int8_convrot", 192, 320))
    metadata = {"config": '{"é": 1}', "_quantization_metadata": "stale"}
    assert save_model(path, {}, {KEY: lambda: weight}, metadata).pack_layers == 0
    tensors = load_file(path)
    assert json.loads(bytes(tensors.pop("blocks.0.q.comfy_quant"))) == {
        "format": "int8_tensorwise",
        "convrot": True,
        "convrot_groupsize": 64,
    }
    assert {key: (value.dtype, value.shape) for key, value in tensors.items()} == {
        KEY: (torch.int8, (192, 320)),
        f"{KEY}_scale": (torch.float32, (192, 1)),
    }
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"config": '{"é": 1}', "w8a8_version": "1"}


@pytest.mark.parametrize(
    ("tensors", "values", "cause"),
    [
        ({}, {"version": 2}, "version 2 .* update the pack"),
        ({}, {"scheme": "int2"}, "scheme int2 is unknown"),
        ({}, {"in_features": 2**30}, "too small"),
        ({}, {"in_features": 128}, "does not fit"),
        ({}, {"out_features": "192"}, "no valid out_features"),
        ({}, {"rotation": 32}, "not a valid one"),
        ({}, {"sparse": False}, "does not fit"),
        ({"_meta": None}, {}, "weight_meta is missing"),
        ({"_up": None}, {}, "weight_up is missing"),
        ({"_up": None, "_down": None}, {}, "weight_down is missing"),
        ({"_input_gain": torch.ones(256)}, {}, "weight_input_gain that its config does not list"),
        ({"_scale": -torch.ones(192, 1)}, {}, "negative"),
        ({"_meta": torch.zeros(192, 32, dtype=torch.uint8)}, {}, "not a 2:4 pattern"),
        ({"_scale": torch.full((192, 1), torch.nan)}, {}, "NaN"),
        ({"_scale": torch.ones(191, 1)}, {}, "weight_scale .* does not fit"),
    ],
)
def test_damage_to_our_own_layout_is_refused(tensors, values, cause, tmp_path):
    state = load_file(write(tmp_path / "a.safetensors", sparse_weight()).path)
    state |= {KEY + suffix: tensor for suffix, tensor in tensors.items()}
    settings = json.loads(bytes(state["blocks.0.q.comfy_quant"])) | values
    state["blocks.0.q.comfy_quant"] = layouts.config(settings)["comfy_quant"]
    with pytest.raises(CheckpointError, match=rf"layer blocks\.0\.q: .*{cause}"):
        read(layouts.save(tmp_path / "b.safetensors", {k: v for k, v in state.items() if v is not None}))


@pytest.mark.parametrize("seed", range(8))
def test_container_agrees_with_the_safetensors_library(seed, tmp_path):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors = {}
    for index in range(20):
        dtype = DTYPES[rng.choice(["F64", "F32", "F16", "BF16", "F8_E4M3", "I64", "I8", "U8", "BOOL"])]
        shape = [rng.choice([0, 1, 3, 8, 17]) for _ in range(rng.randrange(4))]
        tensor = torch.randn(shape, generator=generator).mul(9).abs().to(dtype)
        tensors[f'é "{index}"\n'] = tensor.T if tensor.ndim == 2 else tensor
    ours = tmp_path / "ours.safetensors"
    assert write_tensors(ours, tensors.items(), tensors, {"note": "☃"}) == ours.stat().st_size
    theirs = open_tensor_file(layouts.save(tmp_path / "theirs.safetensors", tensors))
    for loaded in (load_file(ours), {key: entry.read() for key, entry in theirs.entries.items()}):
        assert loaded.keys() == tensors.keys()
        assert all(
            loaded[k].dtype == t.dtype and torch.equal(loaded[k].double(), t.double()) for k, t in tensors.items()
        )
    data = ours.read_bytes()
    base = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:base])
    assert all((base + entries[key]["data_offsets"][0]) % t.element_size() == 0 for key, t in tensors.items())


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_write_that_stops_leaves_the_old_file(error, tmp_path):
    path = tmp_path / "a.safetensors"
    path.write_bytes(b"old")

    def tensors():
        yield "a", matrix()
        assert path.read_bytes() == b"old"
        raise error

    with pytest.raises(error):
        write_tensors(path, tensors(), ["a"], {}, overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    path = tmp_path / "a.safetensors"

    def tensors():
        path.write_bytes(b"theirs")
        yield "a", matrix()

    with pytest.raises(CheckpointError, match="already exists"):
        write_tensors(path, tensors(), ["a"], {})
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"theirs"
