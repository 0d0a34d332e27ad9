"""Which kernel gets an attention call on a card, and the guard. The times are scripted; the kernels really run."""

import logging
import weakref
from dataclasses import replace

import pytest
import torch
from attention_quality import relative_error, synthetic
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention

from comfyui_w8a8 import attention
from comfyui_w8a8.kernels.attention.table import ATTENTION
from comfyui_w8a8.kernels.runtime.device import Card
from comfyui_w8a8.ops import search
from comfyui_w8a8.ops.attention import contest, exact, int8
from comfyui_w8a8.ops.attention.call import Operands, Rival
from comfyui_w8a8.ops.attention.exact import TORCH_DEFAULT, exact_attention
from comfyui_w8a8.ops.attention.guard import sampled_error
from comfyui_w8a8.ops.attention.run import Router, Settings, names_block
from comfyui_w8a8.ops.select import Selection, select
from support import kernels

FLASH, CUDNN, EFFICIENT = (backend.name for backend in exact.BACKENDS)
OURS = "attention_torch"


def call(kind="gaussian", queries=512, keys=512, heads=1, device="cpu"):
    return Operands(*synthetic(kind, heads, queries, keys, 64, device))


def restart(monkeypatch):
    kernels.forget_choices(monkeypatch)
    for module in (exact, int8):
        monkeypatch.setattr(module, "_choices", {})


class ScriptedCard:
    """The CPU as an H100. Each kernel moves a clock on by its milliseconds, and cuDNN by more at a new length."""

    def __init__(self, monkeypatch):
        self.ms = {TORCH_DEFAULT.name: 8.0, FLASH: 8.0, CUDNN: 4.0, EFFICIENT: 12.0, OURS: 3.0}
        self.plan_ms, self.now, self.lengths, self.faults, self.calls = 100.0, 0.0, set(), {}, 0
        kernels.pretend(monkeypatch, kernels.CARDS["sm_90"])
        restart(monkeypatch)
        monkeypatch.setenv("W8A8_AUTOTUNE", "1")
        for module in (search, contest):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(exact, "BACKENDS", tuple(map(self.rival, (FLASH, CUDNN, EFFICIENT))))
        monkeypatch.setattr(int8, "select", self.select)
        self.default = self.rival(TORCH_DEFAULT.name)

    def perf_counter(self):
        return self.now / 1e3

    def rival(self, name):
        def attend(call):
            self.now, self.calls = self.now + self.ms[name], self.calls + 1
            if name == CUDNN and call.q.shape not in self.lengths:
                self.lengths.add(call.q.shape)
                self.now += self.plan_ms
            return self.faults.get(name, lambda out: out)(TORCH_DEFAULT.attend(call))

        return Rival(name, attend)

    def select(self, operation, problem, device):
        reference = select(operation, problem, device, "reference")

        def launch(*operands):
            self.now += self.ms[OURS] * (2 if problem.half_pv else 1)
            return reference.launch(*operands)

        return reference._replace(launch=launch)

    def exact(self, **sizes):
        return exact_attention(call(**sizes), self.default)[1]

    def lines(self, kind="gaussian", **sizes):
        run = Router(Settings())
        run.attend(call(kind, **sizes), self.default, "blocks.0", 0)
        return "\n".join(run.lines())


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("W8A8_CACHE_DIR", str(tmp_path))
    return ScriptedCard(monkeypatch)


def raising(error):
    def fault(_):
        raise error

    return fault


def test_the_fastest_is_kept_for_like_sizes_and_the_next_start(card, monkeypatch):
    assert card.exact() == CUDNN
    card.ms[FLASH], card.calls = 1.0, 0
    restart(monkeypatch)
    assert card.exact(queries=600) == CUDNN and card.calls == 1
    assert card.exact(queries=1024) == FLASH


def test_four_times_the_work_has_a_timing_of_its_own(card):
    assert card.exact() == CUDNN
    card.ms[FLASH] = 1.0
    assert card.exact(queries=1023, keys=1023) == FLASH


def test_a_card_too_full_for_a_timing_is_named(card, monkeypatch, caplog):
    monkeypatch.setattr(contest, "is_nearly_full", lambda _: True)
    assert card.exact() == TORCH_DEFAULT.name and "too full to time" in caplog.text


def test_a_sink_that_appears_in_a_four_step_run_is_found():
    run = Router(Settings())
    for kind in ("gaussian", "sink", "sink", "sink"):
        last = call(kind, 64, 4608)
        out = run.attend(last, TORCH_DEFAULT, "blocks.0", 0)
    assert relative_error(out, scaled_dot_product_attention(last.q.float(), last.k.float(), last.v.float())) < 0.03


