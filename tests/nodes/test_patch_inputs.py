"""What W8A8Patch does with models that are already quantized, and with bad input."""

import json

import comfy.model_management
import comfy.ops
import comfy.sd
import pytest
import torch
from comfy.quant_ops import QuantizedTensor

from comfyui_w8a8.nodes.calibrate import W8A8Calibrate
from comfyui_w8a8.ops.convert import pipeline
from support import models
from support.patching import flux, kernel_calls, layers, patch, patch_report, replaced, sample
from support.sampler_nodes import sampler_settings

pytestmark = pytest.mark.usefixtures("inference_mode")

QKV = "double_blocks.0.img_attn.qkv"
INT8_KINDS = {
    "int8_tensor": ({}, {}),
    "int8_row": ({"per_channel": True}, {}),
    "int8_convrot": ({"per_channel": True, "convrot": True}, {"convrot": True, "convrot_groupsize": 256}),
}


def stock_quantized(layout, config, **settings):
    """A tiny Flux that the stock loader opened from a file with its block layers in one of ComfyUI's formats."""
    weights = models.state_dict("flux")
    for key in [key for key, value in weights.items() if "blocks." in key and value.ndim == 2]:
        weights.update(QuantizedTensor.from_float(weights[key], layout, **settings).state_dict(key))
        marker = list(json.dumps(config).encode())
        weights[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
    return comfy.sd.load_diffusion_model_state_dict(weights, model_options={"dtype": torch.bfloat16})


def native_int8(scheme):
    settings, config = INT8_KINDS[scheme]
    return stock_quantized("TensorWiseINT8Layout", {"format": "int8_tensorwise", **config}, **settings)


@pytest.mark.parametrize("scheme", INT8_KINDS)
def test_native_int8_moves_over_with_its_codes(scheme):
    model = native_int8(scheme)
    reference = sample(model)
    patched, text = patch_report(model)
    for name, layer in layers(patched).items():
        stored = model.get_model_object(name).weight
        assert layer.format.scheme == scheme
        assert layer.quant.codes.data_ptr() == stored._qdata.data_ptr()
        assert torch.equal(layer.quant.scale.flatten(), stored.params.scale.flatten())
    assert "stored codes kept" in text
    with kernel_calls() as calls:
        assert models.relative_error(sample(patched), reference) < 0.02
    assert calls[f"diffusion_model.{QKV}"] == 2
    assert torch.equal(sample(model), reference)


def test_native_int8_is_requantized_only_when_asked():
    patched, text = patch_report(native_int8("int8_convrot"), overrides=f"{QKV} = int8_weight")
    changed = [name for name, layer in layers(patched).items() if layer.format.scheme != "int8_convrot"]
    assert changed == [f"diffusion_model.{QKV}"]
    assert "requantized from INT8" in text
    assert models.relative_error(sample(patched), sample(flux())) < 0.03


def test_a_calibration_that_cannot_apply_to_stored_codes_is_reported():
    model, warning = native_int8("int8_convrot"), "the calibration and quality_target do not apply"
    stats = W8A8Calibrate.execute(flux(), **sampler_settings("flux")).result[0]
    assert warning in patch_report(model, calibration=stats, quality_target=50.0)[1]
    assert warning not in patch_report(model)[1]


def scaled_fp8():
    return stock_quantized("TensorCoreFP8E4M3Layout", {"format": "float8_e4m3fn"}, scale="recalculate")


def plain_fp8():
    return models.load("flux", torch.float8_e4m3fn)


@pytest.mark.parametrize("load", [scaled_fp8, plain_fp8])
def test_fp8_is_decoded_and_quantized(load):
    model = load()
    patched = patch(model)
    source, layer = (each.get_model_object(f"diffusion_model.{QKV}") for each in (model, patched))
    assert layer.format.scheme == "int8_convrot"
    assert models.relative_error(layer.weight.dequantize(), source.weight.to(torch.float32) * 1) < 0.012
    assert models.relative_error(sample(patched), sample(model)) < 0.05


def test_a_format_that_is_not_ours_stays_with_comfyui():
    model = stock_quantized("TensorCoreNVFP4Layout", {"format": "nvfp4"})
    patched, text = patch_report(model)
    assert "no layer was quantized" in text
    assert "left to ComfyUI in its stored format (nvfp4)" in text
    assert torch.equal(sample(patched), sample(model))


def test_layers_of_other_packs_are_skipped_and_named():
    class Doubling(comfy.ops.manual_cast.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    class Packed(torch.nn.Parameter):
        pass

    model = flux()
    block = model.model.diffusion_model.double_blocks[0]
    block.img_attn.qkv.__class__ = Doubling
    block.img_attn.proj.weight = Packed(block.img_attn.proj.weight.data, requires_grad=False)
    block.txt_mlp[0].weight = block.img_mlp[0].weight
    patched, text = patch_report(model)
    assert f"(has a forward of its own): diffusion_model.{QKV}" in text
    assert "another pack's format (Packed" in text
    assert "2 float (shares its weight with another module)" in text
    assert models.relative_error(sample(patched), sample(model)) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "fast"}, "Unknown backend: 'fast'"),
        ({"colour": "red"}, "Unknown option: 'colour'"),
        ({"overrides": "*.qkv int8_row"}, "overrides: cannot read"),
        ({"overrides": "*.qkv = int9"}, "int9"),
        ({"backend": "int_mm", "scheme": "int8_weight"}, "cannot run scheme"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        patch(flux(), **options)


def test_a_glob_that_matches_nothing_is_reported(caplog):
    assert "'attn_qvk' matches no linear layer" in patch_report(flux(), exclude="attn_qvk")[1]
    assert "attn_qvk" in caplog.text


def test_nan_weights_are_named_and_can_be_excluded():
    model = flux()
    model.get_model_object(f"diffusion_model.{QKV}").weight.data[3, 5] = float("nan")
    with pytest.raises(ValueError, match=rf"{QKV}.*NaN"):
        patch(model)
    assert layers(patch(model, exclude=QKV))


def test_patching_twice_is_refused():
    patched = patch(flux())
    expected = sample(patched)
    with pytest.raises(ValueError, match="already quantized"):
        patch(patched)
    assert torch.equal(sample(patched), expected)


def press_cancel():
    comfy.model_management.interrupt_current_processing()


def run_out_of_memory():
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize(
    ("mishap", "error"),
    [(press_cancel, comfy.model_management.InterruptProcessingException), (run_out_of_memory, torch.OutOfMemoryError)],
)
def test_a_conversion_that_stops_halfway_leaves_the_input_usable(mishap, error):
    model = flux()
    expected, started = sample(model), []

    def failing(quantize):
        def quantize_layer(*args, **kwargs):
            started.append(None)
            if len(started) == 5:
                mishap()
            return quantize(*args, **kwargs)

        return quantize_layer

    with replaced(pipeline, "quantize_layer", failing), pytest.raises(error):
        patch(model)
    assert len(started) == 5
    assert torch.equal(sample(model), expected)
    assert layers(patch(model))
