"""How a layer gets its weight: streams, prefetching, dynamic VRAM, and a ComfyUI that has renamed its private parts."""

import contextlib
import importlib
import inspect
import re
import textwrap

import comfy.lora
import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import comfy.pinned_memory
import comfy_aimdo.model_vbar
import pytest
import torch

from comfyui_w8a8.kernels.runtime.memory import unrecorded
from comfyui_w8a8.nodes.host import compat, residency
from comfyui_w8a8.nodes.host.fused.taping import verify
from comfyui_w8a8.nodes.host.layer import QLinear, revision_of
from comfyui_w8a8.ops.feed import Feed, Sink
from comfyui_w8a8.ops.runner import Runner
from support import models
from support.patching import flux, layers, patch, sample, sample_with_hook, vram_budget, with_lora
from support.simulated_card import CARD, PageTable, offload_to_card, paged, pinning

pytestmark = pytest.mark.usefixtures("inference_mode")
on_cpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="simulates a card; test_patch_memory.py uses the real one"
)

LINEAR = "diffusion_model.single_blocks.0.linear1"  # 256 -> 1792
DIFF = {f"{LINEAR}.diff": torch.eye(1792, 256) / 4, f"{LINEAR}.diff_b": torch.ones(1792) / 4}
X = torch.ones(4, 256)


@pytest.fixture(autouse=True)
def unloaded_afterwards(monkeypatch):
    yield
    comfy.model_management.unload_all_models()
    monkeypatch.undo()
    importlib.reload(compat)


def record_calls(monkeypatch, owner, name, log, entry=lambda *args: args[0]):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: log.append(entry(*args)) or original(*args, **kwargs))
    return log


def quantized_casts(monkeypatch):
    calls = record_calls(monkeypatch, comfy.ops, "cast_bias_weight", [])
    return lambda: sum(isinstance(module, QLinear) for module in calls)


@pytest.fixture
def streamed(monkeypatch):
    """Three offloaded layers of one size, and the log of the streams and the kernels."""
    log = offload_to_card(monkeypatch)
    record_calls(monkeypatch, Runner, "run", log, lambda *_: ("kernels", "run"))
    layer = patch(flux(), scheme="int8_row", fuse_blocks=False).get_model_object(LINEAR)
    return [layer.sibling() for _ in range(3)], log


COPY = [("offload", "copies")] * 3  # codes, scales and bias


@on_cpu
@pytest.mark.parametrize(
    "call",
    [lambda layer: layer(X), lambda layer: layer.run(Feed(X)), lambda layer: layer.run_all([(Feed(X), Sink())])],
)
def test_kernels_wait_for_the_copy_and_the_next_copy_for_the_kernels(call, streamed):
    (layer, *_), log = streamed
    call(layer)
    assert log == [
        *COPY,
        ("kernels", "waits for", "offload", 3),
        ("kernels", "run"),
        ("offload", "waits for", "kernels", 5),
    ]


@on_cpu
def test_prefetching_starts_the_copies_and_a_layer_waits_only_for_its_own(streamed):
    (first, second, third), log = streamed
    expected = third(X)
    log.clear()
    residency.prefetch([first, second, first], CARD, 1 << 30)
    assert log == COPY * 2
    assert torch.equal(first(X), expected)
    assert log[6:] == [
        ("kernels", "waits for", "offload", 3),
        ("kernels", "run"),
        ("offload", "waits for", "kernels", 8),
    ]
    assert torch.equal(second(X), expected)
    assert (log.count(COPY[0]), residency.prefetched_bytes(CARD)) == (6, 0)


@on_cpu
def test_prefetching_keeps_to_its_budget_and_ends_with_the_run(streamed):
    three, _ = streamed
    size = three[0].quant.nbytes + three[0].bias.nbytes
    for _ in range(2):
        residency.prefetch(three, CARD, 3 * size - 1)
        assert residency.prefetched_bytes(CARD) == 2 * size
    patch(flux()).cleanup()
    assert residency.prefetched_bytes(CARD) == 0


