"""In a fused block, INT8 attention's pre-pass does the norm and RoPE of q and k. Every other route gets them written.

Without a GPU, the CUDA kernels for q, k and attention run in the emulator.
"""

import functools
import math
import weakref
from collections import Counter
from unittest import mock

import comfy.ldm.flux.math
import comfy.ldm.modules.attention as host
import pytest
import torch
from comfy.quant_ops import ck
from torch.nn import functional

from comfyui_w8a8.kernels.attention import prepare_folded
from comfyui_w8a8.kernels.runtime import device, driver
from comfyui_w8a8.nodes.attention import W8A8Attention
from comfyui_w8a8.nodes.host import attention as ours
from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.attention_state import SLOT, UNWRITTEN, Tracker, last_run
from comfyui_w8a8.nodes.host.fused.taping import heads, premises
from comfyui_w8a8.nodes.host.replay import unit
from comfyui_w8a8.ops import qk_rope, select
from comfyui_w8a8.ops.attention import contest, int8, unwritten
from comfyui_w8a8.ops.attention.run import Settings
from support import blocks, emulator, kernels, models, patching, replaying, unseen
from support.kernels import DEVICE
from support.simulated_graphs import always_replay
from support.toy_block import TOKENS, WIDTH, Block, inputs

BF16, ON_CPU = torch.bfloat16, DEVICE.type == "cpu"
pytestmark = pytest.mark.usefixtures("inference_mode")


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Counts the launches that fold and those that write q and k. New heads hold NaNs, which show if they are read."""
    counts = Counter()

    def counted(name, launch):
        def run(*operands):
            counts[name + " in a graph" * getattr(device.own_capture, "active", False)] += 1
            return launch(*operands)

        return run

    def planned(q, k, *rest):
        run = qk_rope.planned(q, k, *rest)
        return run if k is None else counted("written", run)

    def selected(*arguments):
        if ON_CPU:  # in the emulator, while the layers stay the CPU's
            with pytest.MonkeyPatch.context() as patch:
                emulator.emulate(patch, "sm_90")
                patch.setattr("comfyui_w8a8.kernels.runtime.nvrtc.obstacle", lambda: None)
                patch.setattr(select, "_self_check", self_check)
                return select.select(*arguments[:3])
        return select.select(*arguments)

    def self_check(operation, *rest, real=select._self_check):
        return real(operation, *rest) if counts["checks"] and operation is unwritten.FOLDED else None  # it is slow here

    def folding(*arguments):
        selection = selected(*arguments)
        return selection._replace(launch=counted("folded", selection.launch))

    def spoiled(shape, dtype, place):
        return lambda: torch.full(shape, math.nan, dtype=dtype, device=place)

    if ON_CPU:
        monkeypatch.setattr(driver, "tensor_map", emulator.tensor_map)
    else:
        kernels.row("qk_rope_cuda", monkeypatch)
    kernels.forget_choices(monkeypatch)
    for module, name, value in (
        (contest, "_SHORTEST", 1),
        (int8, "_choices", {}),
        (unwritten, "_kernels", {}),
        (int8, "select", selected),
        (qk_rope, "select", selected),
        (unwritten, "select", folding),
        (heads, "planned", planned),
        (heads, "allocator", spoiled),
    ):
        monkeypatch.setattr(module, name, value)
    return counts


def unfolded():
    return mock.patch.object(ours._OnlyOverride, "w8a8_folds", False)


def override(earlier=None, **settings):
    tracker = Tracker(Settings(**{"max_error": 0} | settings))
    return (ours.Override if earlier else ours._OnlyOverride)(tracker, earlier)


def taped(seen, block, arguments, attend):
    """What the tape launches. It must give the bits that it does with q and k written at once."""
    keywords = {"transformer_options": {} if attend is None else {SLOT: attend}}
    fused.apply(block)
    with unfolded():
        *_, expected = [unseen.call(block, arguments, keywords).result for _ in range(3)]
    seen["folded"] = seen["written"] = 0
    with unseen.recordings() as recorded:
        result = unseen.call(block, arguments, keywords).result
    assert {outcome.unfused for outcome in unseen.outcomes(block)} == {None} and not recorded
    assert result.isfinite().all() and torch.equal(result, expected)
    return seen["folded"], seen["written"]


def of_one_item(value):
    if isinstance(value, tuple | list):
        return [of_one_item(item) for item in value]
    return value[:1] if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("name", ["flux_double", "flux_single", "flux2_double", "flux2_single", "qwen", "z_image"])
def test_blocks_that_fold(seen, name):
    block, arguments, _ = unseen.build(name, BF16)
    assert taped(seen, block, arguments, override()) == (1, 0)


def test_layers_that_write_where_q_and_k_belong_and_a_mask_of_keys(seen):
    block, _, _ = unseen.build("qwen", BF16)
    *arguments, table = of_one_item(blocks.examples(block, BF16)[1])
    assert taped(seen, block, [*arguments, table.to(BF16)], override()) == (1, 0)


@pytest.mark.parametrize(("name", "dtype"), [("wan_t2v", BF16), ("anima", BF16), ("flux_single", torch.float32)])
def test_blocks_whose_layout_does_not_fold(seen, name, dtype):
    block, arguments, _ = unseen.build(name, dtype)
    assert taped(seen, block, arguments, override()) == (0, 1)


def reading(function, q, k, *args, **kwargs):
    assert UNWRITTEN not in kwargs
    return function(q + 0, k + 0, *args, **kwargs)


def after_ours():
    earlier = override()

    @functools.wraps(earlier)
    def later(function, q, k, *args, **kwargs):
        return earlier(function, q + 0, k + 0, *args, **kwargs)

    return later


ROUTES = {
    "no override": lambda: None,
    "another pack's alone": lambda: reading,
    "another pack's before ours": lambda: override(reading),
    "another pack's after ours": after_ours,
    "exact": lambda: override(precision="exact"),
    "an exact block": lambda: override(exact_blocks=("*",)),
    "the guard's call": lambda: override(max_error=50),
    "a call that the guard rejects": lambda: override(max_error=1e-6),
}


@pytest.mark.parametrize("route", ROUTES)
def test_other_routes_get_q_and_k(seen, route):
    block, arguments, _ = unseen.build("flux_double", BF16)
    assert taped(seen, block, arguments, ROUTES[route]()) == (0, 2)


def test_a_mask_that_goes_exact(seen):
    block, (*arguments, _), _ = unseen.build("flux_single", BF16)
    assert taped(seen, block, (*arguments, blocks.Samples(DEVICE, BF16).normal(2, 16, 16)), override()) == (0, 1)


def test_a_replaced_attention_function(seen, monkeypatch):
    replaced = functools.wraps(host.optimized_attention)(lambda *a, **k: reading(host.optimized_attention, *a, **k))
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", replaced)
    block, arguments, _ = unseen.build("flux_single", BF16)
    assert taped(seen, block, arguments, override()) == (0, 1)


def test_an_attention_kernel_with_a_pre_pass_of_its_own(seen, monkeypatch):
    """As Triton's."""

    def without_needs(real):
        def selected(*arguments):
            selection = real(*arguments)
            return selection._replace(launch=int8.TwoPasses(selection.launch.prepare, selection.launch.attend))

        return selected

    monkeypatch.setattr(int8, "select", without_needs(int8.select))
    block, arguments, _ = unseen.build("flux_single", BF16)
    assert taped(seen, block, arguments, override()) == (0, 1)


