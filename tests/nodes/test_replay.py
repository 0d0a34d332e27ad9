"""Replay gives the bits of an ordinary run, whatever changes during it, and says what it did."""

import functools
import json
import re
import subprocess
import sys
import weakref

import comfy.cli_args
import comfy.conds
import comfy.ldm.flux.model
import comfy.model_management
import fusion_sweep
import pytest
import torch
from comfy_extras import nodes_freelunch
from step_workflows import ip_adapter_patches

from comfyui_w8a8.kernels.runtime import device, graphs
from comfyui_w8a8.nodes.host import compat, replay
from comfyui_w8a8.nodes.host.attention_state import last_run
from comfyui_w8a8.nodes.host.layer import Revision
from comfyui_w8a8.nodes.host.replay import program, reach, unit
from comfyui_w8a8.nodes.host.replay.run import Replayer
from comfyui_w8a8.nodes.host.replay.state import State
from comfyui_w8a8.ops.attention import guard
from support import models, patching, replay_modes, replaying
from support.simulated_graphs import always_replay


@functools.cache
def pair(family="flux"):
    source = models.load(family)
    return tuple(patching.patch(source, replay=on) for on in (True, False))


@pytest.fixture(autouse=True)
def replayed(monkeypatch):
    always_replay(monkeypatch)
    monkeypatch.setattr(unit, "_known", weakref.WeakKeyDictionary())


def said(change=lambda model: model, family="flux", **settings):
    """The node's lines, once the latents with and without replay have been found equal."""
    (ours, lines), (theirs, none) = (replaying.sample(change(model), family, **settings) for model in pair(family))
    assert torch.equal(ours, theirs), lines
    assert not none
    return " ".join(lines)


def replays(text):
    """Of the whole model, and how many blocks."""
    return tuple(int((re.search(rf"(\d+) of \d+ {what}", text) or [0, 0])[1]) for what in ("calls", "blocks"))


def backend():
    return type(replay.graphs_for(comfy.model_management.get_torch_device()))


@pytest.mark.parametrize("family", ["flux2", "wan", "ltx", "sdxl"])
def test_families(family):
    assert any(replays(said(family=family, steps=7)))


@pytest.mark.parametrize("change", replaying.CHANGES, ids=lambda change: change.__name__)
def test_nothing_is_frozen(change):
    assert replays(said(change))[0]


def test_a_lora_that_is_scheduled():
    assert replays(said(hooked=True))[0]


@pytest.mark.parametrize("seed", range(24 if torch.cuda.is_available() else 3))
def test_random_mixtures(seed):
    changes, (ours, lines), (theirs, _) = replaying.mixture(seed, pair())
    assert torch.equal(ours, theirs), (changes, lines)