@on_cpu
def test_replay_learns_that_a_layer_has_used_a_copy_made_ahead(streamed):
    (layer, *_), _ = streamed
    residency.prefetch([layer], CARD, 1 << 30)
    with compat.noting_transfers((transfers := []).append):
        layer(X)
    assert transfers == [CARD]


@on_cpu
def test_a_copy_of_a_weight_that_has_since_changed_is_not_used(streamed):
    (layer, *_), _ = streamed
    residency.prefetch([layer], CARD, 1 << 30)
    layer.store(layer.quant.map(torch.zeros_like))
    assert torch.equal(layer(X)[0], layer.bias)


@on_cpu
def test_a_layer_without_a_bias_is_prefetched_from_its_pinned_buffer(monkeypatch):
    offload_to_card(monkeypatch)
    monkeypatch.setattr(PageTable, "room", 0)
    model = paged(patch(models.load("flux2")), monkeypatch)
    comfy.model_management.load_models_gpu([model])
    layer = model.get_model_object(LINEAR)
    expected, casts = layer(X), quantized_casts(monkeypatch)
    residency.prefetch([layer], CARD, 1 << 30)
    assert layer.bias is None and torch.equal(layer(X), expected) and not casts()


@on_cpu
@pytest.mark.parametrize("share", [1.0, 0.5])
def test_dynamic_vram_casts_only_what_is_neither_in_its_pages_nor_prefetched(share, monkeypatch):
    model = patch(flux())
    expected = sample(model, steps=3)
    comfy.model_management.unload_all_models()
    offload_to_card(monkeypatch)
    monkeypatch.setattr(PageTable, "room", share * 1.1 * model.model_size())
    model, casts = paged(model, monkeypatch), quantized_casts(monkeypatch)
    assert torch.equal(sample(model, steps=3), expected)
    plain = casts()
    evicted = sum(compat.evicted_bytes(layer) is not None for layer in layers(model).values())
    assert (evicted > 1) == (share < 1)
    assert plain == len(layers(model)) + bool(evicted)  # the second step's first shows that the order repeats
    assert torch.equal(sample(model, steps=3), expected)
    assert casts() - plain == evicted + bool(evicted) and residency.prefetched_bytes(CARD) == 0
    assert model.model.dynamic_vbars[CARD].pins == 0


def converted_under_dynamic_vram(monkeypatch, **options):
    with monkeypatch.context() as converting:
        converting.setattr(type(source := flux()), "is_dynamic", lambda _: True)
        return patch(source, **options)


