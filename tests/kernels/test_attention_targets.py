"""The attention kernels compile for the cards that they are offered to, fit them, and keep their sums in registers."""

import re
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from comfyui_w8a8.kernels.attention import (
    attention_hopper,
    attention_mma,
    attention_triton,
    prepare_cuda,
    prepare_folded,
)
from comfyui_w8a8.kernels.attention.folded import Folded
from comfyui_w8a8.kernels.attention.layout import TILE, quantized_allocator
from comfyui_w8a8.kernels.attention.passes import Needs
from comfyui_w8a8.kernels.attention.table import ATTENTION, Attention
from comfyui_w8a8.kernels.runtime import nvrtc
from support import machine_code, targets
from support.kernels import CARDS

needs_nvrtc = pytest.mark.skipif(nvrtc.obstacle() is not None, reason=str(nvrtc.obstacle()))
PLAIN, CPU = Attention(1, 2, 2, 64, 64, 128, torch.bfloat16), torch.device("cpu")
NARROW, WIDE = PLAIN._replace(head_dim=64, dtype=torch.float16), PLAIN._replace(head_dim=256)
FALLBACK = PLAIN._replace(masked=True, half_pv=True)


def compiled(text, arch):
    cubin, log = nvrtc.compile_with_log(text, nvrtc.target(CARDS[arch].sm))
    assert set(re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log)) == {"0"}, log
    assert "Performance Loss" not in log  # ptxas says so when it has to serialize wgmma
    return cubin, log


@needs_nvrtc
@pytest.mark.parametrize(
    ("arch", "problem", "which"),
    [
        *(("sm_75", NARROW, 0), ("sm_80", PLAIN, 1), ("sm_86", WIDE, 0), ("sm_86", NARROW, 0), ("sm_90", PLAIN, 0)),
        *(("sm_89", PLAIN, 0), ("sm_89", PLAIN, 1), ("sm_120", PLAIN, 0), ("sm_121", FALLBACK, 0)),
        *(("sm_75", PLAIN, 0), ("sm_89", PLAIN._replace(masked=True), 0)),
    ],
)
def test_mma(arch, problem, which):
    tile = attention_mma.configs(problem, CARDS[arch])[which]
    cubin, _ = compiled(attention_mma.source(tile, problem), arch)
    if (arch, problem) == ("sm_89", PLAIN):
        loop = machine_code.main_loop(cubin, "IMMA")
        scores = tile.warp_rows * TILE // 32
        assert loop["IMMA"] == 2 * scores and loop["F2IP"] == scores // 2 and not loop.keys() & {"I2F", "I2FP", "STL"}
        assert loop.total() < 17.25 * scores  # of which 2.7 are the rescaling, which most tiles skip


def test_every_card_from_ampere_on_has_a_tile_for_every_problem():
    for card in (card for card in CARDS.values() if card.sm >= 80):
        for problem in (PLAIN._replace(head_dim=d, half_pv=half) for d in (64, 128, 256) for half in (False, True)):
            tiles = attention_mma.configs(problem, card)
            assert tiles and all(tile.shared(problem) <= card.shared_memory for tile in tiles)


def test_turing_has_int8_tiles_for_heads_up_to_128():
    offered = [bool(attention_mma.configs(NARROW._replace(head_dim=d), CARDS["sm_75"])) for d in (64, 128, 256)]
    assert offered == [True, True, False]


@needs_nvrtc
@pytest.mark.parametrize("problem", [PLAIN, PLAIN._replace(masked=True), NARROW])
def test_hopper(problem):
    (groups,) = attention_hopper.configs(problem, CARDS["sm_90"])
    _, log = compiled(attention_hopper.source(groups, problem), "sm_90")
    # Warpgroups trade registers, and would wait for ever if the block had not started with all of them.
    assert "Used 128 registers" in log


@needs_nvrtc
@pytest.mark.parametrize(("arch", "problem"), [("sm_75", NARROW), ("sm_89", PLAIN), ("sm_120", FALLBACK)])
def test_pre_pass(arch, problem):
    compiled(prepare_cuda.source(Needs(problem)), arch)


@needs_nvrtc
@pytest.mark.parametrize(
    ("arch", "problem", "weight", "table"),
    [
        *((arch, PLAIN, torch.bfloat16, torch.float32) for arch in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_120")),
        ("sm_75", NARROW, torch.float16, torch.float16),
        ("sm_75", PLAIN._replace(dtype=torch.float16), torch.float16, torch.float32),
        ("sm_90", PLAIN, torch.bfloat16, torch.bfloat16),
        ("sm_121", FALLBACK, torch.float32, torch.float32),
    ],
)
def test_folded_pre_pass(arch, problem, weight, table):
    compiled(prepare_folded.source(Folded(Needs(problem, 0, arch == "sm_90"), weight, table)), arch)


def launches(card):
    """The pre-pass only for one card, since it has no products and little to spill."""
    with pytest.MonkeyPatch.context() as patch:
        if card.arch != "gfx1100":
            patch.setattr(attention_triton, "build_prepare", lambda p, _: lambda q, k, v, mask, _: prepared(p, mask))
        for problem in (PLAIN,) if card.sm else (PLAIN._replace(masked=True), PLAIN):
            tile = attention_triton.configs(problem, card)[0]
            attention_triton.build(tile, problem, CPU)(*ATTENTION.example(problem, CPU))


def prepared(problem, mask):
    return quantized_allocator(problem[:6], False, CPU)(mask), torch.empty(16, dtype=torch.int32)


def test_triton():
    for arch, records in targets.compile_all(launches, ["gfx1100", "gfx1201", "sm_89"]).items():
        assert records[-1]["name"] == "_attention_kernel" and records[-1]["integer_mma"]
        assert all(record["shared"] <= CARDS[arch].shared_memory for record in records)
        if Version(version("triton")) >= Version("3.8"):  # which the tiles were chosen with
            assert not any(record["spilled_registers"] or record["spills_in_loop"] for record in records), arch