@pytest.mark.parametrize(("plan_ms", "winner"), [(1400, CUDNN), (1700, TORCH_DEFAULT.name)])
def test_cudnn_pays_for_its_plan_at_a_new_length(card, plan_ms, winner):
    card.plan_ms = plan_ms  # against 4 ms saved on each of 400 calls
    assert card.exact() == winner


def test_a_plan_is_charged_again_where_two_sizes_are_timed_as_one(card, monkeypatch):
    monkeypatch.setattr(contest, "_MOST_ROWS", 512)
    card.plan_ms = 7000
    assert card.exact(heads=4) == card.exact(heads=2) == TORCH_DEFAULT.name


def test_a_large_call_is_timed_smaller_and_its_gain_counts_in_full(card, monkeypatch):
    monkeypatch.setattr(contest, "_MOST_ROWS", 512)
    card.plan_ms = 3000
    assert card.exact(heads=4) == CUDNN
    assert {shape[1] for shape in card.lengths} == {1, 4}


@pytest.mark.parametrize("fault", [raising(RuntimeError("No execution plans")), torch.zeros_like, torch.log])
def test_a_kernel_that_refuses_or_is_wrong_is_not_chosen(card, fault):
    card.faults[CUDNN] = fault
    assert card.exact() == TORCH_DEFAULT.name


def test_a_refusal_later_on_costs_that_call_alone(card, caplog):
    card.exact()
    card.faults[CUDNN] = raising(RuntimeError("No execution plans"))
    assert card.exact() == TORCH_DEFAULT.name and "cuDNN refused an attention call (No execution" in caplog.text
    card.faults[CUDNN] = raising(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        card.exact()
    card.faults.clear()
    assert card.exact() == CUDNN


def test_a_search_on_a_full_card_is_not_kept(card, monkeypatch):
    card.faults[FLASH] = raising(torch.OutOfMemoryError())
    assert card.exact() == TORCH_DEFAULT.name
    card.faults.clear()
    restart(monkeypatch)
    assert card.exact() == CUDNN


def test_nothing_is_timed_for_short_calls_or_without_autotune(card, monkeypatch):
    assert "too few queries or keys" in card.lines(keys=77)
    monkeypatch.setenv("W8A8_AUTOTUNE", "0")
    assert card.exact() == TORCH_DEFAULT.name and "1 of 1" in card.lines() and card.calls == 2


@pytest.mark.parametrize(("ours", "line"), [(3.0, "1 of 1"), (4.3, "1 ran exact on cuDNN: INT8 was no faster")])
def test_int8_must_beat_the_exact_kernel(card, ours, line):
    card.ms[OURS], card.plan_ms = ours, 1000  # a plan is made once, so it excuses no slower call
    assert line in card.lines()


def test_the_guard_passes_over_16_bit_pv_where_exact_is_faster(card):
    assert "moved blocks.0 to the exact kernel" in card.lines("sink")


def test_a_call_reaches_the_cards_own_kernels(tc_device, monkeypatch):
    monkeypatch.setattr(contest, "_SHORTEST", 1)
    restart(monkeypatch)
    run, one = Router(Settings()), call("sink", 16, 200, device=tc_device)
    one.mask = torch.zeros(1, 1, 1, 200, device=tc_device)
    one.mask[..., 150:] = -torch.finfo(torch.float32).max
    assert sampled_error(one, run.attend(one, TORCH_DEFAULT, "blocks.0", 0)) < 0.03
    assert "1 of them with 16-bit P.V" in run.lines()[0] and OURS not in run.lines()[0]


def test_a_card_without_kernels_says_so(monkeypatch):
    kernels.pretend(monkeypatch, Card("GTX 1080", "sm_61", 20, 48 << 10))
    restart(monkeypatch)
    assert "GTX 1080" in int8.obstacle(torch.device("cpu")).text
    assert "GTX 1080" in int8.int8_kernel(call(), TORCH_DEFAULT)


@pytest.mark.parametrize("backend", exact.BACKENDS, ids=lambda backend: backend.name)
def test_torchs_ops_take_our_arguments(backend, monkeypatch):
    monkeypatch.setattr(exact, "_require", lambda *_: None)
    with FakeTensorMode():
        q, k = (torch.empty(2, 4, length, 64, dtype=torch.bfloat16, device="cuda") for length in (600, 700))
        assert backend.attend(Operands(q, k, k, scale=0.1)).shape == q.shape


@pytest.mark.gpu
@pytest.mark.parametrize("backend", exact.BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_torchs_kernels_are_right_or_refuse(backend, kv_heads):
    q, k, v = synthetic("hard", 4, 700, 900, 128, "cuda")
    one = Operands(q.half(), k[:, :kv_heads].half(), v[:, :kv_heads].half(), scale=0.05)
    try:
        out = backend.attend(one)
    except exact.RefusedError as error:
        pytest.skip(f"{backend.name}: {error}")
    assert sampled_error(one, out) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "exact"])
