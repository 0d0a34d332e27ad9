"""GGUF files that the gguf package writes, through the loader, the commands and the patch node."""

import importlib
import os
import sys
import types
from pathlib import Path

import comfy.model_patcher
import comfy.ops
import comfy.sd
import folder_paths
import gguf
import numpy as np
import pytest
import torch

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.nodes.loader import W8A8Loader
from comfyui_w8a8.ops.checkpoint.container import CheckpointError
from comfyui_w8a8.ops.checkpoint.shards import open_model
from comfyui_w8a8.ops.checkpoint.summary import summarize
from support import files, models
from support.models import relative_error
from support.patching import gain, layers, patch_report, sample, with_lora

folder = pytest.fixture(files.folder)

Type = gguf.GGMLQuantizationType
# The package decodes the K types but cannot make them, so their codes are random. These are their float16 scales.
K_SCALES = {"Q2_K": (80, 84), "Q3_K": (108, 110), "Q4_K": (0, 4), "Q5_K": (0, 4), "Q6_K": (208, 210)}


def blocks(w, kind):
    if kind.name not in K_SCALES:
        return gguf.quants.quantize(w.float().numpy(), kind)
    data = np.random.default_rng(w.numel()).integers(
        0, 256, (w.numel() // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    first, last = K_SCALES[kind.name]
    data[:, first:last] = np.full((last - first) // 2, 1e-4, np.float16).view(np.uint8)
    return data.reshape(len(w), -1)


def write(folder, kind="Q8_0", state=None, name="model.gguf", **metadata):
    """The file, and the values that it holds. Narrow matrices are reshaped to fit the blocks, as converters do."""
    writer, values = gguf.GGUFWriter(folder.models / name, "flux"), {}
    for key, text in metadata.items():
        writer.add_string(key, text)
    for key, w in (state or models.state_dict("flux")).items():
        own, shape = Type[kind] if w.ndim == 2 else Type.F32, w.shape
        if w.ndim == 2 and shape[1] % 256:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(shape))
            w = w.reshape(-1, 256)
        data = blocks(w, own)
        writer.add_tensor(key, data, raw_dtype=own)
        values[key] = torch.from_numpy(gguf.quants.dequantize(data, own)).reshape(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder.models / name, values


def test_a_cached_start_has_the_same_codes_and_still_compares_sizes(folder):
    path, _ = write(folder, "Q4_0")
    (plain, report), _, (cached, again) = (folder.load(path, cache=cache) for cache in (False, True, True))
    assert again.startswith(f"{report}\nCache: read") and "as GGUF" in report
    assert all(torch.equal(x.quant.codes, layers(plain)[name].quant.codes) for name, x in layers(cached).items())


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", *K_SCALES])
def test_each_type_is_quantized_like_the_values_that_it_holds(kind, folder):
    path, values = write(folder, kind)
    assert all(torch.equal(entry.read().float(), values[key]) for key, entry in open_model(path).entries.items())
    model, report = folder.load(path)
    expected = layers(folder.load(folder.write(values))[0])
    assert layers(model).keys() == expected.keys() and len(expected) == 16
    assert all(torch.equal(layer.quant.codes, expected[name].quant.codes) for name, layer in layers(model).items())
    assert ("decoded from GGUF" in report) == kind.startswith("Q")
    assert ("as GGUF" in report and "int4_weight" in report) == kind.startswith("Q")


def test_the_loader_lists_it_and_the_commands_read_it(folder, capsys):
    path, values = write(folder, "Q4_0", name="model.GGUF", config="{}")
    assert path.name in W8A8Loader.define_schema().inputs[0].options
    summary = summarize(path, verify=True)
    assert list(summary.layouts) == ["GGUF Q4_0"] and summary.stock_comfyui == "refuses"
    target = folder.models / "int8.safetensors"
    assert main(["convert", str(path), str(target)]) == 0
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    for text in (capsys.readouterr().out, folder.load(path)[1]):
        assert f"and {stored / 1e6:.2f} MB as GGUF" in text and f"Weights: {stored / 1e6:.2f} MB ->" in text
    model, expected = folder.load(path)[0], sample(files.stock(values))
    assert relative_error(sample(model), expected) < 0.03
    for result in (target, folder.save(model)):
        assert open_model(result).metadata["config"] == "{}"
        assert relative_error(sample(comfy.sd.load_diffusion_model(str(result))), expected) < 0.03


def test_sizes_are_compared_only_if_the_model_has_grown(folder):
    path, _ = write(folder, "Q8_0", models.state_dict("flux", depth=3))
    assert "as GGUF" not in folder.load(path, scheme="int4_weight")[1]


@pytest.mark.parametrize("length", [4, 30, 1000, -100])
def test_a_truncated_file_is_refused(length, folder):
    path, _ = write(folder)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=r"model\.gguf: this GGUF file is truncated"):
        folder.load(path)


def test_other_causes_are_named(folder, monkeypatch):
    path, _ = write(folder, state={"token_embd.weight": torch.ones(4, 256)})
    with pytest.raises(CheckpointError, match="W8A8 Patch Text Encoder"):
        summarize(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(CheckpointError, match="pip install gguf"):
        folder.load(path)


def load_like_the_pack(path):
    """What the patch node relies on in a model from ComfyUI-GGUF. It cannot be sampled."""

    class Linear(comfy.ops.manual_cast.Linear):
        is_ggml_quantized = forward_comfy_cast_weights = lambda self, *_: None

    class Packed(torch.Tensor):
        shape = property(lambda self: vars(self).get("tensor_shape") or self.size())

        def detach(self):
            return self

    state = {key: entry.read() for key, entry in open_model(path).entries.items()}
    model = files.stock(state)
    model.__class__ = type("GGUFModelPatcher", (comfy.model_patcher.ModelPatcher,), {})
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.tensor_type != Type.F32:
            layer = model.model.diffusion_model.get_submodule(tensor.name.removesuffix(".weight"))
            layer.__class__ = Linear
            layer.weight = torch.nn.Parameter(torch.tensor(tensor.data).as_subclass(Packed), requires_grad=False)
            layer.weight.tensor_type, layer.weight.tensor_shape = tensor.tensor_type, state[tensor.name].shape
    return model


@pytest.fixture(params=["stand-in", "ComfyUI-GGUF"])
def load_with_pack(request, monkeypatch):
    if request.param == "stand-in":
        return load_like_the_pack
    root = Path(os.environ.get("COMFYUI_GGUF_PATH") or Path(folder_paths.base_path, "custom_nodes", "ComfyUI-GGUF"))
    if not root.is_dir():
        pytest.skip("ComfyUI-GGUF is neither in custom_nodes nor at COMFYUI_GGUF_PATH")
    package = types.ModuleType("comfyui_gguf")
    package.__path__ = [str(root)]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return lambda path: importlib.import_module("comfyui_gguf.nodes").UnetLoaderGGUF().load_unet(path.name)[0]


@pytest.mark.parametrize("kind", ["Q4_0", "BF16"])
def test_the_patch_node_converts_a_gguf_model_with_its_loras(kind, load_with_pack, folder):
    path, values = write(folder, kind)
    source, floats = load_with_pack(path), files.stock(values)
    lora = models.lora(floats)
    lora["diffusion_model.single_blocks.0.linear2.diff"] = values["single_blocks.1.linear2.weight"] * 0.3
    lora["diffusion_model.txt_in.diff"] = values["txt_in.weight"].flip(0) * 0.3
    lora = {key: value for key, value in lora.items() if "single_blocks.0.linear2.lora" not in key}
    plain, wanted = sample(floats), sample(with_lora(floats, lora))

    model, report = patch_report(source, exclude="*.img_mlp.0")
    assert len(layers(model)) == 15 and ("as GGUF" in report) == (kind == "Q4_0")
    base = sample(model)
    assert relative_error(base, plain) < 0.03
    before = patch_report(with_lora(source, lora), exclude="*.img_mlp.0")[0]
    for result in (with_lora(model, lora), before, comfy.sd.load_diffusion_model(str(folder.save(before)))):
        assert gain(sample(result) - base, wanted - plain) == pytest.approx(1, abs=0.03)
    if load_with_pack is not load_like_the_pack:
        patched = with_lora(source, lora)
        assert relative_error(sample(patched), wanted) < 0.02
        assert torch.equal(sample(patch_report(patched, exclude="*.img_mlp.0")[0]), sample(before))
        assert relative_error(sample(source), plain) < 0.02
