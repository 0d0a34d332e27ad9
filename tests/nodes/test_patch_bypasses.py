"""The ways in which ComfyUI and other nodes go around a layer's `forward`."""

import threading

import comfy.model_management
import comfy.ops
import pytest
import torch
from torch.nn import functional

from comfyui_w8a8.kernels.runtime.log import warn_once
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host import input_act
from support import models
from support.patching import flux, kernel_calls, layers, patch, sample, with_lora

pytestmark = pytest.mark.usefixtures("inference_mode")

DOWN = "diffusion_model.double_blocks.0.img_mlp.2"  # 1024 -> 256


def situ(x):
    hidden, gate = x.chunk(2, -1)
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(hidden / 25)


ACTIVATIONS = {
    "situ": (situ, 2048),
    "swiglu": (lambda x: functional.silu(x[..., :1024]) * x[..., 1024:], 2048),
    "gelu_tanh": (lambda x: functional.gelu(x, approximate="tanh"), 1024),
}


def loaded(model, width):
    """The model's down-projection, under a LoRA, and an input for it."""
    model = with_lora(model, models.lora(model, strength=1.0))
    comfy.model_management.load_models_gpu([model])
    return model, model.get_model_object(DOWN), (3 * noise(2, 9, width)).to(model.load_device, torch.bfloat16)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_an_activation_reaches_the_fused_quantizer_with_the_lora(act):
    function, width = ACTIVATIONS[act]
    _model, reference, x = loaded(flux(), width)
    _patched, layer, x = loaded(patch(flux()), width)
    with kernel_calls() as calls:
        y = comfy.ops.linear_input_act(layer, x, act)
    assert calls[DOWN, act] == 1
    assert models.relative_error(y, reference(function(x.float()).to(x))) < 0.02


@pytest.mark.parametrize("mode", ["separate", "off"])
def test_situ_can_be_kept_out_of_the_quantizer(mode):
    _patched, layer, x = loaded(patch(flux(), situ=mode), 2048)
    with kernel_calls() as calls:
        y = comfy.ops.linear_input_act(layer, x, "situ")
    assert calls[DOWN, None] == 1
    assert models.relative_error(y, layer(situ(x.float()).to(x))) < 0.02


def test_an_odd_width_for_situ_names_the_layer():
    _patched, layer, x = loaded(patch(flux()), 2049)
    with pytest.raises(ValueError, match=rf"{DOWN}.*odd width"):
        comfy.ops.linear_input_act(layer, x, "situ")


def test_a_real_model_gets_its_swiglu_fused():
    patched = patch(models.load("minimax"))
    with kernel_calls() as calls:
        models.sample(patched, "minimax", steps=1)
    fused = {name for name in layers(patched) if calls[name, "swiglu"] == calls[name] > 0}
    assert fused == {name for name in layers(patched) if name.endswith("fc2")} != set()


def test_a_forward_hook_sees_the_activated_input():
    _patched, layer, x = loaded(patch(flux()), 2048)
    seen = []
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args)):
        comfy.ops.linear_input_act(layer, x, "swiglu")
    assert [[tensor.shape for tensor in args] for args in seen] == [[(2, 9, 1024)]]
    assert layer.unhooked


def test_other_layers_and_unknown_arguments_go_to_comfyui_untouched():
    _patched, layer, x = loaded(patch(flux()), 1024)
    routed = input_act._routed(lambda *args, **kwargs: (args, kwargs))
    plain = torch.nn.Linear(2, 2)
    for args, kwargs in (((plain, x, "swiglu"), {}), ((layer, x, "rms_norm", x), {}), ((layer, x, "situ"), {"new": 1})):
        assert routed(*args, **kwargs) == (args, kwargs)


@pytest.mark.parametrize("gate_shape", [None, (256,), (9, 256)])
@pytest.mark.parametrize("weighted", [False, True])
def test_an_rms_norm_is_fused_as_newer_comfyui_asks(weighted, gate_shape):
    _patched, layer, x = loaded(patch(flux()), 1024)
    gain, residual = (1 + noise(1024, seed=3) / 4).to(x) if weighted else None, noise(2, 9, 256, seed=1).to(x)
    expected, rest = layer(functional.rms_norm(x, (1024,), gain, 0.5)), ()
    if gate_shape:
        rest = residual, noise(*gate_shape, seed=2).to(x)
        expected = residual + rest[1] * expected
    y = input_act._routed(lambda *_: pytest.fail("not fused"))(layer, x, "rms_norm", gain, 0.5, *rest)
    assert models.relative_error(y, expected) < 0.02


