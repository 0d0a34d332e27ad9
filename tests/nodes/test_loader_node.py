"""W8A8Loader on float files and on every stored layout, in real ComfyUI."""

import itertools
import json

import comfy.model_detection
import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch
from comfy.ldm.flux.model import Flux
from comfy_kitchen.tensor import QuantizedTensor

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.checkpoint.container import CheckpointError
from comfyui_w8a8.ops.checkpoint.summary import summarize
from comfyui_w8a8.ops.schemes import dequantize
from support import files, layouts, memory, models, processes
from support.files import flux_in_diffusers_names, stock
from support.models import relative_error
from support.patching import kernel_calls, layers, patch, sample, with_lora

folder = pytest.fixture(files.folder)

QKV = "double_blocks.0.img_attn.qkv"


@pytest.fixture(scope="module")
def flux():
    return models.state_dict("flux")


def in_layout(state, name):
    return layouts.encode(state, lambda key: name)


def assert_holds(model, expected):
    for name, layer in layers(model).items():
        wanted = expected[name.removeprefix("diffusion_model.") + ".weight"]
        torch.testing.assert_close(dequantize(layer.quant).cpu(), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_float_file_loads_as_the_patch_node_would_convert_it(family, folder):
    # The stock loader may cast to float16 first, which loses the tiniest bfloat16 values and can move a code.
    path = folder.write({key: w.half().to(w.dtype) for key, w in models.state_dict(family).items()})
    reference = comfy.sd.load_diffusion_model(str(path))
    model, _ = folder.load(path)
    with kernel_calls() as calls:
        result = models.sample(model, family, steps=1)
    assert layers(model) and all(calls[name] for name in layers(model))
    assert torch.equal(result, models.sample(patch(reference), family, steps=1))
    assert 0 < relative_error(result, models.sample(reference, family, steps=1)) < 0.05


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, layouts.E4M3, layouts.E5M2])
def test_other_float_types_with_options_and_a_lora(dtype, flux, folder):
    path = folder.write({key: value.to(dtype) if value.ndim == 2 else value for key, value in flux.items()})
    options = {"scheme": "int8_row", "exclude": "single_blocks.0"}
    model, reference = folder.load(path, **options)[0], patch(comfy.sd.load_diffusion_model(str(path)), **options)
    assert {layer.format.scheme for layer in layers(model).values()} == {"int8_row"}
    lora = models.lora(reference)
    assert relative_error(sample(with_lora(model, lora)), sample(with_lora(reference, lora))) < 1e-3


@pytest.mark.parametrize("name", layouts.LAYOUTS)
def test_each_layout_samples_and_inspect_predicts_the_stock_loader(name, flux, folder):
    tensors, expected = in_layout(flux, name)
    path = folder.write(tensors, prefix="model.diffusion_model.")
    truth = sample(stock(expected), steps=1)
    model, report = folder.load(path)
    assert len(layers(model)) == 16 and "as stored" in report
    assert_holds(model, expected)
    assert relative_error(sample(model, steps=1), truth) < 0.03

    if name == "fp8 e5m2" and torch.cuda.is_available():
        pytest.skip("whether stock ComfyUI can sample E5M2 depends on the card; it raises on an H100")
    try:
        error = relative_error(sample(comfy.sd.load_diffusion_model(str(path)), steps=1), truth)
        outcome = "opens" if error < 0.03 else "misreads"
    except (KeyError, ValueError, RuntimeError, AttributeError, TypeError):
        outcome = "refuses"
    assert summarize(path).stock_comfyui == outcome


def test_no_widget_changes_a_stored_layer_but_requantize(flux, folder):
    names = itertools.cycle(layouts.LAYOUTS)
    path = folder.write(layouts.encode(flux, lambda key: next(names))[0], prefix="my.own.prefix.")
    plain = sample(folder.load(path)[0])
    options = {"scheme": "int8_tensor", "exclude": "double_blocks", "overrides": "*.linear1 = float"}
    model, report = folder.load(path, **options)
    assert torch.equal(sample(model), plain) and "already quantized" in report
    assert torch.equal(sample(folder.load(path, backend="sparse", sparse_min_k=0)[0]), plain)
    model, _ = folder.load(path, requantize=True, **options)
    assert [layer.format.scheme for layer in layers(model).values()] == ["int8_tensor"] * 4
    assert 0 < relative_error(sample(model), plain) < 0.03


def test_layers_that_a_quantized_file_has_in_float_stay_so(flux, folder):
    path = folder.write(layouts.encode(flux, lambda key: None if "single" in key else "native convrot")[0])
    assert len(layers(folder.load(path)[0])) == 10
    assert len(layers(folder.load(path, requantize=True)[0])) == 16


