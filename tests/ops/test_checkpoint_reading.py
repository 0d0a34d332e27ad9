"""Every layout decodes to the weight that its writer meant, and every damaged file is refused by name."""

import json
import math
import random

import pytest
import torch

from comfyui_w8a8.ops.checkpoint.config import MAX_CONFIG_BYTES
from comfyui_w8a8.ops.checkpoint.container import MAX_HEADER_BYTES, CheckpointError, open_tensor_file
from comfyui_w8a8.ops.checkpoint.joining import Rows, join
from comfyui_w8a8.ops.checkpoint.reader import read_checkpoint
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import dequantize
from support import layouts
from support.layouts import LAYOUTS, NATIVE, config, matrix, save

LAYER = "blocks.0.q"
KEY = f"{LAYER}.weight"


def read(path):
    return read_checkpoint(open_tensor_file(path))


def one_layer(folder, parts, metadata=None):
    return save(folder / "model.safetensors", {k: v for k, v in parts.items() if v is not None}, metadata, f"{LAYER}.")


def header(values, name=LAYER):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {name: values}})}


def assert_decodes(layer, expected):
    torch.testing.assert_close(dequantize(layer.load()), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_keeps_its_codes_and_computes_its_weight(name, tmp_path):
    write, scheme = LAYOUTS[name]
    parts, expected = write(matrix())
    checkpoint = read(one_layer(tmp_path, parts))
    weight = checkpoint.layers[KEY].load()
    assert weight.format.scheme == scheme
    assert not checkpoint.tensors
    assert torch.equal(weight.codes.float(), max(parts.values(), key=torch.numel).float())
    assert_decodes(checkpoint.layers[KEY], expected)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(40, 256, generator=torch.Generator().manual_seed(0))
    y = Runner(LAYER, weight.format)(x.to(device, torch.bfloat16), weight.to(device), None).float().cpu()
    assert (y - x @ expected.T).norm() < (0.04 if "fp8" in scheme else 0.015) * y.norm()


@pytest.mark.parametrize("seed", range(12))
def test_mixed_files_with_any_prefix_and_shape(seed, tmp_path):
    rng = random.Random(seed)
    shapes = [(rng.choice([1, 7, 128, 200, 256, 257]), rng.choice([256, 512])) for _ in range(10)]
    state = {f"blocks.{index}.q.weight": matrix(*shape, seed=index) for index, shape in enumerate(shapes)}
    tensors, expected = layouts.encode(state, lambda key: rng.choice([None, *LAYOUTS]))
    prefix = rng.choice(["", "model.diffusion_model.", "net.", "some.wrapper."])
    checkpoint = read(save(tmp_path / "mixed.safetensors", tensors, prefix=prefix)).under(prefix)
    assert sorted(checkpoint.names) == sorted(state)
    for key, layer in checkpoint.layers.items():
        assert_decodes(layer, expected[key])


def test_ragged_blocks_and_a_transposed_row_scale(tmp_path):
    parts, expected = layouts.turbodiffusion(matrix(200, 300))
    assert_decodes(read(one_layer(tmp_path, parts)).layers[KEY], expected)
    parts, expected = layouts.scaled(matrix(), shape=(1, -1), kind=torch.float64)
    assert_decodes(read(one_layer(tmp_path, parts)).layers[KEY], expected)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("listed_with", ["", "model.diffusion_model."])
def test_config_in_the_header_alone(prefix, listed_with, tmp_path):
    tensors, expected = layouts.encode(layouts.network(), lambda key: "native convrot")
    names = [key.removesuffix(".comfy_quant") for key in tensors if key.endswith(".comfy_quant")]
    listing = {"layers": {listed_with + name: NATIVE | {"convrot": True} for name in names}}
    tensors = {key: value for key, value in tensors.items() if not key.endswith(".comfy_quant")}
    path = save(tmp_path / "header.safetensors", tensors, {"_quantization_metadata": json.dumps(listing)}, prefix)
    for name in names:
        assert_decodes(read(path).under(prefix).layers[f"{name}.weight"], expected[f"{name}.weight"])


def test_scale_and_config_under_another_prefix(tmp_path):
    parts, expected = LAYOUTS["fast convrot"][0](matrix())
    tensors = {f"{'' if word == 'weight' else 'model.'}{LAYER}.{word}": part for word, part in parts.items()}
    assert_decodes(read(save(tmp_path / "stray.safetensors", tensors)).layers[KEY], expected)


def test_fp8_stored_as_bytes_and_a_scaled_convolution(tmp_path):
    parts, expected = LAYOUTS["fp8"][0](matrix())
    assert_decodes(
        read(one_layer(tmp_path, parts | {"weight": parts["weight"].view(torch.uint8)})).layers[KEY], expected
    )
    convolution = parts | {"weight": parts["weight"].reshape(192, 64, 2, 2)}
    assert torch.equal(read(one_layer(tmp_path, convolution)).tensors[KEY].read().flatten(1), expected)


def test_real_bitsandbytes_state_dict(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(256, 192, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": matrix()})
    stored = read(one_layer(tmp_path, layer.to("cpu").state_dict())).layers[KEY]
    assert stored.layout == "bitsandbytes"
    assert 0 < (dequantize(stored.load()) - matrix()).norm() < 0.01 * matrix().norm()


def test_formats_of_comfyui_pass_through(tmp_path):
    parts = {
        "weight": torch.ones(8, 16, dtype=torch.int8),
        "weight_scale": torch.ones(8),
        "weight_s_rel": torch.ones(3),
    }
    checkpoint = read(one_layer(tmp_path, parts, header({"format": "asym_w4a8_int8"})))
    assert checkpoint.comfy_layers == {KEY: "asym_w4a8_int8"} and not checkpoint.layers
    assert all(torch.equal(checkpoint.tensors[f"{LAYER}.{word}"].read(), part) for word, part in parts.items())
    assert json.loads(bytes(checkpoint.tensors[f"{LAYER}.comfy_quant"].read())) == {"format": "asym_w4a8_int8"}


def _bytes(data):
    return {"comfy_quant": torch.tensor(list(data), dtype=torch.uint8)}


DAMAGE = {
    "scale is missing": {"weight_scale": None},
    "NaN or infinite": {"weight_scale": torch.full((192, 1), math.inf)},
    "negative": {"weight_scale": -torch.ones(192, 1)},
    "not a float type": {"weight_scale": torch.ones(192, 1, dtype=torch.int32)},
    r"scale is \[256\]": {"weight_scale": torch.ones(256)},
    r"scale is \[0\]": {"weight_scale": torch.ones(0)},
    r"scale is \[192, 2\]": {"weight_scale": torch.ones(192, 2)},
    r"scale is \[1, 256\]": {"weight": torch.ones(256, 256, dtype=torch.int8), "weight_scale": torch.ones(1, 256)},
    "blocks of 64": {"weight_scale": torch.ones(2, 2), **config({"format": "int8_blockwise", "group_size": 64})},
    "not valid JSON": _bytes(b'{"format": '),
    "not a JSON object": _bytes(b"[1]"),
    "the limit is 65,536": _bytes(b" " * (MAX_CONFIG_BYTES + 1)),
    "'int3_magic' is unknown": config({"format": "int3_magic"}),
    "not of type bool": config(NATIVE | {"convrot": "false"}),
    "not a size": config(NATIVE | {"convrot": True, "convrot_groupsize": 0}),
    "rotation group is 1024": config(NATIVE | {"convrot": True, "convrot_groupsize": 1024}),
    "says float8_e4m3fn": config({"format": "float8_e4m3fn"}),
    "says int8_tensorwise": {"weight": matrix()},
    "no config says how it is packed": {"weight": torch.ones(192, 128, dtype=torch.uint8), "comfy_quant": None},
    "not a matrix of codes": {"weight": matrix(), "comfy_quant": None},
    "weight is missing": {"weight": None},
    "old GPU tiling": {"weight_format": torch.tensor(3, dtype=torch.uint8)},
    "not an orthogonal matrix": {"quarot_hadamard": torch.ones(128, 128)},
    "rotation that belongs with it": {"hadanorm_sigma": torch.ones(256)},
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_layer_is_named(cause, tmp_path):
    parts, _ = layouts.scaled(matrix(), NATIVE)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: layer {LAYER}: .*{cause}"):
        read(one_layer(tmp_path, parts | DAMAGE[cause]))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (header(NATIVE), f"layer {LAYER}: the header contradicts .* rotation is none"),
        (header({"format": "int8_blockwise", "convrot": True}), "contradicts .* format is int8_blockwise"),
        (header([1]), "not a JSON object"),
        ({"_quantization_metadata": "{"}, "not valid JSON"),
        ({"_quantization_metadata": "{}"}, "no table of layers"),
    ],
)
def test_bad_header_config(metadata, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        read(one_layer(tmp_path, LAYOUTS["native convrot"][0](matrix())[0], metadata))


def test_legacy_fp8_layer_that_lost_its_scale(tmp_path):
    tensors, _ = layouts.encode(layouts.network(), lambda key: "fp8 legacy")
    tensors["img_in.weight"] = tensors["img_in.weight"].to(layouts.E4M3)  # a plain cast, which needs none
    assert "img_in.weight" in read(save(tmp_path / "whole.safetensors", tensors)).tensors
    del tensors["blocks.1.attn.q.scale_weight"]
    with pytest.raises(CheckpointError, match=r"blocks\.1\.attn\.q: .*scale is missing"):
        read(save(tmp_path / "broken.safetensors", tensors))


@pytest.mark.parametrize("ending", [".lora_down.weight", ".lora_A.default.weight", ".lokr_w1"])
def test_lora_is_not_a_model(ending, tmp_path):
    with pytest.raises(CheckpointError, match="is a LoRA"):
        read(save(tmp_path / "style.safetensors", {LAYER + ending: matrix(), f"{LAYER}.alpha": torch.ones(())}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "only 0 bytes"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "the limit is 100,000,000"),
        ((50).to_bytes(8, "little") + b"{}", "truncated inside its header"),
        ((3).to_bytes(8, "little") + b"{,}", "not valid JSON"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (b"PK\x03\x04" + bytes(20), "truncated or damaged"),
    ],
)
def test_files_that_are_no_model(content, cause, tmp_path):
    (tmp_path / "x.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"x\.safetensors: .*{cause}"):
        read(tmp_path / "x.safetensors")


def test_any_truncation_or_header_damage_is_a_clear_error(tmp_path):
    path = one_layer(tmp_path, LAYOUTS["native convrot"][0](matrix(8))[0])
    whole, rng = path.read_bytes(), random.Random(0)
    for cut in rng.sample(range(9, len(whole)), 60):
        path.write_bytes(whole[:cut])
        with pytest.raises(CheckpointError, match="truncated"):
            read(path)
    refused = 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.randrange(8 + int.from_bytes(whole[:8], "little"))] = rng.choice(b'0189-."[]{}F \xff')
        path.write_bytes(damaged)
        try:
            assert read(path).layers[KEY].load().codes.shape == (8, 256)
        except CheckpointError:
            refused += 1
    assert refused > 300


class NotATensor:
    pass


def test_pickles_load_weights_only(tmp_path):
    parts, expected = layouts.turbodiffusion(matrix())
    state = {f"blocks.0._checkpoint_wrapped_module.q.{word}": part for word, part in parts.items()}
    torch.save({"state_dict": state, "step": 3}, tmp_path / "quant.pth")
    assert_decodes(read(tmp_path / "quant.pth").layers[KEY], expected)
    torch.save(state | {"extra": NotATensor()}, tmp_path / "other.pth")
    with pytest.raises(CheckpointError, match="holds more than tensors"):
        read(tmp_path / "other.pth")


@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
def test_joined_rows_decode_as_their_parts(seed, tmp_path):
    rng, name = random.Random(seed), list(LAYOUTS)[seed]
    state = {f"blocks.{index}.q.weight": matrix(256, seed=index) * (index + 1) for index in range(3)}
    for alike in (True, False):
        tensors, expected = layouts.encode(state, lambda key, alike=alike: name if alike else rng.choice(list(LAYOUTS)))
        layers = read(save(tmp_path / f"{alike}.safetensors", tensors)).layers
        spans = [(0, 256), (128, 256), (0, 128)] if alike else [sorted(rng.sample(range(257), 2)) for _ in state]
        joined = join([Rows(layers[key], *span) for key, span in zip(state, spans, strict=True)])
        whole = torch.cat([expected[key][start:stop] for key, (start, stop) in zip(state, spans, strict=True)])
        if alike and "hadanorm" not in name:  # whose parts each scale the input in their own way
            assert_decodes(joined, whole)
        else:
            entry = joined.decoded() if hasattr(joined, "decoded") else joined
            torch.testing.assert_close(entry.read(), whole, rtol=1e-5, atol=1e-6)
