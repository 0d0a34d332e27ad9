"""Which warning comes first, and what those about patterns suggest."""

import pytest

from comfyui_w8a8.ops.convert.layers import LayerInfo
from comfyui_w8a8.ops.convert.options import Options
from comfyui_w8a8.ops.convert.policy import plan_layers
from comfyui_w8a8.ops.convert.report import Report

LAYERS = [
    LayerInfo(f"diffusion_model.double_blocks.{block}.{name}", width, 256, "")
    for block in range(3)
    for name, width in (("img_mlp.0", 256), ("gate", 64))
]


def warnings(**options):
    return plan_layers(LAYERS, Options.of(**options))[1]


def test_harm_comes_before_options_and_speed_comes_last():
    report = Report(warnings=["a pattern"])
    report.warn("a slow kernel", logged=True)
    report.warn("pruned")
    first = [line.removeprefix("Warning: ") for line in str(report).splitlines()[:3]]
    assert first == ["pruned", "a pattern", "a slow kernel"]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [("doubel_blocks.1", "double_blocks.1"), ("*.mlp.*", "*.img_mlp"), ("img_mlp", "*img_mlp*"), ("zzz", None)],
)
def test_a_hint_is_a_pattern_that_matches(typed, hint):
    (warning,) = warnings(exclude=typed)
    assert warning.endswith(f"{hint!r}." if hint else "matches no linear layer.")
    assert not warnings(exclude=hint)


def test_an_override_that_loses_says_to_what():
    assert "narrower than min_features (128)" in warnings(overrides="*.gate = int8_weight")[0]
    assert "exclude names the same" in warnings(overrides="*.img_mlp = int8_weight", exclude="double_blocks")[0]
    assert not warnings(overrides="*.gate = float, double_blocks.0 = int8_weight")
