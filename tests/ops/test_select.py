"""Choosing kernels: for cards that are not here, past kernels that fail, and by timing them."""

import logging
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_w8a8.kernels.gemm import gemm_int_mm, gemm_kitchen
from comfyui_w8a8.kernels.gemm.table import GEMM, Gemm
from comfyui_w8a8.kernels.quantize.table import Quantize
from comfyui_w8a8.kernels.runtime import device as devices
from comfyui_w8a8.kernels.runtime import disk_cache, memory, obstacles
from comfyui_w8a8.kernels.runtime.device import Card
from comfyui_w8a8.kernels.runtime.reasons import Kind
from comfyui_w8a8.kernels.runtime.table import Kernel, Operation, Role
from comfyui_w8a8.ops import eager, search, select, speed
from comfyui_w8a8.ops.engines import plan_call
from comfyui_w8a8.ops.engines.base import Call
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import plan_format, quantize
from support import kernels
from support.kernels import CARDS

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FORMAT = plan_format("int8_convrot", 512, 512)


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    kernels.forget_choices(monkeypatch)
    monkeypatch.setenv("W8A8_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("W8A8_AUTOTUNE", raising=False)
    disable(monkeypatch, "")


def disable(monkeypatch, names):
    monkeypatch.setenv("W8A8_DISABLE", names)


@pytest.fixture
def route(monkeypatch):
    """What a card would run, if every kernel that it is offered passed its check. Nothing is built."""
    monkeypatch.setattr(select, "_self_check", lambda *_: None)
    monkeypatch.setattr(Operation, "build", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setenv("W8A8_AUTOTUNE", "0")

    def find(card, fmt=FORMAT, tokens=4096, dtype=torch.float16, act=None, rank=0):
        kernels.pretend(monkeypatch, card)
        return plan_call(fmt, "auto", Call(Quantize(tokens, fmt.in_features, dtype, act), GPU, True, rank))[1]

    return find


@pytest.mark.parametrize(
    ("arch", "off", "expected"),
    [
        ("sm_90", "", "quantize_cuda gemm_hopper"),
        ("sm_90", "triton", "quantize_cuda gemm_hopper"),
        ("sm_90", '"Hopper, triton"', "quantize_cuda gemm_mma"),
        ("sm_90", "cuda", "quantize_triton gemm_triton"),
        ("sm_90", "cuda,triton,replay", "quantize_torch gemm_int_mm"),
        *((arch, "triton", "quantize_cuda gemm_mma") for arch in ("sm_75", "sm_86", "sm_89", "sm_120", "sm_121")),
        ("gfx1100", "", "quantize_triton gemm_triton"),
    ],
)
def test_each_card_gets_its_kernels(route, monkeypatch, arch, off, expected):
    disable(monkeypatch, off)
    assert route(CARDS[arch]).kernels == tuple(expected.split())


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_89", "sm_120"])
def test_without_triton_common_layers_run_on_our_cuda_kernels_and_nothing_warns(route, monkeypatch, arch):
    disable(monkeypatch, "triton")
    card, int4, fp8 = CARDS[arch], plan_format("int4_weight", 512, 512), plan_format("fp8_dynamic", 512, 512)
    routes = {
        "quantize_cuda lora_down_cuda gemm_mma": route(card, tokens=75600, act="silu", rank=128),
        "quantize_cuda weight_only_cuda": route(card, tokens=2),
        "quantize_cuda gemm_mma": route(card, tokens=2, dtype=torch.float32),
        "weight_only_cuda": route(card, int4, tokens=77),
        "dequantize_cuda": route(card, int4),
    }
    for expected, found in routes.items():
        assert (found.backend, found.kernels, found.warnings) == ("tc", tuple(expected.split()), ())
    assert route(card, fp8).kernels == (("quantize_cuda", "gemm_mma") if card.sm >= 89 else ("dequantize_cuda",))


@pytest.mark.parametrize(
    ("name", "arch", "cause"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", "sm_75", "GTX 1660"),
        ("NVIDIA T400 4GB", "sm_75", "T400"),
        ("NVIDIA GeForce GTX 1080", "sm_61", "GTX 1080"),
        ("AMD Radeon RX 6800", "gfx1030", "RX 6800"),
        ("AMD Radeon RX 6800 [ZLUDA]", "zluda", "install a ROCm build"),
    ],
)
def test_cards_without_int8_units_are_sent_no_kernel(route, name, arch, cause):
    found = route(Card(name, arch, 40, 64 << 10))
    assert (found.backend, found.kernels) == ("dequant", ("quantize_torch",))
    assert cause in found.warnings[0]


@pytest.mark.parametrize(("cuda", "offered"), [("12.4", False), ("12.6", True)])
def test_the_2_4_weight_only_kernel_is_offered_only_where_it_compiles(route, monkeypatch, cuda, offered):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    fmt, call = replace(plan_format("int8_weight", 512, 512), sparse=True), Call(Quantize(4, 512, torch.float16), GPU)
    route(CARDS["sm_86"])
    assert ("weight_only_cuda" in plan_call(fmt, "auto", call).route.kernels) == offered


def test_zluda_is_known_by_its_name(monkeypatch):
    facts = SimpleNamespace(name="AMD Radeon RX 6800 [ZLUDA]", major=8, minor=8, multi_processor_count=30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    assert devices._read_card.__wrapped__(GPU).arch == "zluda"


@pytest.mark.parametrize(
    ("version", "hip", "backend"),
    [("2.9.1", "7.13.1", "dequant"), ("2.12.0a0", "7.2.53211-9f6f3fe", "dequant"), ("2.11.0", "7.13.1", "int_mm")],
)
def test_a_radeon_under_windows_is_kept_from_the_matmul_that_kills_old_torch(route, monkeypatch, version, hip, backend):
    disable(monkeypatch, "triton")
    route(CARDS["gfx1100"])  # imports all that it needs
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    assert route(CARDS["gfx1100"]).backend == backend


@pytest.mark.parametrize(("kind", "backend"), [("mps", "dequant"), ("xpu", "int_mm")])
def test_other_accelerators_get_int_mm_where_torch_has_it(route, monkeypatch, kind, backend):
    monkeypatch.setattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda _, key: key == "XPU")
    found = plan_call(FORMAT, "auto", Call(Quantize(64, 512, torch.float16), torch.device(kind, 0)))[1]
    assert found.backend == backend and kind in found.why


@pytest.mark.parametrize(
    ("arch", "system", "advice"),
    [("sm_89", "win32", "python_embeded"), ("sm_89", "linux", "python3-dev"), ("sm_121", "linux", "TRITON_PTXAS_PATH")],
)
def test_the_remedy_for_a_triton_that_cannot_build_fits_the_machine(monkeypatch, arch, system, advice):
    kernels.pretend(monkeypatch, CARDS[arch])
    monkeypatch.setattr(sys, "platform", system)
    assert advice in obstacles.triton_remedy(GPU)


def test_a_misspelt_switch_is_named(monkeypatch):
    disable(monkeypatch, "hopper, tritton")
    with pytest.raises(ValueError, match=r"W8A8_DISABLE has 'tritton'.*hopper, cuda, triton, replay"):
        devices.disabled()


# From here on, a table of kernels that multiply by a factor, against a reference that multiplies by 1.


@pytest.fixture
def table(monkeypatch):
    """Makes an operation from {name: factor or function}, with a list of the kernels that get built."""

    def make(searched=False, role=Role.ORDINARY, **factors):
        built = []
        for name, factor in factors.items():
            launch = factor if callable(factor) else (lambda x, factor=factor: x * factor)
            build = lambda *_, name=name, launch=launch: built.append(name) or launch  # noqa: E731
            monkeypatch.setitem(sys.modules, f"toy.{name}", SimpleNamespace(configs=lambda *_: [0], build=build))
        rows = tuple(Kernel(name, obstacles.no_obstacle, 0.01, role) for name in factors)
        example = lambda problem, device: (torch.ones(4),)  # noqa: E731
        shared = (lambda problem: (problem // 100, problem)) if searched else None
        return Operation("toy", "toy", rows, lambda _, x: x, example, lambda _: 0, search=shared), built

    return make


def raising(error):
    def launch(x):
        raise error

    return launch


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        (2, Kind.WRONG, "off by 100.0%"),
        (torch.nan, Kind.WRONG, "self-check"),
        (raising(OSError("no")), Kind.BROKEN, "OSError"),
    ],
)
def test_a_failing_kernel_gives_way_to_the_next_with_one_warning(table, caplog, fault, kind, text):
    operation, built = table(bad=fault, good=1)
    with caplog.at_level(logging.WARNING):
        chosen = [select.select(operation, problem, CPU) for problem in (1, 2, 2)]
    assert [selection.name for selection in chosen] == ["good"] * 3
    assert caplog.messages == [f"W8A8: {chosen[1].warnings[0]}"] and text in caplog.text
    assert [(failure.kernel, failure.reason.kind) for failure in select.failures] == [("bad", kind)]
    assert built == ["bad", "good", "good", "good"]  # one check each, then one build for each problem


def test_an_int8_product_that_is_a_few_percent_small_is_refused(monkeypatch):
    build = gemm_int_mm.build
    monkeypatch.setattr(gemm_int_mm, "build", lambda *args: lambda *operands: build(*args)(*operands) * 0.98)
    found = Runner("", FORMAT, "int_mm").warm_up(CPU, torch.float16)
    assert (found.backend, found.passed_over["int_mm"].kind) == ("dequant", Kind.WRONG)


def test_no_row_is_looser_than_a_result_that_is_three_percent_off():
    assert max(kernel.tolerance for _, kernel in kernels.ROWS.values()) < 0.03


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_a_full_card_is_not_held_against_a_kernel(table, error):
    errors = [error]
    operation, _ = table(only=lambda x: raising(errors.pop())(x) if errors else x)
    with pytest.raises(RuntimeError):
        select.select(operation, 1, CPU)
    assert select.select(operation, 1, CPU).name == "only" and not select.failures


def capturing(monkeypatch, state):
    for module in (select, search, eager):
        monkeypatch.setattr(module, "is_capturing", lambda _: state)


def test_a_check_that_graph_capture_put_off_is_made_at_the_next_call(monkeypatch, caplog):
    build = gemm_int_mm.build
    monkeypatch.setattr(gemm_int_mm, "build", lambda *args: lambda *operands: build(*args)(*operands).zero_())
    runner, weight, x = Runner("", FORMAT, "int_mm"), quantize(torch.eye(512), FORMAT), torch.ones(20, 512)
    capturing(monkeypatch, True)
    assert not runner(x, weight, None).any() and "unchecked" in caplog.text
    capturing(monkeypatch, False)
    torch.testing.assert_close(runner(x, weight, None), x, rtol=0.02, atol=0)


def test_trials_run_outside_the_hosts_memory_recording(table, monkeypatch):
    paused, seen = [], []

    @contextmanager
    def pause():
        paused.append(True)
        yield
        paused.pop()

    def launch(x):
        seen.append(bool(paused))
        return x

    monkeypatch.setattr(memory, "_pause_recording", pause)
    select.select(table(searched=True, one=launch, two=launch)[0], 1, CPU)
    assert len(seen) > 4 and all(seen)


@pytest.fixture
def clock(monkeypatch):
    """Gives each timed kernel the time that it names, and lists the searches."""
    searches = []

    def call_times(calls, device):
        searches.append([call.func.time for call in calls])
        return searches[-1]

    monkeypatch.setattr(search, "call_times", call_times)
    return searches


def taking(time, factor=1):
    def launch(x):
        return x * factor

    launch.time = time
    return launch


def restart(monkeypatch):
    kernels.forget_choices(monkeypatch)


def test_the_search_takes_the_fastest_that_is_right_and_keeps_it_until_its_file_is_damaged(table, clock, monkeypatch):
    operation, _ = table(searched=True, slow=taking(9), wrong=taking(1, 2), fast=taking(5))
    assert [select.select(operation, problem, CPU).name for problem in (1, 2)] == ["fast", "fast"]
    restart(monkeypatch)
    assert select.select(operation, 3, CPU).name == "fast" and clock == [[9, 5]]
    (file,) = disk_cache.cache_directory().iterdir()
    file.write_bytes(file.read_bytes()[:-3])
    restart(monkeypatch)
    assert select.select(operation, 3, CPU).name == "fast" and len(clock) == 2


def test_a_size_that_brings_other_tiles_has_a_search_of_its_own(table, clock):
    operation, _ = table(searched=True, tiled=1)
    sys.modules["toy.tiled"].configs = lambda problem, _: [5, 9] if problem < 50 else [9, 5]
    sys.modules["toy.tiled"].build = lambda tile, *_: taking(tile)
    assert [select.select(operation, problem, CPU).launch.time for problem in (1, 2, 51)] == [5, 5, 5]
    assert clock == [[5, 9], [9, 5]]


def test_a_search_is_not_taken_over_by_another_card(table, clock, monkeypatch):
    operation, _ = table(searched=True, slow=taking(9), fast=taking(5))
    for arch in ("sm_86", "sm_89", "sm_86"):
        kernels.pretend(monkeypatch, CARDS[arch])
        select.select(operation, 1, CPU)
    assert len(clock) == 2


def test_a_peer_that_fails_only_at_the_real_size_drops_out_of_the_search(table, clock):
    operation, _ = table(searched=True, slow=taking(9), peer=1, fast=taking(5))
    slow, peer, fast = operation.kernels
    sys.modules["toy.peer"].build = lambda _, problem, __: raising(RuntimeError("no")) if problem else taking(1)
    operation = replace(operation, kernels=(slow, peer._replace(role=Role.PEER), fast))
    assert select.select(operation, 1, CPU)[::2] == ("fast", ()) and clock == [[9, 5]]


def test_kitchen_is_not_offered_a_product_whose_copies_would_fill_a_small_card(monkeypatch):
    monkeypatch.setattr(gemm_kitchen, "find_spec", lambda _: True)
    offered = [gemm_kitchen.configs(Gemm(m, 21504, 3072, torch.float16), CARDS["sm_75"]) for m in (4608, 32760)]
    assert offered == [[None], []]


@pytest.mark.parametrize("extra", [{"rank": 32}, {"gate": True}, {"residual": True}])
def test_kitchen_is_not_the_only_offer_for_an_epilogue_that_ours_decline(extra, monkeypatch):
    monkeypatch.setattr(gemm_kitchen, "find_spec", lambda _: True)
    assert not gemm_kitchen.configs(Gemm(4096, 3072, 3072, torch.float32, **extra), CARDS["sm_75"])


def test_noise_does_not_displace_the_first_kernel(table, clock):
    assert select.select(table(searched=True, first=taking(100), second=taking(99))[0], 1, CPU).name == "first"


@pytest.mark.parametrize("cause", ["deadline", "full card", "nearly full card", "capture"])
def test_a_search_that_was_cut_short_is_made_again_at_the_next_start(table, clock, monkeypatch, cause):
    operation, _ = table(searched=True, slow=taking(9), fast=taking(5))
    with monkeypatch.context() as short:
        if cause == "deadline":
            short.setattr(search, "SEARCH_SECONDS", -1)
        elif cause == "nearly full card":
            short.setattr(search, "is_nearly_full", lambda _: True)
        elif cause == "full card":
            short.setattr(search, "call_times", lambda calls, _: raising(torch.OutOfMemoryError())(calls))
        else:
            capturing(short, True)
        assert select.select(operation, 1, CPU).name == "slow"
    restart(monkeypatch)
    assert select.select(operation, 1, CPU).name == "fast"


def test_nothing_is_timed_when_that_is_turned_off_or_the_kernel_is_known_to_be_fastest(table, clock, monkeypatch):
    rows = {"slow": taking(9), "fast": taking(5)}
    assert select.select(table(searched=True, role=Role.FASTEST, **rows)[0], 1, CPU).name == "slow"
    monkeypatch.setenv("W8A8_AUTOTUNE", "0")
    assert select.select(table(searched=True, **rows)[0], 1, CPU).name == "slow" and not clock


def test_a_peers_failure_is_no_fault_of_ours(table, caplog):
    operation, _ = table(peer=2, ours=1)
    operation = replace(operation, kernels=(operation.kernels[0]._replace(role=Role.PEER), operation.kernels[1]))
    assert select.select(operation, 1, CPU)[::2] == ("ours", ()) and not select.failures and not caplog.messages


@pytest.mark.gpu
def test_a_real_search_is_stored_and_its_winner_is_right(monkeypatch, tmp_path):
    kernels.pretend(monkeypatch, replace(devices.card(GPU), shared_memory=99 << 10))
    disable(monkeypatch, "hopper")
    monkeypatch.setattr(search, "SEARCH_SECONDS", 600)
    w, x = torch.randn(512, 512, device=GPU), torch.randn(2000, 512, device=GPU).half()
    y = Runner("", FORMAT)(x, quantize(w, FORMAT), None)
    assert (y - x.float() @ w.T).norm() < 0.02 * y.float().norm()
    (order,) = search._orders.values()
    assert len(order) > 2 and not select.failures and list((tmp_path / "cache").rglob("search-*"))


def test_a_new_prompt_or_resolution_shares_its_search():
    keys = [GEMM.search(Gemm(m, 3072, 3072, torch.bfloat16))[0] for m in (4096, 75600, 512, 300, 77)]
    assert keys[0] == keys[1] != keys[2] == keys[3] != keys[4]


@pytest.mark.parametrize(("ratio", "warned"), [(0.4, False), (1.02, False), (1.7, True)])
def test_a_card_on_which_int8_loses_is_told_so(route, monkeypatch, ratio, warned):
    route(CARDS["sm_75"])
    monkeypatch.setattr(speed, "_time_ratio", lambda *_: ratio)
    assert not Runner("", FORMAT).warm_up(GPU, torch.float16).warnings  # nothing may be timed
    monkeypatch.delenv("W8A8_AUTOTUNE")
    warnings = Runner("", FORMAT).warm_up(GPU, torch.float16).warnings
    assert [text[:49] for text in warnings] == ["INT8 is slower than float16 on this Tesla T4: a l"] * warned


def test_rocm_does_not_reuse_a_32_bit_variant_for_a_large_storage(monkeypatch):
    from comfyui_w8a8.kernels.lora.lora_down_triton import _lora_down_kernel
    from comfyui_w8a8.kernels.runtime.triton_launch import Launcher

    monkeypatch.setattr(torch.version, "hip", "7.0")
    small, large = (torch.empty(size, dtype=torch.int8, device="meta")[:16] for size in (2**31 - 1, 2**31))
    assert Launcher(_lora_down_kernel).variant((small,))[0] != Launcher(_lora_down_kernel).variant((large,))[0]


def test_a_cache_that_cannot_be_written_only_warns(caplog):
    disk_cache.cache_directory().write_text("a file where the folder should be")
    disk_cache.write_entry("entry", b"content")
    assert disk_cache.read_entry("entry") is None and "W8A8_CACHE_DIR" in caplog.text
