"""quantize_model on plain PyTorch modules."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from comfyui_w8a8 import QuantLinear, quantize_model
from comfyui_w8a8.kernels.runtime.table import noise


def mlp():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.Linear(256, 8)).requires_grad_(False)


def test_report_and_result():
    model, x = mlp(), noise(30, 256)
    expected = model(x)
    report = quantize_model(model)
    assert 0 < (model(x) - expected).norm() / expected.norm() < 0.03
    assert [(layer.name, layer.scheme, layer.backend) for layer in report.layers] == [
        ("0", "int8_convrot", "int_mm"),
        ("2", "int8_convrot", "int_mm"),
        ("3", "float", ""),
    ]
    assert report.bytes_before == sum(tensor.nbytes for tensor in mlp().parameters())
    assert report.bytes_after == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    text = str(report)
    assert text.startswith("Warning: Fell back to int_mm") and "runs on cpu" in text
    assert "Quantized 2 of 3" in text and "min_features (128)): 3" in text


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_damaged_weight_is_named_and_nothing_is_replaced(bad):
    model = mlp()
    model[2].weight[3, 4] = bad
    with pytest.raises(ValueError, match="'2' has NaN or infinite"):
        quantize_model(model)
    assert type(model[0]) is nn.Linear


def test_a_second_call_changes_nothing_and_says_so():
    model = mlp()
    quantize_model(model)
    first = model[0]
    report = quantize_model(model, scheme="int8_row")
    assert model[0] is first and report.layers[0].scheme == "int8_convrot"
    assert "already quantized" in str(report)


def test_layers_that_cannot_be_replaced_are_reported():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {"own": Doubled(128, 128), "tied": nn.Linear(128, 128), "table": nn.Embedding(128, 128)}
        | {"attention": nn.MultiheadAttention(128, 2)}
    )
    model["tied"].weight = model["table"].weight
    report = quantize_model(model)
    assert [layer.reason for layer in report.layers] == [
        "has a forward of its own",
        "shares its weight with another module",
        "MultiheadAttention uses its weight directly",
    ]
    assert "no layer was quantized" in str(report)


def test_layers_with_unusual_tensors_keep_working():
    pruned, resized = prune.l1_unstructured(nn.Linear(128, 128), "weight", 0.5), nn.Linear(128, 128)
    resized.weight, resized.bias = nn.Parameter(noise(256, 128)), None
    model, x = nn.ModuleList([pruned, resized, nn.Linear(128, 128).double()]), noise(2, 128)
    expected = [layer(x.to(layer.weight.dtype)) for layer in model]
    assert not quantize_model(model).quantized
    assert all(torch.equal(layer(x.to(y.dtype)), y) for layer, y in zip(model, expected, strict=True))
    with pytest.raises(ValueError, match=r"states a shape of \(128, 128\)"):
        QuantLinear.from_linear(resized)


def test_the_state_of_another_scheme_is_refused_before_it_is_copied():
    saved, model = mlp(), mlp()
    quantize_model(saved, scheme="int8_row")
    quantize_model(model)
    codes = model[0].codes.clone()
    with pytest.raises(ValueError, match=r"'0' is .*int8_convrot.* saved state says .*int8_row"):
        model.load_state_dict(saved.state_dict())
    assert torch.equal(model[0].codes, codes)


def test_a_layer_used_twice_stays_one_layer_and_keeps_its_hooks():
    shared = nn.Linear(128, 128)
    model, calls = nn.Sequential(shared, nn.ReLU(), shared), []
    handle = shared.register_forward_hook(lambda module, *_: calls.append(type(module)))
    quantize_model(model)
    model(noise(2, 128))
    handle.remove()
    model(noise(2, 128))
    assert model[0] is model[2] and calls == [QuantLinear] * 2


def test_the_random_state_is_left_alone():
    model = mlp()
    state = torch.get_rng_state()
    quantize_model(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ({"sparse_fraction": 0.3, "sparse_min_k": 1}, {"sparse_fraction", "sparse_min_k"}),
        ({"backend": "sparse", "sparse_min_k": 1, "sparse_rank": 64}, {"sparse_rank"}),
        ({"group_size": 32}, {"group_size"}),
        ({"group_size": 32, "overrides": "0 = int4_weight", "sparse_rank": 32}, set()),
    ],
)
def test_an_option_that_does_nothing_says_so(options, idle):
    warnings = quantize_model(mlp(), **options).warnings
    assert {line.split()[0] for line in warnings if "does nothing" in line} == idle