def test_a_kernel_that_fails_its_self_check_is_named_and_left_out(seen, monkeypatch, caplog):
    def doubling(*arguments, build=prepare_folded.build):
        return lambda streams, v, mask, scale: build(*arguments)(streams, v, mask, 2 * scale)

    monkeypatch.setattr(prepare_folded, "build", doubling)
    seen["checks"] = 1
    block, arguments, _ = unseen.build("flux_single", BF16)
    assert taped(seen, block, arguments, override()) == (0, 1)
    assert "not using prepare_folded: it failed the numerical self-check" in caplog.text


def test_a_host_that_goes_around_the_override_is_an_error(seen, monkeypatch):
    block, arguments, _ = unseen.build("flux_single", BF16)
    taped(seen, block, arguments, attend := override())
    monkeypatch.setattr(ours.Override, "__call__", lambda _, function, *args, **kwargs: function(*args, **kwargs))
    with pytest.raises(RuntimeError, match="went around"):
        unseen.call(block, arguments, {"transformer_options": {SLOT: attend}})


def program(self, x, table, case, extras, transformer_options):
    def split(x):
        return x.view(len(x), -1, 2, WIDTH).transpose(1, 2)

    def normed(x):
        return functional.rms_norm(split(x), (WIDTH,), self.rms.weight, 1e-6)

    def joined(layer, *cuts):
        return torch.cat([normed(layer(part.contiguous())) for part in x.tensor_split(cuts, 1)], 2)

    source = self.a(x) * 2
    q, k = (joined(self.a, 4, 8), joined(self.b, 4, 8)) if case == "three streams" else map(normed, (source, self.b(x)))
    q, k = ck.apply_rope(q, k, table)
    v = k if case == "k is also v" else split(self.c(x))
    operands = (k, q, v) if case == "k comes first" else (q, k, v)
    if case == "other axes":
        operands = [each.transpose(1, 2) for each in operands]
    count = operands[0].shape[1]
    if case == "containers":
        operands = map(host.AttentionTensorContainer, operands)
    extras = dict(extras, skip_reshape=True, transformer_options=transformer_options)
    out = host.optimized_attention(*operands, count, **extras)
    if case == "q is used again":
        return out + host.optimized_attention(q, v, v, 2, **extras)
    return (out, k.transpose(1, 2)) if case == "k is returned" else out


