"""Trained encoders through `quantize_model`, against each scheme written out again here from its definition."""

import attention_quality
import pytest
import quality
import real_models
import torch
from torch import nn

import comfyui_w8a8


def hadamard(size):
    """Entry (i, j) is negative when an odd number of the base-4 digits of i XOR j are 3."""
    both = torch.arange(size)[:, None] ^ torch.arange(size)
    threes = sum(((both >> shift) & 3) == 3 for shift in range(0, 8, 2))
    return (-1.0) ** threes / size**0.5


def rotated(t):
    size = 256 if t.shape[1] % 256 == 0 else 64
    return (t.reshape(-1, size) @ hadamard(size)).view(t.shape)


def int8(t, height, width):
    tiles = t.reshape(-1, height, t.shape[1] // width, width)
    step = tiles.abs().amax((1, 3), keepdim=True).clamp_min(1e-20) / 127
    return ((tiles / step).round() * step).view(t.shape)


def per_row(t):
    return int8(t, 1, t.shape[1])


def e4m3(t):
    step = t.abs().amax(1, keepdim=True) / 448
    return (t / step).to(torch.float8_e4m3fn).float() * step


# How each scheme rounds (activations, weights).
DEFINITIONS = {
    "int8_convrot": (lambda x: per_row(rotated(x)), lambda w: per_row(rotated(w))),
    "int8_row": (per_row, per_row),
    "int8_block128": (lambda x: int8(x, 1, 128), lambda w: int8(w, 128, 128)),
    "fp8_dynamic": (e4m3, e4m3),
}


def reference_sqnr(model, scheme):
    round_input, round_weight = DEFINITIONS[scheme]
    module = model.fresh()
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(round_weight(layer.weight))
            layer.register_forward_pre_hook(lambda _, args: round_input(args[0].flatten(0, -2)).view_as(args[0]))
    return model.sqnr(module)


def load(loader, **sizes):
    try:
        return loader(**sizes)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def dino():
    return load(real_models.load_dino)


def test_t5_convrot_matches_its_definition():
    t5 = load(real_models.load_t5, held_out=8)
    result = quality.measure(t5)
    assert result["layers"] == 84
    assert result["sqnr_db"] == pytest.approx(reference_sqnr(t5, "int8_convrot"), abs=1)
    assert result["sqnr_db"] > 33.4


@pytest.mark.parametrize("scheme", DEFINITIONS)
def test_dino_matches_each_schemes_definition(dino, scheme):
    result = quality.measure(dino, scheme=scheme)
    assert result["layers"] == 72
    assert result["sqnr_db"] == pytest.approx(reference_sqnr(dino, scheme), abs=1)


def test_int8_attention_costs_less_than_the_int8_linear_layers():
    dino = load(attention_quality.load_dino, photos=1)
    attention, linears = (
        attention_quality.measure_attention(dino, comfyui_w8a8.attention),
        attention_quality.measure_linears(dino),
    )
    assert 0.3 < attention["error_%"] <= 1
    assert attention["sqnr_db"] >= linears["sqnr_db"] + 3