@pytest.mark.gpu
def test_random_mixtures_under_dynamic_vram_and_its_memory_comes_back():
    done = subprocess.run([sys.executable, replay_modes.__file__], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["dynamic"]
    assert [run for run in found["runs"] if not run["same"]] == []
    assert sum(any(replays(run["said"])) for run in found["runs"]) > len(found["runs"]) / 2
    assert max(run["graph_bytes"] for run in found["runs"]) == 0


def test_a_u_net_runs_its_patches_between_graphs():
    text = said(
        lambda model: ip_adapter_patches(nodes_freelunch.FreeU_V2.execute(model, 1.3, 1.4, 0.9, 0.2)[0]), "sdxl"
    )
    assert replays(text)[0]
    assert "ip_adapter_patches in step_workflows.py at work between the graphs" in text


def test_a_hook_costs_only_its_block_and_is_named():
    text = said(replaying.hook_from_the_middle, steps=10)
    assert replays(text)[1] == 2
    assert "1 SingleStreamBlock: not replayed, because hook_from_the_middle in replaying.py has a hook" in text


def test_a_network_that_reads_the_schedule_in_python_has_its_blocks_replayed():
    text = said(family="minimax")
    assert f"not replayed whole, because {graphs.WAITS}. 2 of 2 blocks were replayed." in text


def test_a_network_that_keeps_something_is_not_replayed_whole(monkeypatch):
    """ComfyUI's own code, as far as replay can tell."""
    network = type(pair()[0].model.diffusion_model)
    stock = network.process_img

    def remembering(self, x, *args, **kwargs):
        self.last, last = x, vars(self).get("last", x)
        return stock(self, (x + last) / 2, *args, **kwargs)

    def forgetting(model):
        vars(model.model.diffusion_model).pop("last", None)
        return model

    monkeypatch.setitem(globals(), "__name__", "comfy.ldm.remembering")
    monkeypatch.setattr(network, "process_img", remembering)
    text = said(forgetting)
    assert "whole, because it keeps something between calls. 3 of 3 blocks were replayed." in text


@torch.inference_mode()
def test_what_anima_stores_and_never_reads_is_no_state():
    network, tiny = fusion_sweep._network("Anima"), fusion_sweep.TINY["Anima"]
    fusion_sweep._output(network, tiny, 0)
    state = State(network, next(network.parameters()).device, Revision())
    fusion_sweep._output(network, tiny, 1)
    assert vars(network).keys() >= compat.SCRIBBLES
    assert state.holds()


def test_a_network_that_calls_no_wrapper_is_replayed_whole(monkeypatch):
    network = type(pair()[0].model.diffusion_model)
    monkeypatch.setattr(network, "forward", network._forward)
    assert replays(said())[0]


def test_a_compiled_part_is_left_to_its_compiler(monkeypatch):
    embedding = torch.compile(comfy.ldm.flux.model.timestep_embedding, backend="eager")
    monkeypatch.setattr(comfy.ldm.flux.model, "timestep_embedding", embedding)
    assert f"whole, because {reach.COMPILED}. 3 of 3 blocks were replayed." in said()


def test_a_sampler_inside_a_step_leaves_the_graphs_alone():
    assert "not replayed, because another sampler was running" in said(replaying.sampler_in_a_step)


@pytest.mark.skipif(not hasattr(torch.backends.cuda.matmul, "fp32_precision"), reason="this torch has no such setting")
def test_the_newer_way_to_allow_tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert replays(said())[0]


def test_prompts_that_comfyui_would_batch_stay_on_one_device():
    class Foreign(comfy.conds.CONDRegular):
        pass

    def moved(*kinds):
        tables = [{"y": kind(torch.ones(2))} for kind in kinds]
        run = Replayer(pair()[0].model, backend()(pair()[0].load_device), 4)
        run.means.device = torch.device("meta")
        run.move_conditioning({"positive": [{"model_conds": table} for table in tables]})
        return [table["y"].cond.is_meta for table in tables]

    assert moved(comfy.conds.CONDRegular, comfy.conds.CONDRegular) == [True, True]
    assert moved(comfy.conds.CONDRegular, Foreign) == [False, False]


def hiding_patch(model):
    """Its answer hides what it was given from the result."""
    return replaying.with_patch(model, "post_input", lambda _, data: data | {"img": torch.ones_like(data["img"])})


@pytest.mark.parametrize("change", [lambda model: model, replaying.patch_that_reads_the_schedule, hiding_patch])
def test_graphs_that_compute_something_else_are_found_out(change, monkeypatch):
    """As when a library launches on another stream, which a capture does not see."""

    def spoiling(capture):
        def spoiled(self, call, cut):
            self.whole.given[0].zero_()
            capture(self, call, cut)

        return spoiled

    with patching.replaced(program.Program, "_capture", spoiling):
        text = said(change)
    assert replays(text) == (0, 0)
    assert "its replay gave other bits than an ordinary call" in text


def test_work_for_a_first_call_gives_a_capture_up(monkeypatch):
    def asking(capture):
        return lambda self, call, cut: (device.is_capturing(call.device), capture(self, call, cut))

    with patching.replaced(program.Program, "_capture", asking):
        assert graphs.NOT_WARM in said()


def test_attention_keeps_its_account_and_its_guard(monkeypatch):
    monkeypatch.setattr("comfyui_w8a8.ops.attention.run.int8_kernel", lambda *_, **__: replaying.PLAIN_KERNEL)
    monkeypatch.setattr(guard, "int8_kernel", lambda *_, **__: "there is none")
    monkeypatch.setattr(guard, "int8_attention", lambda kernel, c, **_: kernel.launch(c.written().q, c.k, c.v))
    results = []
    for model in map(replaying.our_attention, pair()):
        errors = iter([0.0] * 6 + [0.0, 1.0, 0.0])  # at its third check, the second block is too far off
        monkeypatch.setattr(guard, "sampled_error", lambda *_, errors=errors: next(errors))
        results.append((*replaying.sample(model, steps=19), last_run(model).lines()))
    (ours, lines, account), (theirs, _, expected) = results
    assert torch.equal(ours, theirs)
    assert account == expected
    assert "The guard moved single_blocks.0" in " ".join(account)
    assert replays(" ".join(lines))[0] >= 8


def test_cancel_stops_a_replayed_run():
    def cancel(n, _, call):
        comfy.model_management.interrupt_current_processing(n == 5)
        calls.append(n)
        return call()

    calls = []
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        replaying.sample(replaying.around_calls(pair()[0], cancel))
    assert calls[-1] == 5
    assert replays(said())[0]


def test_an_error_in_a_patch_reaches_the_user_and_spoils_no_later_run():
    with pytest.raises(ZeroDivisionError):
        replaying.sample(replaying.with_patch(pair()[0], "attn1_output_patch", lambda n, out, _: out * (1 / (19 - n))))
    assert replays(said(replaying.patch_in_place))[0]


def test_its_memory_is_counted_and_goes_with_an_unload():
    held = []

    def note(n, base, call):
        patcher = base.current_patcher
        if n == 6:
            counted = patcher.loaded_size()
            held.append(replay.held_bytes(base))
            patcher.partially_unload(patcher.offload_device, 0)
            held.extend((replay.held_bytes(base), counted - patcher.loaded_size()))
        return call()

    model = replaying.around_calls(pair()[0], note)
    replaying.sample(model)
    assert held[0] > 0
    assert held[1] == replay.held_bytes(model.model) == 0
    assert held[2] >= held[0]


def test_a_card_with_little_free_memory_gets_no_graph(monkeypatch):
    monkeypatch.setattr(backend(), "free_bytes", lambda _: 800 << 20)
    monkeypatch.setattr(backend(), "capture", None)
    assert said() == f"The model was not replayed, because {unit.NO_ROOM}."


def test_a_busy_gpu_gets_no_graph(monkeypatch):
    monkeypatch.setattr(graphs.Graphs, "catches_up", lambda *_: False)
    monkeypatch.setattr(backend(), "capture", None)
    assert said() == f"The model was not replayed, because {unit.GPU_BOUND}."


def test_a_run_too_short_to_repay_a_capture_makes_none(monkeypatch):
    monkeypatch.undo()
    always_replay(monkeypatch, pays=False)
    assert said(steps=2) == f"The model was not replayed, because {unit.TOO_SHORT}."
    monkeypatch.setattr(unit, "Experience", functools.partial(unit.Experience, cost=4.5, gain=1.0))
    monkeypatch.setattr(unit, "_known", weakref.WeakKeyDictionary())
    assert said(steps=4) == f"The model was not replayed, because {unit.TOO_SHORT}."
    assert replays(said(steps=7))[0]


def test_the_next_run_is_replayed_from_its_first_step():
    said(replaying.patch_in_place)
    assert replays(said(replaying.patch_in_place, steps=4)) == (4, 0)
    other_answers = functools.partial(replaying.with_patch, name="attn1_output_patch", answer=lambda n, x, _: x * n)
    assert replays(said(other_answers))[0]


def test_the_switches(monkeypatch):
    monkeypatch.setattr(comfy.cli_args.args, "disable_cuda_graphs", True, raising=False)
    assert "--disable-cuda-graphs" in said(steps=3)
    monkeypatch.setenv("W8A8_DISABLE", "replay")
    assert said(steps=3) == "The model was not replayed, because W8A8_DISABLE names replay."


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["read", "upload", "pinned"])
def test_a_capture_that_touches_the_host_is_refused_in_good_order(kind):
    x, pinned, captures = torch.ones(8, device="cuda"), torch.ones(8).pin_memory(), backend()(torch.device("cuda", 0))
    work = {
        "read": lambda cut: (x * 2).sum().item(),
        "upload": lambda cut: x + torch.ones(8).to("cuda", non_blocking=True),
        "pinned": lambda cut: x.copy_(pinned, non_blocking=True),
    }
    with pytest.raises(graphs.CaptureError, match=graphs.WAITS):
        captures.capture(work[kind])
    [launch] = captures.capture(lambda cut: x.copy_(x + 1))
    launch()
    captures.release()
    assert x.tolist() == [2] * 8
