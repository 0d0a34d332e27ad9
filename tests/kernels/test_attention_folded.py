"""The pre-pass that does the norm and RoPE itself has the bits of `qk_rope_cuda` and the plain pre-pass.

Without a GPU, all three run in the emulator.
"""

import math

import pytest
import torch

from comfyui_w8a8.kernels.attention import layout, prepare_cuda, prepare_folded
from comfyui_w8a8.kernels.attention.folded import FOLDED, Folded, can_fold
from comfyui_w8a8.kernels.attention.passes import Needs
from comfyui_w8a8.kernels.attention.table import Attention
from comfyui_w8a8.kernels.qk_rope.table import QkRope
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops.select import NoKernelError, select
from support import kernels
from support.emulator import emulate
from support.kernels import DEVICE

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def rope(monkeypatch):
    def spoiled(shape, dtype, device):
        return lambda: torch.full(shape, math.nan if dtype.is_floating_point else 127, dtype=dtype, device=device)

    for module in (layout, prepare_cuda):
        monkeypatch.setattr(module, "allocator", spoiled)
    if DEVICE.type == "cpu":
        emulate(monkeypatch, "sm_90")
        monkeypatch.setattr("comfyui_w8a8.kernels.runtime.nvrtc.obstacle", lambda: None)
    kernels.forget_choices(monkeypatch)
    return kernels.row("qk_rope_cuda", monkeypatch)


def problem_of(counts, batch=1, heads=2, kv_heads=2, width=128, dtype=BF16, weight=BF16, table=F32, **options):
    attention = Attention(batch, heads, kv_heads, sum(counts), sum(counts), width, dtype, **options)
    return Folded(Needs(attention, 24, unsigned_v=not attention.half_pv), weight, table)


def operands(problem, counts, tables=1):
    """Each stream is a projection of its own, with its own norms. They share a table, and q and k start as NaNs."""
    batch, heads, kv_heads, tokens, _, width, dtype, masked, _ = problem.needs.attention
    q, k = (torch.full((batch, tokens, n, width), math.nan, dtype=dtype, device=DEVICE) for n in (heads, kv_heads))
    table = noise(tables, tokens, 1, width // 2, 2, 2, seed=9, dtype=problem.rotations, device=DEVICE)
    streams = []
    for n, (count, *outs, rows) in enumerate(zip(counts, *(x.split(counts, 1) for x in (q, k, table)), strict=True)):
        both = noise(batch, count, heads + kv_heads + n, width, seed=n, dtype=dtype, device=DEVICE) + 0.5
        weights = noise(2, width, seed=4 + n, dtype=problem.weight, device=DEVICE)
        parts = zip(both.split([heads, kv_heads, n], 2), weights, (0.3 * n, 0.1 + n), outs, strict=False)
        streams.append((*parts, rows))
    v = noise(batch, kv_heads, tokens, width, seed=7, dtype=dtype, device=DEVICE)
    return streams, q, k, v, noise(batch, tokens, seed=8, device=DEVICE) > -0.5 if masked else None


def assert_same_bits(rope, problem, streams, q, k, v, mask):
    got, scratch = prepare_folded.build(None, problem, DEVICE)(streams, v, mask, 0.1)
    assert q.isnan().all() and k.isnan().all() and not scratch[:24].any()
    for stream in streams:
        rope(*stream)
    expected, _ = prepare_cuda.build_prepare(problem.needs, DEVICE)(q.transpose(1, 2), k.transpose(1, 2), v, mask, 0.1)
    torch.testing.assert_close(got._asdict(), expected._asdict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("counts", "tables", "options"),
    [
        ((128,), 1, {}),
        ((37, 230), 2, dict(batch=2, heads=5, kv_heads=5)),  # a block has heads of both q and k
        ((9, 60), 1, dict(batch=2, heads=6, kv_heads=2, table=BF16, masked=True)),
        ((1, 130), 1, dict(width=64, dtype=F16, weight=F32, half_pv=True)),
        ((77,), 1, dict(width=64, dtype=F16, weight=F16, table=F16)),
    ],
)
def test_ragged_streams_have_the_bits_of_the_two_kernels(rope, counts, tables, options):
    problem = problem_of(counts, **options)
    assert_same_bits(rope, problem, *operands(problem, counts, tables))


def test_operands_that_start_anywhere_or_have_gaps(rope):
    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    problem = problem_of((20, 30), batch=2)
    (first, second), *rest = operands(problem, (20, 30))
    first = *((shifted(x), shifted(weight), eps, out) for x, weight, eps, out in first[:2]), shifted(first[2])
    got = prepare_folded.build(None, problem, DEVICE)(
        [first, (*second[:2], second[2].mT.contiguous().mT)], rest[2], None, 0.1
    )
    expected = prepare_folded.build(None, problem, DEVICE)(operands(problem, (20, 30))[0], rest[2], None, 0.1)
    torch.testing.assert_close(got[0]._asdict(), expected[0]._asdict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_full_card_has_the_bits_of_the_two_kernels(rope):
    problem = problem_of((512, 4096), heads=24, kv_heads=24)
    for _ in range(3):
        assert_same_bits(rope, problem, *operands(problem, (512, 4096)))


@pytest.mark.parametrize("options", [{}, dict(width=64, dtype=F16, weight=F32, half_pv=True, masked=True)])
def test_it_agrees_with_its_reference_in_the_self_check(rope, options):
    name, _, warnings = select(FOLDED, problem_of((4608,), **options), DEVICE)
    assert name == "prepare_folded" and not warnings


def test_the_self_check_sees_one_streams_norm_given_to_the_other(rope, monkeypatch):
    def mistaken(*arguments):
        def launch(streams, *rest):
            first, (q, (k, _, *others), table) = streams
            return real([first, (q, (k, first[1][1], *others), table)], *rest)

        real = build(*arguments)
        return launch

    build = prepare_folded.build
    monkeypatch.setattr(prepare_folded, "build", mistaken)
    with pytest.raises(NoKernelError, match="self-check"):
        select(FOLDED, problem_of((4608,)), DEVICE)


def test_what_it_does_not_take():
    flux = QkRope(1, 9, 24, 24, 128, False, BF16, BF16, F32)
    others = dict(k_heads=0, head_dim=96, across_heads=True, dtype=F32, weight=None, rotations=None)
    assert can_fold(flux)
    for name, value in (others | dict(halves=True, table_by_head=True)).items():
        assert not can_fold(flux._replace(**{name: value})), name
