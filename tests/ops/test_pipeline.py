"""The conversion that every entry point shares, on sources made by hand."""

import logging

import pytest
import torch

from comfyui_w8a8.ops.convert.layers import LayerInfo, LayerSource, Placement, StoredCodes
from comfyui_w8a8.ops.convert.options import Options
from comfyui_w8a8.ops.convert.pipeline import Conversion
from comfyui_w8a8.ops.convert.stored import Keep
from comfyui_w8a8.ops.runner import Route, Runner
from comfyui_w8a8.ops.schemes import plan_format, quantize

CPU = torch.device("cpu")
W = torch.randn(256, 768, generator=torch.Generator().manual_seed(0))
CODES = quantize(W, plan_format("int8_row", *W.shape))


def source(name, stored=None, runs=None):
    return LayerSource(LayerInfo(name, *W.shape), W.nbytes, lambda _: W, Placement(CPU, runs), stored)


@pytest.mark.parametrize(
    ("keep", "options", "kept"),
    [
        (Keep.EVERYTHING, {"scheme": "int4_weight"}, True),
        (Keep.EVERYTHING, {"exclude": "codes"}, True),
        (Keep.UNLESS_ASKED, {}, True),
        (Keep.UNLESS_ASKED, {"scheme": "int8_row"}, True),
        (Keep.UNLESS_ASKED, {"scheme": "int4_weight"}, False),
        (Keep.UNLESS_ASKED, {"overrides": "codes = int8_convrot"}, False),
        (Keep.UNLESS_ASKED, {"backend": "sparse"}, False),
        (Keep.IF_PLANNED, {}, False),
        (Keep.IF_PLANNED, {"scheme": "int8_row"}, True),
    ],
)
def test_when_stored_codes_are_kept(keep, options, kept):
    stored = StoredCodes(CODES.format, lambda: CODES, "kept", "decoded")
    conversion = Conversion([source("codes", stored), source("plain")], Options.of(**options), keep)
    assert (conversion.weight("codes").codes is CODES.codes) == kept
    assert conversion.plans["codes"].reason == ("kept" if kept else "decoded")
    assert (conversion.plans["plain"].format is None) == (keep is Keep.EVERYTHING)


def test_the_report_gives_the_route_that_was_warmed_up(monkeypatch, caplog):
    calls, route = [], Route("tc", ("quantize_cuda", "gemm_hopper"), {}, ("Already in the log.",))
    monkeypatch.setattr(Runner, "warm_up", lambda runner, *where: calls.append((runner.name, *where)) or route)
    sources = [source("runs", runs=(CPU, torch.float16)), source("for_a_file")]
    conversion = Conversion(sources, Options.of(exclude="nothing"))
    for name in ("for_a_file", "runs"):
        conversion.weight(name)
    report = conversion.finish()
    with caplog.at_level(logging.WARNING):
        report.log_warnings()

    assert [(layer.backend, layer.kernels) for layer in report.layers] == [("tc", route.kernels), ("", ())]
    assert "Kernels: quantize_cuda, gemm_hopper." in str(report) and "Already in the log." in report.warnings
    assert "matches no linear layer" in caplog.text and "Already" not in caplog.text
    assert calls == [("runs", CPU, torch.float16)]
