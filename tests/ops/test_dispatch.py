"""Choosing a backend for cards that are not here, and surviving kernels that fail."""

import logging
from dataclasses import replace

import pytest
import torch

from comfyui_w8a8.kernels.gemm import tuning
from comfyui_w8a8.kernels.runtime import device as devices
from comfyui_w8a8.kernels.runtime import disk_cache
from comfyui_w8a8.kernels.runtime.log import warn_once
from comfyui_w8a8.ops import dispatch
from comfyui_w8a8.ops.engines import dense, int_mm
from comfyui_w8a8.ops.engines.base import Engine
from comfyui_w8a8.ops.schemes import plan_format
from comfyui_w8a8.ops.selfcheck import failure

GPU = torch.device("cuda", 0)
FORMAT = plan_format("int8_convrot", 512, 512)
ADA = devices.Card("RTX 4090", "sm_89", 128, 99 << 10)


@pytest.fixture
def pretend(monkeypatch):
    """Puts in a card's facts, and gives the engines that were tried on it. `broken` fail their self-check."""

    def install(name, arch, broken=()):
        tried = []

        def self_check(engine: Engine, fmt, device):
            tried.append(engine)
            return "its kernel could not be built" if engine in broken else None

        for module in (devices, int_mm):
            monkeypatch.setattr(module, "card", lambda _: devices.Card(name, arch, 40, 64 << 10))
        monkeypatch.setattr(dispatch, "is_capturing", lambda _: False)
        monkeypatch.setattr(dispatch, "_self_check", self_check)
        monkeypatch.setattr(dispatch, "ENGINES", (dense.ENGINE, int_mm.ENGINE, dispatch.dequant.ENGINE))
        return tried

    warn_once.cache_clear()
    return install


@pytest.mark.parametrize(
    ("name", "arch", "backend"),
    [
        ("NVIDIA GeForce RTX 3060", "sm_86", "tc"),
        ("NVIDIA GeForce RTX 5090", "sm_120", "tc"),
        ("AMD Radeon RX 7900 XTX", "gfx1100", "tc"),
        ("NVIDIA GeForce RTX 2060", "sm_75", "int_mm"),
        ("Tesla T4", "sm_75", "int_mm"),
        ("NVIDIA GeForce GTX 1660 SUPER", "sm_75", "dequant"),
        ("NVIDIA GeForce GTX 1080", "sm_61", "dequant"),
        ("AMD Radeon RX 6800", "gfx1030", "dequant"),
    ],
)
def test_only_kernels_that_suit_the_card_are_launched(pretend, name, arch, backend):
    tried = pretend(name, arch)
    choice = dispatch.choose.__wrapped__(FORMAT, "auto", GPU)
    assert choice.backend == backend and (backend == "tc" or name in choice.reason)
    assert tried == ([] if backend == "dequant" else [choice.engine])


def test_apple_gets_dequant():
    choice = dispatch.choose(FORMAT, "auto", torch.device("mps"))
    assert choice.backend == "dequant" and "mps" in choice.reason


def test_a_broken_kernel_falls_back_with_one_warning(pretend, caplog):
    pretend("RTX 4090", "sm_89", broken=[dense.ENGINE])
    with caplog.at_level(logging.WARNING):
        choices = [dispatch.choose.__wrapped__(plan_format("int8_row", n, 512), "tc", GPU) for n in (128, 256)]
    assert {choice.backend for choice in choices} == {"int_mm"}
    assert caplog.messages == ["W8A8: using int_mm, not tc: its kernel could not be built"]


def test_self_check_catches_errors_wrong_numbers_and_nan():
    ones = torch.ones(4)
    assert failure(lambda: (ones, ones), 0.01) is None
    assert "off by 100.0%" in failure(lambda: (2 * ones, ones), 0.01)
    assert "self-check" in failure(lambda: (ones * torch.nan, ones), 0.01)
    assert "ZeroDivisionError" in failure(lambda: 1 / 0, 0.01)


@pytest.mark.parametrize("tokens", [None, 1, 140])
def test_self_check_tries_few_and_many_tokens(tokens):
    def run(feed, *rest):
        return int_mm.run(feed, *rest) * (0.9 if feed.tokens == tokens else 1)

    reason = dispatch._self_check(replace(int_mm.ENGINE, run=run), FORMAT, torch.device("cpu"))
    assert (reason is None) == (tokens is None)


def test_a_full_card_is_not_held_against_a_kernel():
    def trial():
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        failure(trial, 0.01)


def test_rocm_does_not_reuse_a_32_bit_variant_for_a_large_storage(monkeypatch):
    from comfyui_w8a8.kernels.lora.down_triton import _launcher

    monkeypatch.setattr(torch.version, "hip", "7.0")
    launcher = _launcher(torch.device("cpu"), 32, 2)
    small, large = (torch.empty(size, dtype=torch.int8, device="meta")[:16] for size in (2**31 - 1, 2**31))
    assert launcher.variant((small,))[0] != launcher.variant((large,))[0]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("W8A8_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_search_skips_failing_tiles_and_is_remembered_until_its_file_is_damaged(cache):
    options, measured = tuning.candidates(ADA, 2), []

    def measure(tile):
        measured.append(tile)
        if tile == options[0]:
            raise RuntimeError("out of shared memory")
        return abs(options.index(tile) - 2)

    assert [tuning.remembered(ADA, 2, measure) for _ in range(2)] == [options[2]] * 2
    assert measured == list(options)
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-3])
    assert tuning.remembered(ADA, 2, measure) == options[2] and len(measured) == 2 * len(options)


def test_the_search_stops_at_its_deadline(cache, monkeypatch):
    monkeypatch.setattr(tuning, "SEARCH_SECONDS", -1)
    measured = []
    tuning.remembered(ADA, 2, lambda tile: measured.append(tile) or 1.0)
    assert len(measured) == 1


def test_the_search_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("W8A8_AUTOTUNE", "0")
    monkeypatch.setattr(tuning, "card", lambda _: ADA)
    monkeypatch.setattr(tuning, "is_capturing", lambda _: False)
    monkeypatch.setattr(tuning, "_chosen", {})
    assert tuning.choose_tile(pytest.fail, GPU, 4096) == tuning.candidates(ADA, 2)[0]


def test_a_cache_that_cannot_be_written_only_warns(cache, caplog):
    cache.write_text("a file where the folder should be")
    disk_cache.write_entry("entry", b"content")
    assert disk_cache.read_entry("entry") is None and "W8A8_CACHE_DIR" in caplog.text
