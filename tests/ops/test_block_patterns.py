"""A set of numbers in a pattern picks the blocks that were meant, or is refused."""

import pytest

from comfyui_w8a8.ops.convert import globs
from comfyui_w8a8.ops.convert.globs import matches, parse_exclude, parse_overrides
from comfyui_w8a8.ops.convert.layers import LayerInfo
from comfyui_w8a8.ops.convert.options import Options
from comfyui_w8a8.ops.convert.policy import plan_layers

BLOCKS = range(24)


def picked(text, names):
    return [name for name in names if any(matches(glob, name) for glob in parse_exclude(text))]


@pytest.mark.parametrize(
    ("spellings", "blocks"),
    [
        (["[12]", "[12]*", "{12}", "[ 12 ]", "\uff3b\uff11\uff12\uff3d"], [12]),
        (["[10-12]", "[10\u201312]", "[10 11 12]", "[10...12]", "[10\u202612]", "[10~12]", "[12 - 10]"], [10, 11, 12]),
        (["{10..12}", "1[0-2]", "1[012]", "[10-11,12]", "[1][0-2]"], [10, 11, 12]),
        (["[10;12]", "[10,12,]", "[10\u300112]", "[10\uff0c12]", "[10|12]", "1[02]"], [10, 12]),
        (["[!10-12]", "[^10-12]"], [*range(10), *range(13, 24)]),
        (["[!0]", "[!0]*"], [*range(1, 24)]),
        (["[1,3,5]"], [1, 3, 5]),
        (["[02]"], [0, 2]),
        (["[12][0-9]", "[12]?", "[0-9][0-9]"], [*range(10, 24)]),
        (["[100]"], []),
    ],
)
def test_sets_of_numbers(spellings, blocks):
    names = [f"blocks.{index}.attn.q" for index in BLOCKS]
    for spelling in spellings:
        for text in (f"blocks.{spelling}", f"nothing, blocks.{spelling}.attn.*; other", f"*s.{spelling}.*.q"):
            assert picked(text, names) == [names[index] for index in blocks], text


def test_digits_inside_a_word_are_characters():
    names = ["blocks.1.linear1", "blocks.12.linear1", "blocks.12.linear2", "blocks.12.linear3", "blocks.12.to_q"]
    assert picked("blocks.[12].linear[12]", names) == names[1:3]
    assert picked("*.to_[q,k], *.linear[!12]", names) == names[3:]
    assert picked("blocks.[!0-9]*", [*names, "blocks.last.q"]) == ["blocks.last.q"]
    assert picked("blocks.block[12]", ["blocks.block1.q", "blocks.block12.q"]) == ["blocks.block12.q"]


@pytest.mark.parametrize(
    "numbers", ["[10:12]", "[10 to 12]", "[10-]", "[-1]", "[1.5]", "{0..9..2}", "[0-99999]", "[0-15-6]"]
)
def test_other_spellings_are_refused_when_parsed(numbers):
    with pytest.raises(ValueError, match="Write block numbers as"):
        parse_exclude(f"blocks.{numbers}")
    with pytest.raises(ValueError, match="Write block numbers as"):
        parse_overrides(f"blocks.{numbers} = float")


@pytest.mark.parametrize(
    ("glob", "blocks", "parts", "read_as"),
    [
        ("blocks.[13]", [13], [0, 1, 2, 3], ""),
        ("*.mlp.[02]", BLOCKS, [0, 2], ""),
        ("*.mlp.[13]", BLOCKS, [1, 3], "*.mlp.[1,3]"),
        ("*.mlp.[!13]", BLOCKS, [0, 2], "*.mlp.[!1,3]"),
        ("blocks.[135]", [1, 3, 5], [0, 1, 2, 3], "blocks.[1,3,5]"),
        ("blocks.[13].mlp.[13]", [13], [1, 3], "blocks.[13].mlp.[1,3]"),
        ("blocks.[12].ml[op].[0-1]", [12], [0, 1], ""),
    ],
)
def test_the_model_tells_a_number_from_a_class_of_digits(glob, blocks, parts, read_as):
    layers = [LayerInfo(f"blocks.{block}.mlp.{part}", 256, 256) for block in BLOCKS for part in range(4)]
    for options in (Options.of(exclude=glob), Options.of(overrides=f"{glob} = float")):
        plans, warnings = plan_layers(layers, options)
        assert [plan.name for plan in plans if not plan.format] == [
            f"blocks.{b}.mlp.{p}" for b in blocks for p in parts
        ]
        assert [warning.partition("read as ")[2] for warning in warnings] == ([f"{read_as!r}."] if read_as else [])


def test_each_of_many_patterns_is_translated_once(monkeypatch):
    seen = []
    monkeypatch.setattr(globs, "translate", lambda glob, real=globs.translate: seen.append(glob) or real(glob))
    assert picked("\n".join(f"many.{index}" for index in range(1500)), ["a", "b", "many.1499.q"]) == ["many.1499.q"]
    assert len(seen) == 1500