@on_cpu
@pytest.mark.parametrize("options", [{}, {"backend": "sparse", "sparse_min_k": 0}])
def test_dynamic_vram_makes_no_second_copy_of_new_codes(options, monkeypatch):
    plain = patch(flux(), **options)
    expected = [sample(model) for model in (plain, with_lora(plain, DIFF), plain)]
    comfy.model_management.unload_all_models()
    offload_to_card(monkeypatch)
    monkeypatch.setattr(PageTable, "room", plain.model_size() // 2)
    model, pinned = paged(converted_under_dynamic_vram(monkeypatch, **options), monkeypatch), pinning(monkeypatch)
    copied = record_calls(monkeypatch, comfy.pinned_memory, "pin_memory", [])
    assert torch.equal(sample(model), expected[0])
    assert not copied
    assert pinned.keys() == {layer.quant.codes.data_ptr() for layer in layers(model).values()}
    model.partially_unload_ram(1e30, subsets=["patches", "patches-loaded"])  # as after every node
    assert len(pinned) == len(layers(model))
    assert torch.equal(sample(with_lora(model, DIFF)), expected[1]) and torch.equal(sample(model), expected[2])
    model.detach()
    assert not pinned
    plain = paged(plain, monkeypatch)  # converted without dynamic VRAM
    copied = record_calls(monkeypatch, comfy.pinned_memory, "pin_memory", [])
    sample(plain)
    assert set(copied) >= set(layers(plain).values())


@on_cpu
def test_new_codes_are_pinned_within_comfyuis_cap_and_the_streamed_ones_first(monkeypatch):
    model = converted_under_dynamic_vram(monkeypatch)
    offload_to_card(monkeypatch)
    cap = 0.8 * sum(compat.gathered_size(layer) for layer in layers(model).values())
    monkeypatch.setattr(PageTable, "room", 0.6 * model.model_size())
    model, pinned = paged(model, monkeypatch), pinning(monkeypatch, cap)
    sample(model)
    streamed = {layer.quant.codes.data_ptr() for layer in layers(model).values() if layer._v_signature is None}
    assert streamed and streamed < pinned.keys() and sum(pinned.values()) <= cap
    comfy.model_management.free_pins(1, evict_active=True)  # as when RAM is short
    assert streamed <= pinned.keys()
    comfy.model_management.free_pins(cap, evict_active=True)
    assert not pinned


@on_cpu
def test_a_tree_without_dynamic_vram_pins_a_shared_buffer_whole(monkeypatch):
    model = converted_under_dynamic_vram(monkeypatch)
    pinned = pinning(monkeypatch)
    with vram_budget(model.model_size() // 2):
        comfy.model_management.load_models_gpu([model])
    sizes = {layer.quant.codes.data_ptr(): compat.gathered_size(layer) for layer in layers(model).values()}
    assert pinned.keys() & sizes and all(pinned.get(start, size) == size for start, size in sizes.items())
    model.detach()
    assert not pinned


@on_cpu
def test_copies_that_an_encoder_would_never_use_take_no_room(monkeypatch):
    encoder, model = patch(flux(), fuse_blocks=False), patch(flux())
    offload_to_card(monkeypatch)
    monkeypatch.setattr(PageTable, "room", 0)
    encoder = paged(encoder, monkeypatch)
    encoder.is_clip = True

    def encode(passes):
        comfy.model_management.load_models_gpu([encoder])
        for layer in [*layers(encoder).values()] * passes:
            layer(torch.ones(2, layer.in_features))
        return residency.prefetched_bytes(CARD)

    assert [encode(1), encode(1)] == [0, 0]
    assert encode(2)  # as one that writes text does
    model.pre_run()
    assert not residency.prefetched_bytes(CARD)


@on_cpu
def test_each_card_fetches_only_its_own_layers_ahead(monkeypatch):
    offload_to_card(monkeypatch)
    monkeypatch.setattr(PageTable, "room", 0)
    trees = {card: paged(patch(flux()), monkeypatch) for card in (CARD, torch.device("cpu", 1))}
    comfy.model_management.load_models_gpu([*trees.values()])
    turns = [[(layer, card) for layer in layers(tree).values()] for card, tree in trees.items()]
    calls = [call for turn in zip(*turns, strict=True) for call in turn]
    copies = record_calls(monkeypatch, residency, "_start_copy", [], lambda layer, card, *_: (layer, card))
    for layer, card in calls * 3:
        residency.release(residency.acquire(layer, card, torch.float32))
    assert set(copies) == set(calls)


@on_cpu
def test_replay_asks_for_no_pages_that_have_been_evicted(monkeypatch):
    offload_to_card(monkeypatch)
    model = paged(patch(flux()), monkeypatch)
    sample(model)
    table, modules = model.model.dynamic_vbars[CARD], list(model.model.modules())
    first = min(layer._v[1] for layer in layers(model).values())
    assert compat.filled_ranges(modules) == [(table, first, table.end - first)]
    layer = model.get_model_object(LINEAR)
    _, start, size = layer._v
    table.present.remove((start + size - 1) // table.page)
    assert all(at + count <= start or at >= start + size for _, at, count in compat.filled_ranges(modules))
    monkeypatch.delattr(PageTable, "base_addr")
    assert compat.filled_ranges(modules) == [(table, first, table.end - first)]
    table.free_memory(1 << 40)
    assert compat.filled_ranges(modules) == [] and compat.can_follow_weights(is_dynamic=True)
    monkeypatch.delattr(PageTable, "get_residency")
    assert not compat.can_follow_weights(is_dynamic=True)


@on_cpu
def test_the_layers_that_a_small_card_streams_are_spread_over_the_blocks(monkeypatch):
    offload_to_card(monkeypatch)
    model = paged(patch(flux()), monkeypatch)
    comfy.model_management.load_models_gpu([model])
    placed = {name: module for name, module in model.model.named_modules() if hasattr(module, "_v")}
    quantized = {name: layer for name, layer in placed.items() if isinstance(layer, QLinear)}
    assert max(placed[name]._v[1] for name in placed.keys() - quantized) < min(q._v[1] for q in quantized.values())
    streamed = dict.fromkeys((tuple(name.split(".")[1:3]) for name in quantized), 0)
    for name in sorted(quantized, key=lambda name: -placed[name]._v[1])[: len(quantized) // 2]:
        streamed[tuple(name.split(".")[1:3])] += placed[name]._v[2]
    assert len(streamed) > 2 and min(streamed.values()) > max(streamed.values()) / 3


@on_cpu
def test_a_block_that_comfyui_has_pinned_is_used_as_it_is(monkeypatch):
    offload_to_card(monkeypatch)
    model = paged(patch(flux()), monkeypatch)
    comfy.model_management.load_models_gpu([model])
    layer, casts = model.get_model_object(LINEAR), quantized_casts(monkeypatch)
    expected = layer(X)
    queue = [None, layer, None]
    comfy.model_prefetch.prefetch_queue_pop(queue, CARD, layer)
    assert torch.equal(layer(X), expected)
    comfy.model_prefetch.prefetch_queue_pop(queue, CARD, None)
    assert (casts(), model.model.dynamic_vbars[CARD].pins) == (1, 0)


HOST = (
    comfy.ops,
    comfy.lora,
    comfy.model_management,
    comfy.memory_management,
    comfy.pinned_memory,
    comfy.model_prefetch,
    comfy_aimdo.model_vbar,
    comfy.model_patcher.ModelPatcherDynamic,
)


def rename(name, monkeypatch):
    """Edits the running ComfyUI as a release would that gave one function or attribute another name."""
    word, found = re.compile(rf"\b{name}\b"), False
    for owner in HOST:
        for key, value in list(vars(owner).items()):
            if key == name:
                monkeypatch.setattr(owner, f"{name}_2", value, raising=False)
                monkeypatch.delattr(owner, name)
                found = True
            if inspect.isfunction(value) and value.__module__.startswith("comfy") and not value.__closure__:
                source = textwrap.dedent(inspect.getsource(value))
                if word.search(source):
                    edited = compile(word.sub(f"{name}_2", source), "<renamed>", "exec")
                    monkeypatch.setattr(value, "__code__", next(filter(inspect.iscode, edited.co_consts)))
                    found = True
    assert found, f"this ComfyUI has no {name}"
    importlib.reload(compat)


PRIVATE_NAMES = (
    *("_v", "_v_signature", "_v_weight", "_v_bias", "_prefetch", "_pin_state"),
    *("vbar_fault", "vbar_signature_compare", "vbar_unpin", "get_pin", "vram_aligned_size", "interpret_gathered_like"),
    *("get_offload_stream", "current_stream", "device_supports_non_blocking", "ensure_pin_budget"),
)


@pytest.fixture(scope="module")
def resident_results():
    with torch.inference_mode():
        model = patch(flux(), fuse_blocks=False)
        return [responses(variant) for variant in (model, with_lora(model, DIFF))]


def responses(model):
    """Two calls of a layer, with a prefetch between them."""
    comfy.model_management.load_models_gpu([model])
    layer = model.get_model_object(LINEAR)
    first = layer(X)
    residency.prefetch([layer], CARD, 1 << 30)
    return torch.stack([first, layer(X)])


@on_cpu
@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_a_comfyui_without_one_private_name_gives_the_same_bits(name, resident_results, monkeypatch):
    offloaded, source = patch(flux(), fuse_blocks=False), patch(flux(), fuse_blocks=False)
    offload_to_card(monkeypatch)
    dynamic = paged(source, monkeypatch)
    rename(name, monkeypatch)
    plain, merged = resident_results
    for model, room in ((offloaded, 0), (dynamic, 1 << 40), (dynamic, 0)):
        monkeypatch.setattr(PageTable, "room", room)
        for variant, expected in ((model, plain), (with_lora(model, DIFF), merged), (model, plain)):
            assert torch.equal(responses(variant), expected)
        comfy.model_management.unload_all_models()
    assert not torch.equal(plain, merged)


def patched_in_16_bits():
    """Its fused blocks were tried in float32 when it was made, and will be tried again at their first call."""
    model = flux()
    model.set_model_compute_dtype(torch.bfloat16)
    return patch(model)


def test_trials_and_hook_results_are_made_while_the_recorder_is_paused(monkeypatch):
    pauses = []

    @contextlib.contextmanager
    def pause():
        pauses.append(1)
        yield
        pauses.pop()

    monkeypatch.setattr(comfy.model_prefetch, "pause_malloc_graph", pause, raising=False)
    importlib.reload(compat)
    with unrecorded(), unrecorded():
        assert pauses == [1]
    model = patched_in_16_bits()
    trials = record_calls(monkeypatch, verify, "_distance", [], lambda *_: len(pauses))
    state = importlib.import_module("comfyui_w8a8.nodes.host.lora.state")
    branches = record_calls(monkeypatch, state, "side_branch", [], lambda *_: len(pauses))
    sample_with_hook(model, models.lora(model))
    assert set(trials) == set(branches) == {1}


def test_a_full_card_during_a_trial_does_not_unfuse_the_block(monkeypatch, caplog):
    def full(*_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    model, expected = patched_in_16_bits(), sample(patched_in_16_bits())
    with monkeypatch.context() as short_of_memory, pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        short_of_memory.setattr(verify, "_distance", full)
        sample(model)
    assert torch.equal(sample(model), expected)
    assert "unfused" not in caplog.text


def test_revisions_rise_with_every_change_and_only_then():
    model = patch(flux())
    layer, other = model.get_model_object(LINEAR), model.get_model_object("diffusion_model.single_blocks.1.linear1")
    block = model.get_model_object("diffusion_model.single_blocks.0")
    watched = layer.revision, revision_of(block), other.revision, revision_of(model.model)

    def rises(action):
        before = [revision.count for revision in watched]
        action()
        return [revision.count > count for revision, count in zip(watched, before, strict=True)]

    lora = {f"{LINEAR}.lora_up.weight": torch.ones(1792, 1) / 99, f"{LINEAR}.lora_down.weight": torch.ones(1, 256)}
    styled, this_layer = with_lora(model, lora), [True, True, False, True]
    sample(model)
    assert not any(rises(lambda: sample(model)))
    assert rises(lambda: sample(styled)) == this_layer
    assert not any(rises(lambda: sample(styled)))
    assert rises(lambda: sample(with_lora(model, lora, 0.5))) == this_layer
    assert rises(lambda: sample(model)) == this_layer
    assert all(rises(lambda: sample_with_hook(model, lora))[:2])  # ComfyUI may move the other layers too
    for patches in (DIFF, {"diffusion_model.final_layer.linear.diff_b": torch.ones(64)}, {}):
        assert rises(lambda patches=patches: sample(with_lora(model, patches)))[3]
    assert rises(comfy.model_management.unload_all_models)[3]
    assert rises(lambda: layer.store(layer.quant.map(torch.clone))) == this_layer
    assert rises(lambda: layer.to("meta")) == this_layer