EXTRAS = {
    "a scale": {"scale": 0.3},
    "float32": {"attn_precision": torch.float32},
    "full precision": {"low_precision_attention": False},
    "an unknown keyword": {"window": 3},
}
FOLDING = ["plain", "a scale", "k comes first", *["containers"] * hasattr(host, "AttentionTensorContainer")]
WRITING = ["k is also v", "other axes", "q is used again", "k is returned", "three streams", *list(EXTRAS)[1:]]


@pytest.mark.parametrize("case", FOLDING + WRITING)
def test_what_else_a_block_may_do(seen, case, monkeypatch):
    monkeypatch.setattr(premises, "TRUSTED", [*premises.TRUSTED, f"{__name__}.", f"{Block.__module__}."])
    x = inputs(0)[0].to(BF16)
    arguments = (
        x,
        blocks.Samples(DEVICE, BF16).rotations(TOKENS // 2, WIDTH, 1),
        case,
        tuple(EXTRAS.get(case, {}).items()),
    )
    expected = (1, 0) if case in FOLDING else (0, 3 if case == "three streams" else 1)
    assert taped(seen, blocks.quantized(Block(program), BF16), arguments, override()) == expected


def attending(family, **options):
    model = models.load(family)
    model.model.manual_cast_dtype = None  # or a CPU would compute in float32
    return W8A8Attention.execute(patching.patch(model, **options), max_error=50).result[0]


@pytest.mark.parametrize("family", ["flux", "flux2"])
def test_a_run_has_the_same_bits_and_the_same_account(seen, family):
    model = attending(family, replay=False)
    with unfolded():
        expected, lines = models.sample(model, family, steps=3), last_run(model).lines()
    assert not seen["folded"] and lines[0].startswith("9 of 9 attention calls ran in INT8")
    seen.clear()
    assert torch.equal(models.sample(model, family, steps=3), expected) and last_run(model).lines() == lines
    assert (seen["folded"], seen["written"]) == (3, 8)  # the guard sees the first step and the third


def test_replay_captures_the_fold(seen, monkeypatch, caplog):
    always_replay(monkeypatch)
    monkeypatch.setattr(unit, "_known", weakref.WeakKeyDictionary())
    plain, replayed = attending("flux", replay=False), attending("flux", replay=True)
    with unfolded():
        expected, _ = replaying.sample(plain, steps=14)
    for _ in range(2):
        result, lines = replaying.sample(replayed, steps=14)
        assert torch.equal(result, expected) and last_run(replayed).lines() == last_run(plain).lines(), lines
    assert seen["folded in a graph"] and "unchecked" not in caplog.text
