"""Options as people type them, and which layer gets what."""

import pytest

from comfyui_w8a8.ops.convert.layers import LayerInfo
from comfyui_w8a8.ops.convert.options import Options
from comfyui_w8a8.ops.convert.policy import plan_layers

BLOCKS = [f"blocks.{i}.{part}" for i in (0, 1, 10) for part in ("attn.Q", "mlp.0")]


def plan(extra=(), **options):
    layers = [LayerInfo(name, 512, 512) for name in BLOCKS] + list(extra)
    plans, warnings = plan_layers(layers, Options.of(**options))
    return {layer.name: layer for layer in plans}, warnings


def floats(**options):
    layers, warnings = plan(**options)
    assert not warnings
    return [name for name, layer in layers.items() if layer.format is None]


@pytest.mark.parametrize(
    "text",
    [
        "blocks.0.*, blocks.1.attn.q",
        "blocks.0.*\r\n\r\n  blocks.1.attn.q  \r\n",
        "blocks.0.*\rblocks.1.attn.q",
        "\ufeff# first block, and one more\nBLOCKS.0.*  # why, really\nBlocks.1.Attn.Q,",
        "diffusion_model.blocks.0; model.diffusion_model.blocks.1.attn.q.weight",
        "\"blocks.0.*\", '*.blocks.1.attn.q'",
        '["blocks.0.*", "blocks.1.attn.q"]',
        "- blocks.0.\uff0a\u3001blocks.1.attn.q",
        ["blocks.0.", "blocks.1.attn.q"],
    ],
)
def test_exclude_as_typed(text):
    assert floats(exclude=text) == ["blocks.0.attn.Q", "blocks.0.mlp.0", "blocks.1.attn.Q"]


@pytest.mark.parametrize(
    ("numbers", "blocks"),
    [
        ("[10-12]", {10}),
        ("[1-10]", {1, 10}),
        ("[0, 10]", {0, 10}),
        ("{0..1}", {0, 1}),
        ("[01]", {0, 1}),
        ("1[0-8]", {10}),
    ],
)
def test_sets_of_block_numbers(numbers, blocks):
    assert {
        int(name.split(".")[1]) for name in floats(exclude=f"blocks.{numbers}.mlp.*, blocks.{numbers}.attn")
    } == blocks


def test_a_number_does_not_match_longer_numbers():
    assert floats(exclude="blocks.1") == ["blocks.1.attn.Q", "blocks.1.mlp.0"]


@pytest.mark.parametrize(
    "overrides",
    [
        "* = int8_row\n*.mlp.* = FLOAT # sensitive\n\n blocks.10.*=int8_tensor",
        {"*": "int8_row", "*.mlp.*": "float", "blocks.10.*": "int8_tensor"},
    ],
)
def test_the_last_override_wins(overrides):
    layers, _ = plan(overrides=overrides)
    schemes = [layer.format and layer.format.scheme for layer in layers.values()]
    assert schemes == ["int8_row", None, "int8_row", None, "int8_tensor", "int8_tensor"]


def test_overrides_beat_the_built_in_rule_but_not_exclude():
    extra = [LayerInfo("time_embed.0", 512, 512)]
    assert floats(extra=extra) == ["time_embed.0"]
    assert floats(extra=extra, overrides="time_embed.0 = int8_row") == []
    assert floats(extra=extra, overrides="* = int8_row", exclude="time_embed") == ["time_embed.0"]


@pytest.mark.parametrize(
    ("name", "outputs", "reason"),
    [
        ("img_in", 512, "embedder"),
        ("input_blocks.1.0.emb_layers.1", 512, "embedder"),
        ("final_layer.adaLN_modulation.1", 512, "output head"),
        ("lm_head", 512, "output head"),
        ("blocks.0.moe.router", 512, "router"),
        ("blocks.0.mlp.gate", 128, "router"),
        ("txtmlp.1", 512, "outside the repeated blocks"),
        ("blocks.0.attn.small", 64, "min_features"),
        ("blocks.0.mlp.gate", 2048, ""),
        ("blocks.0.multihead_attn.q", 512, ""),
        ("blocks.0.img_mod.lin", 3072, ""),
    ],
)
def test_built_in_rule(name, outputs, reason):
    layer = plan([LayerInfo(name, outputs, 512)])[0][name]
    assert (layer.format is None) == bool(reason)
    assert reason in layer.reason


def test_a_model_without_blocks_is_quantized():
    layers = plan_layers([LayerInfo("fc1", 512, 256), LayerInfo("2", 256, 512)], Options.of())[0]
    assert all(layer.format for layer in layers)


@pytest.mark.parametrize(
    ("k", "scheme", "group"), [(512, "convrot", 256), (384, "convrot", 64), (144, "convrot", 16), (130, "row", 0)]
)
def test_rotation_group(k, scheme, group):
    layer = plan([LayerInfo("blocks.2.q", 128, k)])[0]["blocks.2.q"]
    assert (layer.format.scheme, layer.format.rotation, bool(layer.reason)) == (f"int8_{scheme}", group, not group)


def test_a_glob_that_matches_nothing_is_named():
    _, warnings = plan(exclude="attn", overrides="nope.* = float")
    assert len(warnings) == 2 and "'*attn*'" in warnings[0] and "'nope.*'" in warnings[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "fast"}, "backend: 'fast'.*auto, tc"),
        ({"scheme": "int7"}, "scheme: 'int7'"),
        ({"situ": True}, "situ: True"),
        ({"bakend": "tc"}, "option: 'bakend'"),
        ({"min_features": -1}, "min_features"),
        ({"sparse_min_k": "many"}, "sparse_min_k"),
        ({"sparse_fraction": float("nan")}, "sparse_fraction"),
        ({"overrides": "blocks.0.*"}, "cannot read 'blocks.0.*"),
        ({"overrides": "a = int9"}, "overrides.*'int9'"),
        ({"exclude": "a = float"}, "in overrides"),
        ({"backend": "int_mm", "scheme": "int8_weight"}, "'int_mm' cannot run scheme 'int8_weight'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Options.of(**options)