@pytest.mark.parametrize("gate_shape", [(256,), (2, 1, 256), (2, 9, 256), (9, 256), (2, 9, 1)])
@pytest.mark.parametrize("act", [None, "gelu_tanh"])
def test_a_residual_is_added_as_newer_comfyui_asks(act, gate_shape):
    _patched, layer, x = loaded(patch(flux()), 1024)
    residual, gate = noise(2, 9, 256, seed=1).to(x), noise(*gate_shape, seed=2).to(x)
    y = comfy.ops.linear_input_act(layer, x, act, residual=residual, residual_scale=gate)
    assert models.relative_error(y, residual + gate * layer(x, act)) < 0.01
    assert torch.equal(residual, noise(2, 9, 256, seed=1).to(x))


class JoinedLayers:
    """The fields of ComfyUI's `CombinedLinear`, which the versions that the tests run on do not have."""

    def __init__(self, linears):
        self.linears, self._v, self._v_weight = linears, threading.Lock(), torch.ones(1)
        for linear in linears:
            linear._combined_linear = self


@pytest.mark.parametrize("excluded", ["", "*.img_attn.qkv", "*.qkv"])
def test_a_group_of_joined_layers_is_kept_only_if_none_is_quantized(excluded, monkeypatch):
    monkeypatch.setattr(comfy.ops, "CombinedLinear", JoinedLayers, raising=False)
    model, path = flux(), "diffusion_model.double_blocks.0"
    source = model.get_model_object(path)
    source.joined = JoinedLayers((source.img_attn.qkv, source.txt_attn.qkv))
    block = patch(model, exclude=excluded).get_model_object(path)
    assert block.joined.linears == (block.img_attn.qkv, block.txt_attn.qkv)
    assert (block.joined._v, block.joined._v_weight) == (None, None)
    expected = block.joined if excluded == "*.qkv" else None
    assert [getattr(member, "_combined_linear", None) for member in block.joined.linears] == [expected] * 2
    assert source.img_attn.qkv._combined_linear is source.joined


def test_sibling_weights_never_look_alike_to_code_that_would_join_them():
    first, second = (layer.weight for name, layer in layers(patch(flux())).items() if name.endswith("linear1"))
    settings = [weight.__tensor_flatten__()[1]["non_tensor_fields"] for weight in (first, second, first.clone())]
    assert settings[0] != settings[1]
    assert settings[0] == settings[2]


def sample_with_forward(forward, caplog):
    """Samples with DOWN's `forward` replaced. Returns the error against not replacing it, and the warnings."""
    warn_once.cache_clear()
    model = with_lora(patch(flux()), models.lora(flux(), strength=1.0))
    expected = sample(model)
    assert "quantized layer" not in caplog.text
    layer = model.get_model_object(DOWN)
    model.add_object_patch(f"{DOWN}.forward", lambda x: forward(layer, x))
    return models.relative_error(sample(model), expected), caplog.text


def test_using_the_weight_directly_is_right_and_reported(caplog):
    error, log = sample_with_forward(lambda layer, x: functional.linear(x, layer.weight, layer.bias), caplog)
    assert error < 0.02
    assert f"1 quantized layer ({DOWN}) ran in float" in log


def test_a_skipped_layer_and_its_lora_are_reported(caplog):
    _, log = sample_with_forward(lambda layer, x: x[..., :256], caplog)
    assert f"1 quantized layer ({DOWN}) never ran during sampling. LoRAs on them had no effect." in log


def test_a_float_weight_cannot_be_put_into_a_quantized_layer():
    layer = patch(flux()).get_model_object(DOWN)
    with pytest.raises(TypeError, match=DOWN):
        layer.weight = torch.nn.Parameter(torch.zeros(256, 1024))
    assert layer.weight.params.tag is layer.tag
