"""The 2:4 kernels compile for the cards that users have, fit them, and are launched on tiles that suit the problem."""

import re

import pytest
import torch

from comfyui_w8a8.kernels.runtime import nvrtc
from comfyui_w8a8.kernels.runtime.device import Card
from comfyui_w8a8.kernels.sparse.expand_triton import sparse_expand
from comfyui_w8a8.kernels.sparse.tiles import WGMMA_TILES, Variant, best_tile, mma_tiles
from support import targets

needs_nvrtc = pytest.mark.skipif(nvrtc.obstacle() is not None, reason=str(nvrtc.obstacle()))

PLAIN, EVERY_TERM = Variant(torch.bfloat16), Variant(torch.float16, side=True, sink=True)


def assert_clean(tile, variant, arch, spills=0):
    _, log = nvrtc.compile_with_log(tile.source(variant), arch)
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= spills, log
    assert "Performance Loss" not in log  # ptxas says so when it has to serialize wgmma


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_mma_kernel(arch):
    wide, narrow = mma_tiles(targets.TARGETS[arch])
    assert max(wide.shared, narrow.shared) <= targets.TARGETS[arch]
    for tile, variant in ((wide, PLAIN), (wide, EVERY_TERM), (narrow, Variant(torch.float32))):
        assert_clean(tile, variant, arch)


@needs_nvrtc
@pytest.mark.parametrize("tile", WGMMA_TILES, ids=lambda tile: str(tile.tokens))
def test_wgmma_kernel(tile):
    # The widest tile's sums leave 32 registers for everything else, and a few values wait in memory.
    for variant in (PLAIN, EVERY_TERM) if tile.tokens in (64, 192, 208) else (PLAIN,):
        assert_clean(tile, variant, "sm_90a", spills=64 if tile.tokens == 208 else 0)


def launches(card):
    sparse_expand(torch.zeros(64, 256, dtype=torch.int8), torch.zeros(64, 64, dtype=torch.uint8))


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_expansion_kernel(arch):
    assert [record["name"] for record in targets.compile_all(launches, arch)] == ["_sparse_expand_kernel"]


@pytest.mark.parametrize("card", [Card("H100", "sm_90", 132, 227 << 10), Card("RTX 4090", "sm_89", 128, 99 << 10)])
def test_few_tokens_get_a_narrow_tile_and_many_a_wide_one(card):
    few, many = best_tile(card, 50, 3072, 3072), best_tile(card, 32760, 5120, 5120)
    assert few.tokens < many.tokens
    assert {few, many} <= set(WGMMA_TILES if card.sm == 90 else mma_tiles(card.shared_memory))