def test_a_real_search_leaves_torchs_flags_alone_and_repeats(precision, monkeypatch, tmp_path, caplog):
    def flags():
        names = "flash", "cudnn", "mem_efficient", "math"
        return [getattr(torch.backends.cuda, f"{n}_sdp_enabled")() for n in names], torch._C._get_sdp_priority_order()

    monkeypatch.setenv("W8A8_AUTOTUNE", "1")
    monkeypatch.setenv("W8A8_CACHE_DIR", str(tmp_path))
    q, k, v = synthetic("gaussian", 8, 4608, 4608, 128, "cuda")
    expected, before, results = scaled_dot_product_attention(q, k, v).float(), flags(), []
    for _ in range(2):
        restart(monkeypatch)
        with caplog.at_level(logging.WARNING):
            results.append(attention(q, k, v, precision=precision))
    assert torch.equal(*results) and flags() == before and "refused" not in caplog.text
    assert relative_error(results[0], expected) < (0.02 if precision == "int8" else 0.005)


@pytest.mark.parametrize("mask", [None, torch.arange(512).view(1, 1, 1, -1) < 300])
def test_the_sample_of_rows_finds_the_whole_error(mask):
    q, k, v = synthetic("gaussian", 4, 300, 512, 64)
    one = Operands(q, k[:, :2], v[:, :2], mask, 0.2)
    out = attention(one.q, one.k, one.v, mask, 0.2)
    whole = TORCH_DEFAULT.attend(Operands(one.q.float(), one.k.float(), one.v.float(), mask, 0.2))
    assert sampled_error(one, out) == pytest.approx(relative_error(out, whole), rel=0.1)


@pytest.mark.parametrize(
    ("max_error", "least", "most", "line"),
    [(0, 0.1, 1, "2 of 2"), (3, 0.005, 0.03, "to 16-bit P.V: INT8 was off"), (0.5, 0, 0.005, "to the exact kernel")],
)
def test_the_guard_moves_a_block_with_a_sink_from_its_first_call_on(max_error, least, most, line):
    run, sink = Router(Settings(max_error=max_error)), call("sink", 64, 2048)
    expected = scaled_dot_product_attention(sink.q.float(), sink.k.float(), sink.v.float())
    first, second = (run.attend(call("sink", 64, 2048), TORCH_DEFAULT, "blocks.1", 0) for _ in range(2))
    assert torch.equal(first, second) and least < relative_error(first, expected) < most
    assert line in "\n".join(run.lines())


def test_a_sink_that_forms_later_in_the_run_is_found_and_other_calls_stay():
    run = Router(Settings())
    for kind in ["gaussian"] * 9 + ["sink"] * 2:
        run.attend(call(kind, 8, 512), TORCH_DEFAULT, "blocks.1", 0)
        run.attend(call("gaussian", 8, 512), TORCH_DEFAULT, "blocks.1", 1)
    assert run.lines()[0] == f"22 of 22 attention calls ran in INT8 on {OURS}, 2 of them with 16-bit P.V."


def test_q_k_and_v_are_let_go_before_the_result_is_made(tc_device):
    def attend(prepared):
        assert [tensor() for tensor in held] == [None] * 3
        return kernel.launch.attend(prepared)

    one = call(queries=24, keys=70, device=tc_device)
    kernel, held = select(ATTENTION, one.problem, tc_device), [weakref.ref(x) for x in (one.q, one.k, one.v)]
    expected = int8.int8_attention(kernel, one)
    watched = Selection(kernel.name, replace(kernel.launch, attend=attend), ())
    assert torch.equal(int8.int8_attention(watched, one, release=True), expected)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("0, 12", [0, 12]),
        ("1 2", [1, 2]),
        ("10-12", [10, 11, 12]),
        ("[0,11]", [0, 11]),
        ("\uff11\uff10\uff0c 3", [3, 10]),
        ("[!0-10]", [11, 12]),
        ("Blocks.1", [1]),
        ("diffusion_model.blocks.[11-12]", [11, 12]),
        ("", []),
    ],
)
def test_exact_blocks_as_people_type_them(text, numbers):
    entries = Settings.of(text).exact_blocks
    assert [n for n in range(13) if any(names_block(entry, f"blocks.{n}.1") for entry in entries)] == numbers


@pytest.mark.parametrize("inputs", [{"exact_blocks": "-1"}, {"exact_blocks": "0 = exact"}, {"max_error": -1.0}])
def test_bad_settings_are_named(inputs):
    with pytest.raises(ValueError, match=f"^{next(iter(inputs))}"):
        Settings.of(**inputs)