def test_scaled_fp8_becomes_int8_on_request(flux, folder):
    tensors, expected = in_layout(flux, "fp8 legacy")
    path = folder.write(tensors)
    model, _ = folder.load(path, requantize=True)
    assert {layer.format.scheme for layer in layers(model).values()} == {"int8_convrot"}
    assert relative_error(sample(model), sample(stock(expected))) < 0.02


@pytest.mark.parametrize("name", [None, "bitsandbytes", "native scalar", "blockwise", "fp8 static"])
def test_split_q_k_v_are_joined_with_their_codes(name, flux, folder, tmp_path):
    tensors, expected = in_layout(flux_in_diffusers_names(flux), name)
    path = folder.write(tensors)
    model, _ = folder.load(path)
    assert len(layers(model)) == 16
    assert 0 < relative_error(sample(model), sample(stock(expected))) < 0.03
    if name:
        codes = torch.cat([tensors[f"transformer_blocks.0.attn.to_{part}.weight"].float() for part in "qkv"])
        assert torch.equal(layers(model)[f"diffusion_model.{QKV}"].quant.codes.float().cpu(), codes)
        assert summarize(path).stock_comfyui == "misreads"


def test_parts_stored_in_different_ways_stay_exact_in_float(flux, folder):
    split = flux_in_diffusers_names(flux)
    tensors, expected = layouts.encode(split, lambda key: "native convrot" if "to_q" in key else "native row")
    model, report = folder.load(folder.write(tensors))
    assert "stores its parts in different ways" in report
    assert relative_error(sample(model), sample(stock(expected))) < 0.02
    del split["transformer_blocks.0.attn.to_k.weight"]
    with pytest.raises(CheckpointError, match=f"layer {QKV}: one of the weights"):
        folder.load(folder.write(split))


def test_converted_diffusers_names_are_kept_from_the_stock_loader(flux, folder):
    source, target = folder.write(flux_in_diffusers_names(flux)), folder.models / "int8.safetensors"
    assert main(["convert", str(source), str(target)]) == 0
    with pytest.raises(RuntimeError, match="Could not detect model type"):
        comfy.sd.load_diffusion_model(str(target))
    assert relative_error(sample(folder.load(target)[0]), sample(stock(flux))) < 0.02


@pytest.mark.parametrize("name", ["turbodiffusion", None])
def test_turbodiffusion_pickles(name, folder):
    tensors, expected = in_layout(models.state_dict("wan"), name)
    tensors["patch_embedding.weight"] = tensors["patch_embedding.weight"].flatten(1)
    tensors["blocks.0.self_attn.attn_op.local_attn.proj_l.weight"] = torch.ones(128, 128)
    torch.save(tensors, path := folder.models / "wan-quant.pth")
    model, report = folder.load(path)
    assert "proj_l) are unused" in report and len(layers(model)) >= 20
    assert 0 < relative_error(models.sample(model, "wan"), models.sample(stock(expected), "wan")) < 0.03
    assert summarize(path).stock_comfyui == "refuses"
    if name:
        tiled, _ = folder.load(path, scheme="int8_block128_tiles")
        assert {layer.format.scheme for layer in layers(tiled).values()} == {"int8_block128_tiles"}
        assert_holds(tiled, expected)


def test_layers_that_comfyui_renames_keep_their_scales(folder, monkeypatch):
    state = models.state_dict("sdxl")
    config = comfy.model_detection.model_config_from_unet(state, "")
    names = comfy.utils.unet_to_diffusers(config.unet_config)
    # Under diffusers names ComfyUI knows only full-size UNets.
    monkeypatch.setattr(comfy.model_detection, "model_config_from_diffusers_unet", lambda _: config)
    tensors, expected = in_layout(
        {theirs: state[ours] for theirs, ours in names.items() if ours in state}, "bitsandbytes"
    )
    model, report = folder.load(folder.write(tensors))
    assert "as stored, bitsandbytes" in report
    assert_holds(model, {names[key]: value for key, value in expected.items()})


