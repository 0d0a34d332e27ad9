"""The Python API keeps what a layer computes, or leaves the layer alone and says why."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from comfyui_w8a8 import QuantLinear, quantize_model

X = torch.randn(5, 256, generator=torch.Generator().manual_seed(0))


def error(y, expected):
    return ((y - expected).norm() / expected.norm()).item()


def subclass(**members):
    return type("Special", (nn.Linear,), members)(256, 256)


def with_attributes(**values):
    layer = nn.Linear(256, 256)
    vars(layer).update(values)
    return layer


def hooked():
    layer = nn.Linear(256, 256)
    layer.register_forward_pre_hook(lambda _, args, kwargs: ((args[0].relu(),), kwargs), with_kwargs=True)
    layer.register_forward_hook(lambda _, args, y: y * 3)
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (subclass(forward=lambda self, x: nn.Linear.forward(self, x) / 8), "forward of its own"),
        (subclass(__call__=lambda self, x: self.forward(x) / 8), "forward of its own"),
        (with_attributes(forward=torch.neg), "forward of its own"),
        (with_attributes(scale=0.25), "attribute 'scale'"),
        (subclass(side="left"), "attribute 'side'"),
    ],
)
def test_a_layer_that_would_change_is_refused(layer, reason):
    with pytest.raises(ValueError, match=reason):
        QuantLinear.from_linear(layer)
    model = nn.Sequential(layer)
    assert reason in quantize_model(model).layers[0].reason and model[0] is layer


@pytest.mark.parametrize("member", [lambda self: 1, property(lambda self: 1)])
def test_a_layer_with_methods_stays_in_its_model(member):
    assert "methods" in quantize_model(nn.Sequential(subclass(gain=member))).layers[0].reason


@pytest.mark.parametrize("layer", [with_attributes(gain=0.25), subclass(gain=0.25)])
def test_attributes_are_kept(layer):
    model = nn.Sequential(layer).eval()
    quantize_model(model)
    for new in (model[0], QuantLinear.from_linear(layer)):
        assert isinstance(new, QuantLinear) and new.gain == 0.25 and not new.training


@pytest.mark.parametrize(
    "make",
    [
        hooked,
        lambda: prune.l1_unstructured(hooked(), "weight", 0.5),
        lambda: parametrizations.weight_norm(nn.Linear(256, 256)),
    ],
)
def test_from_linear_computes_what_hooks_make_of_the_layer(make):
    layer = make()
    assert error(QuantLinear.from_linear(layer)(X), layer(X)) < 0.02


def test_backward_hooks_are_kept():
    model, x = nn.Sequential(nn.Linear(256, 256)), X.clone().requires_grad_()
    model[0].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 0,))
    assert quantize_model(model).quantized
    model(x).sum().backward()
    assert not x.grad.any()


EDITS = [
    lambda w: w.data[:64].mul_(0),
    lambda w: w[:64][3].zero_(),
    lambda w: w.T.add_(1),
    lambda w: w.view(-1).__setitem__(3, 1),
    lambda w: w.chunk(2)[1].detach().copy_(X[0]),
    lambda w: w.float().reshape(2, -1).contiguous().clamp_(0),
    lambda w: torch.mul(torch.ones(256, 256), 2, out=w),
    lambda w: torch._foreach_mul_([w], 2),
    lambda w: nn.init.normal_(w[:, :8]),
    lambda w: w[0].numpy().fill(0),
]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_the_weight_and_its_views_can_be_read_but_not_edited(mode):
    layer = QuantLinear.from_linear(nn.Linear(256, 256))
    with mode():
        for edit in EDITS:
            with pytest.raises((RuntimeError, ValueError), match=r"in place|read-only"):
                edit(layer.weight)
        copy = layer.weight.clone()
        assert torch.equal(X @ layer.weight.T[:, 8:24:2], X @ copy.T[:, 8:24:2])
        assert layer.weight[3, :4].tolist() == copy[3, :4].tolist() and layer.weight[1, 2].item() == copy[1, 2]
        assert not any(own.zero_().any() for own in (copy, layer.weight.double(), layer.weight.T.reshape(-1)))


def test_float_and_quantized_state_dicts_do_not_pass_for_each_other():
    model = nn.Sequential(nn.Linear(256, 256))
    state = model.state_dict()
    quantize_model(model)
    with pytest.raises(ValueError, match="'0' is quantized"):
        model.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        nn.Sequential(nn.Linear(256, 256)).load_state_dict(model.state_dict(), strict=False)


@pytest.mark.parametrize("name", ["lora_A.default", "lora_B.default", "to_q_lora.down", "lora_linear_layer.up"])
def test_the_factors_of_a_lora_stay_float_and_trainable(name):
    outer, inner = name.split(".")
    factor = nn.Linear(256, 128, bias=False)
    model = nn.ModuleList([nn.ModuleDict({"base": nn.Linear(256, 256), outer: nn.ModuleDict({inner: factor})})])
    report = quantize_model(model, overrides="* = int8_row")
    assert [layer.name for layer in report.quantized] == ["0.base"] and "LoRA" in report.layers[1].reason
    assert model[0][outer][inner] is factor and factor.weight.requires_grad


def test_an_option_that_only_the_nodes_act_on_says_so():
    for options in ({}, {"fuse_blocks": False}, {"fuse_blocks": True}):
        report = quantize_model(nn.Sequential(nn.Linear(256, 256)), **options)
        assert ("fuse_blocks does nothing" in str(report)) == any(options.values())


@pytest.mark.parametrize("owner", [nn.Module, nn.Linear])
def test_a_method_that_a_library_gives_every_module_is_no_obstacle(owner, monkeypatch):
    """transformers adds `smart_apply` to `nn.Module` when it builds its first model."""
    monkeypatch.setattr(owner, "added_later", lambda self: self.out_features, raising=False)
    model = nn.Sequential(nn.Linear(256, 256))

    assert quantize_model(model).quantized and model[0].added_later() == 256