def test_a_format_of_comfyuis_own_is_left_to_it(flux, folder):
    tensors, _ = layouts.encode(flux, lambda key: None if QKV in key else "native convrot")
    tensors |= QuantizedTensor.from_float(flux[f"{QKV}.weight"], "TensorCoreNVFP4Layout").state_dict(f"{QKV}.weight")
    path = folder.write(tensors, {"_quantization_metadata": json.dumps({"layers": {QKV: {"format": "nvfp4"}}})})
    model, report = folder.load(path)
    assert "left to ComfyUI in its stored format (nvfp4)" in report and len(layers(model)) == 15
    reference = comfy.sd.load_diffusion_model(str(path))
    assert relative_error(sample(model), sample(reference)) < 0.01
    lora = models.lora(reference)
    saved = comfy.sd.load_diffusion_model(str(folder.save(with_lora(model, lora))))
    assert relative_error(sample(saved), sample(with_lora(model, lora))) < 0.03


def test_a_quantized_weight_that_is_no_linear_layers_is_decoded(flux, folder, monkeypatch):
    def with_table(self, *args, operations, init=Flux.__init__, **kwargs):
        init(self, *args, operations=operations, **kwargs)
        self.tokens, self.floats = operations.Embedding(192, 256), operations.Embedding(192, 256)

    monkeypatch.setattr(Flux, "__init__", with_table)
    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    parts, table = layouts.LAYOUTS["native convrot"][0](layouts.matrix())
    extra = {f"tokens.{word}": part for word, part in parts.items()} | {"floats.weight": table}
    model, report = folder.load(folder.write(flux | extra), requantize=True)
    assert "were decoded: tokens" in report
    for embedding in (model.model.diffusion_model.tokens, model.model.diffusion_model.floats):
        assert relative_error(embedding.weight, table) < 0.005
    assert torch.equal(sample(model), sample(folder.load(folder.write(flux | {"floats.weight": table}))[0]))


def test_a_layer_held_outside_the_tree_is_replaced_too(flux, folder, monkeypatch):
    def with_shortcut(self, *args, init=Flux.__init__, **kwargs):
        init(self, *args, **kwargs)
        self.shortcut = [self.single_blocks[0].linear1]

    monkeypatch.setattr(Flux, "__init__", with_shortcut)
    model, _ = folder.load(folder.write(flux))
    assert model.model.diffusion_model.shortcut == [layers(model)["diffusion_model.single_blocks.0.linear1"]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"double_blocks.0.img_mlp.2.weight": None}, r"img_mlp\.2: its weight is missing"),
        ({f"{QKV}.weight": torch.zeros(768, 128)}, rf"{QKV} is \[768, 128\] and should be \[768, 256\]"),
        ({f"{QKV}.weight": torch.full((768, 256), torch.nan)}, f"{QKV}' has NaN"),
        ({f"{QKV}.weight": torch.zeros(768, 256, dtype=torch.int8)}, f"{QKV}: .*scale is missing"),
        ({f"{QKV}.comfy_quant": layouts.config({"format": "int1"})["comfy_quant"]}, f"{QKV}: .*'int1' is unknown"),
    ],
)
def test_a_damaged_model_is_refused_by_name(change, cause, flux, folder):
    path = folder.write({key: value for key, value in (flux | change).items() if value is not None})
    with pytest.raises(CheckpointError, match=rf"0\.safetensors: .*{cause}"):
        folder.load(path)


def test_a_file_that_is_no_diffusion_model(folder):
    with pytest.raises(CheckpointError, match="detects no diffusion model"):
        folder.load(folder.write(layouts.network()))


def test_progress_and_cancel(flux, folder, monkeypatch):
    path, seen = folder.write(flux), []

    def cancel(value, total, *_, **__):
        seen.append((value, total))
        comfy.model_management.interrupt_current_processing(len(seen) == 1)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        folder.load(path)
    folder.load(path)
    assert seen[0] == (1, 24) and seen[-1] == (24, 24)


@memory.needs_linux
@pytest.mark.parametrize("name", [None, "fp8 legacy"])
def test_peak_memory_is_near_the_size_of_the_result(name, flux, folder):
    large = models.state_dict("flux", hidden_size=512, num_heads=4, depth=10, depth_single_blocks=20)
    measure = """
from support import memory
bootstrap.load_pack()
bootstrap.use_comfyui(cpu=True)
from comfyui_w8a8.nodes.host.files.loading import Options, load_model
load_model(sys.argv[1], Options(), requantize=True)
(model, _), peak = memory.peak_growth(lambda: load_model(sys.argv[2], Options(), requantize=True))
print(peak, model.model_size())
"""
    paths = [folder.write(in_layout(state, name)[0]) for state in (flux, large)]
    peak, size = map(int, processes.script(measure, *paths).split()[-2:])
    print(f"peak {peak / 1e6:.0f} MB for a result of {size / 1e6:.0f} MB")
    assert peak <= 1.3 * size
