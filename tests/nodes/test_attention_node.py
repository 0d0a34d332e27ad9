"""W8A8Attention in real ComfyUI: on each family, beside other nodes, and compiled."""

import logging
import weakref

import comfy.ldm.flux.math
import comfy.ldm.modules.attention as host
import comfy.model_patcher
import comfy.sample
import pytest
import torch
from attention_quality import synthetic
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import TorchCompileModel, skip_torch_compile_dict
from torch._dynamo.testing import CompileCounterWithBackend

from comfyui_w8a8.nodes.attention import W8A8Attention
from comfyui_w8a8.nodes.comparison.sheet import draw
from comfyui_w8a8.nodes.host.attention_state import SLOT, last_run
from comfyui_w8a8.nodes.host.comparing import compare
from comfyui_w8a8.nodes.host.sampling import Sampling
from comfyui_w8a8.ops.attention import contest, guard, int8
from support import models
from support.kernels import DEVICE
from support.models import relative_error
from support.patching import flux, gain, patch, replaced, sample, vram_budget, with_lora
from support.sampler_nodes import sampler_settings

pytestmark = pytest.mark.usefixtures("inference_mode")
BLOCKS = ["double_blocks.0", "single_blocks.0", "single_blocks.1"]


@pytest.fixture(autouse=True)
def any_length(monkeypatch):
    """On a GPU too, these tiny models get the INT8 kernels."""
    monkeypatch.setattr(contest, "_SHORTEST", 1)
    monkeypatch.setattr(int8, "_choices", {})


@pytest.fixture(scope="module")
def model():
    with torch.inference_mode():
        return flux(torch.float32)


def attend(model, precision="int8", **inputs):
    return W8A8Attention.execute(model, precision=precision, **inputs).result[0]


def account(model):
    return "\n".join(last_run(model).lines())


def overridden(model, override):
    """As other packs' nodes do it. `override` is given the one that was there."""
    clone = model.clone()
    options = clone.model_options["transformer_options"]
    options[SLOT] = override(options.get(SLOT))
    return clone


def doubling_values(earlier):
    def override(function, q, k, v, *args, **kwargs):
        return earlier(function, q, k, 2 * v, *args, **kwargs) if earlier else function(q, k, 2 * v, *args, **kwargs)

    return override


def own_kernel(_):
    return lambda function, *args, **kwargs: host.attention_pytorch(*args, **kwargs)


def with_a_sink(earlier):
    """In the last block of Flux, the first key takes half of the weight, and has no value."""

    def override(function, q, k, v, *args, **kwargs):
        if kwargs["transformer_options"]["block_index"] == 1:
            q, k, v = (x.to(q) for x in synthetic("sink", q.shape[1], q.shape[2], 2048, q.shape[3]))
        return function(q, k, v, *args, **kwargs)

    return override


@pytest.mark.parametrize(
    ("family", "calls", "block"),
    [
        ("flux", 3, "single_blocks.1"),
        ("wan", 4, "blocks.1"),
        ("ltx", 4, "transformer_blocks.1"),
        ("minimax", 2, "blocks.1"),
        ("sdxl", 30, "output_blocks.2.1.transformer_blocks.1"),
    ],
)
def test_every_call_of_a_family_runs_in_int8(family, calls, block):
    model = models.load(family, torch.float32)
    expected, ours = models.sample(model, family, steps=1), attend(model)
    assert 1e-5 < relative_error(models.sample(ours, family, steps=1), expected) < 0.02
    assert f"{calls} of {calls} attention calls ran in INT8" in account(ours)
    assert block in last_run(ours).errors()


def test_exact_changes_nothing_and_the_input_model_keeps_its_attention(model, caplog):
    expected, ours = sample(model), attend(model, "exact")
    with caplog.at_level(logging.INFO):
        assert relative_error(sample(ours), expected) < 1e-6
    assert "W8A8: 6 attention calls ran exact on ComfyUI's attention_" in caplog.text
    sample(attend(model))
    assert torch.equal(sample(model), expected)


def test_before_or_after_the_patch_with_a_lora_fused_and_offloaded(caplog):
    model, lora = flux(), models.lora(flux())
    before, after = with_lora(patch(attend(model)), lora), attend(with_lora(patch(model), lora))

    expected = sample(before)
    assert torch.equal(sample(after), expected)
    assert 0 < relative_error(expected, sample(with_lora(patch(model), lora))) < 0.03
    with caplog.at_level(logging.INFO), vram_budget(1 << 20):
        assert relative_error(sample(attend(with_lora(patch(flux()), lora))), expected) < 0.03
    assert "3 of 3 blocks ran fused" in caplog.text
    assert "6 of 6" in account(before) and list(last_run(after).errors()) == BLOCKS


def test_chosen_blocks_stay_exact(model):
    ours, report = W8A8Attention.execute(model, precision="int8", exact_blocks="0, doubel_blocks.1").result
    assert report.startswith("Warning: exact_blocks: doubel_blocks.1 names no block. This model has double_blocks.0")
    assert "Exact blocks: double_blocks.0, single_blocks.0." in report
    sample(ours)
    assert list(last_run(ours).errors()) == ["single_blocks.1"]
    assert "2 of 6" in account(ours) and "from these exact_blocks: doubel_blocks.1." in account(ours)


@pytest.mark.parametrize(("sampler", "exact_calls", "calls"), [("euler", 6, 12), ("heun", 9, 21)])
def test_the_first_steps_stay_exact_in_every_run(model, sampler, exact_calls, calls):
    ours = attend(model, exact_steps=2)
    for _ in range(2):
        Sampling(**sampler_settings(steps=4, sampler_name=sampler, cfg=1.0)).run(ours)
        assert f"{calls - exact_calls} of {calls}" in account(ours) and "one of exact_steps" in account(ours)


def test_the_guard_moves_the_block_with_a_sink_and_the_seed_repeats(model):
    sunk = overridden(model, with_a_sink)
    expected, guarded, unguarded = sample(sunk), attend(sunk), attend(sunk, max_error=0)
    first = sample(guarded)
    assert "The guard moved single_blocks.1 to 16-bit P.V" in account(guarded)
    assert "6 of 6" in account(guarded) and "2 of them with 16-bit" in account(guarded)
    assert torch.equal(sample(guarded), first)
    assert not torch.equal(sample(unguarded), first) and "guard" not in account(unguarded)
    assert relative_error(first, expected) < 0.01


@pytest.mark.parametrize("prompt", [0, 1])
def test_the_guard_checks_each_prompt_where_they_take_turns(model, prompt, monkeypatch):
    def in_one_prompt(_):
        def override(function, q, k, v, *args, **kwargs):
            kind = "sink" if kwargs["transformer_options"]["cond_or_uncond"] == [prompt] else "gaussian"
            operands = (x.to(q) for x in synthetic(kind, q.shape[1], q.shape[2], 512, q.shape[3]))
            return function(*operands, *args, **kwargs)

        return override

    monkeypatch.setattr(comfy.model_patcher.ModelPatcher, "get_free_memory", lambda *_: 1)  # no room for both
    ours = attend(overridden(model, in_one_prompt))
    sample(ours, cfg=2.0)
    assert "12 of 12" in account(ours) and "6 of them with 16-bit P.V" in account(ours)


def test_a_prompt_that_is_all_padding_gives_what_it_does_without_the_node():
    """The mask's lowest float swallows every logit. INT8 would weigh the keys as if there were no mask."""
    model, empty = models.load("ltx", torch.float32), models.latent("ltx")["samples"]
    (prompt,), noise = models.conditioning("ltx"), comfy.sample.prepare_noise(empty, 0)
    prompt[1]["attention_mask"] = 0 * prompt[1]["attention_mask"]
    ours = attend(model)
    results = [
        comfy.sample.sample(m, noise, 1, 1.0, "euler", "simple", [prompt], [prompt], empty) for m in (ours, model)
    ]
    assert relative_error(*results) < 0.01 and "2 of 4" in account(ours) and "the guard found" in account(ours)


def test_the_guard_waits_for_the_device_at_three_steps_only(model):
    checks = []
    with replaced(guard, "sampled_error", lambda check: lambda *args: checks.append(1) or check(*args)):
        sample(attend(model), steps=12)
    assert len(checks) == 3 * len(BLOCKS)


def test_a_cancelled_run_leaves_nothing_to_the_next(model):
    def cancel():
        raise KeyboardInterrupt

    ours, sampling = attend(model, max_error=0.1, exact_steps=1), Sampling(**sampler_settings(steps=3))
    expected, lines = sampling.run(ours), account(ours)
    with pytest.raises(KeyboardInterrupt):
        sampling.run(ours, cancel)
    assert torch.equal(sampling.run(ours), expected) and account(ours) == lines


@pytest.mark.parametrize("order", ["before", "after", "between"])
def test_another_packs_override_still_acts(model, order):
    ours = overridden(model if order == "before" else attend(model), doubling_values)
    ours = ours if order == "after" else attend(ours)
    plain, doubled = sample(model), sample(overridden(model, doubling_values))
    assert gain(sample(ours) - plain, doubled - plain) == pytest.approx(1, abs=0.02)
    assert "6 of 6" in account(ours)


def test_the_later_of_two_nodes_decides(model):
    assert relative_error(sample(attend(attend(model), "exact")), sample(model)) < 1e-6


@pytest.mark.parametrize("culprit", ["A later", "An earlier"])
def test_a_node_that_takes_every_call_is_reported(model, culprit, caplog):
    later = culprit == "A later"
    sample(overridden(attend(model), own_kernel) if later else attend(overridden(model, own_kernel)))
    assert f"no attention call reached W8A8 Attention. {culprit} node" in caplog.text


def test_exact_is_not_the_8_bit_kernel_of_a_command_line_flag(model):
    def attention_sage(*args, **kwargs):
        raise AssertionError

    q, k, v = synthetic("gaussian", 2, 16, 16, 64, DEVICE)
    override = attend(model, "exact").model_options["transformer_options"][SLOT]
    assert override(attention_sage, q, k, v, 2, skip_reshape=True).shape == (1, 16, 128)


def inside_a_run(ours, call):
    """Calls `call(transformer_options)` as the model's only work in one step."""
    results = []

    def network(executor, x, *args, **kwargs):
        results.append(call(next(a for a in (*args, *kwargs.values()) if isinstance(a, dict) and SLOT in a)))
        return x

    ours.add_wrapper_with_key("diffusion_model", "test", network)
    sample(ours, steps=1)
    return results[0]


def tokens(length, heads=4, seed=0):
    return torch.randn(2, length, heads * 64, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


PADDING = (torch.arange(40, device=DEVICE) < torch.tensor([[30], [7]], device=DEVICE)).float()
ADDITIVE = (PADDING - 1) * torch.finfo(torch.float32).max
CALLS = {
    "Qwen-Image": ({"mask": ADDITIVE[:, None]}, None),
    "HunyuanVideo": ({"mask": ADDITIVE[:1, None]}, None),
    "LTX": ({"mask": ADDITIVE[:, None, None]}, None),
    "Lumina": ({"mask": PADDING.bool()[:, None, None]}, None),
    "scale and groups": ({"scale": 0.05, "enable_gqa": True}, None),
    "heads kept apart": ({"skip_output_reshape": True, "some_later_option": None}, None),
    "causal": ({"mask": torch.ones(24, 40, device=DEVICE).tril().log()}, "mask differs"),
    "full precision": ({"low_precision_attention": False}, "asks for full precision"),
    "float32": ({"attn_precision": torch.float32}, "asks for float32"),
    "unknown": ({"window": 3}, "the model passes window"),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_as_models_make_them(model, name):
    (keywords, reason), ours = CALLS[name], attend(model, max_error=0)
    kv_heads = 2 if "enable_gqa" in keywords else 4
    q, k, v = tokens(24), tokens(40, kv_heads, 1), tokens(40, kv_heads, 2)
    out = inside_a_run(ours, lambda given: host.attention_pytorch(q, k, v, 4, **keywords, transformer_options=given))
    expected = host.attention_pytorch(q, k, v, 4, **keywords)
    assert out.shape == expected.shape and relative_error(out, expected) < (1e-5 if reason else 0.02)
    assert (reason or "1 of 1") in account(ours)


@pytest.mark.parametrize("apart", [False, True])
def test_a_batch_that_comfyui_splits(model, apart, monkeypatch):
    """As in temporal attention on NVIDIA cards, where the batch counts pixels."""
    q, ours = tokens(24).unflatten(2, (4, 64)).transpose(1, 2), attend(model, "exact")
    layout = {"skip_reshape": True, "skip_output_reshape": apart}
    expected = host.attention_pytorch(q, q, q, 4, **layout)
    monkeypatch.setattr(host, "SDP_BATCH_LIMIT", 1)
    out = inside_a_run(ours, lambda given: host.attention_pytorch(q, q, q, 4, **layout, transformer_options=given))
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("keywords", [{"attn_precision": torch.float32}, {"window": 3}])
def test_a_chosen_block_that_is_exact_for_another_reason_is_not_called_idle(model, keywords):
    def asking(_):
        return lambda function, *args, **kwargs: function(*args, **kwargs, **keywords)

    ours = attend(overridden(model, asking), exact_blocks="single_blocks.1, single_blocks.7")
    sample(ours, steps=1)
    assert "0 of 3" in account(ours) and "from these exact_blocks: single_blocks.7." in account(ours)


def test_gradients_pass_through(model):
    with torch.inference_mode(False), torch.enable_grad():
        q, options = tokens(24).requires_grad_(), attend(model).model_options["transformer_options"]
        outs = host.attention_pytorch(q, q, q, 4, transformer_options=options), host.attention_pytorch(q, q, q, 4)
        assert torch.equal(*(torch.autograd.grad(out.sum(), q)[0] for out in outs))


@pytest.mark.skipif(not hasattr(host, "AttentionTensorContainer"), reason="this ComfyUI has no containers")
def test_containers_leave_the_call_as_the_only_holder(model):
    boxes = [host.AttentionTensorContainer(tokens(24, seed=seed)) for seed in range(3)]
    held, alive, ours = [weakref.ref(box.peek()) for box in boxes], [], attend(model, max_error=0)

    def releasing(attention):
        def attend(kernel, call, release):
            out = attention(kernel, call)
            call.release()
            alive.extend(ref() is not None for ref in held)
            return out

        return attend

    with replaced(guard, "int8_attention", releasing):
        inside_a_run(ours, lambda options: host.optimized_attention(*boxes, heads=4, transformer_options=options))
    assert alive == [False] * 3


def compiled(model, keys, **options):
    torch.compiler.reset()
    clone, compiler = model.clone(), CompileCounterWithBackend("eager")
    set_torch_compile_wrapper(clone, lambda *graph, **_: compiler(*graph), keys=keys, **options)
    return clone, compiler


def test_compiled_blocks_share_one_whole_graph_and_keep_their_settings(model):
    ours = attend(model, exact_blocks="single_blocks.1", exact_steps=1)
    expected, lines = sample(ours, steps=3), account(ours)
    fast, compiler = compiled(ours, [f"diffusion_model.{block}" for block in BLOCKS[1:]], fullgraph=True)
    for _ in range(2):
        assert relative_error(sample(fast, steps=3), expected) < 1e-3 and account(fast) == lines
    assert compiler.frame_count == 1 and "w8a8.model_attention" in compiler.graphs[0].code


def test_a_network_compiled_whole_still_knows_its_blocks(model):
    fast, compiler = compiled(model, ["diffusion_model"])
    ours = attend(fast, exact_blocks="single_blocks.0")
    sample(ours, steps=3)
    assert "6 of 9" in account(ours) and list(last_run(ours).errors()) == ["double_blocks.0", "single_blocks.1"]
    assert sum(graph.code.count("w8a8.model_attention.default(") for graph in compiler.graphs) == 3


def test_a_graph_that_the_stock_compile_node_made_earlier_is_not_reused_without_ours(model, monkeypatch):
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", host.attention_pytorch)  # which can be traced
    keys = [f"diffusion_model.{block}" for block in BLOCKS]
    fast, _ = compiled(model, keys, options={"guard_filter_fn": skip_torch_compile_dict})
    plain, ours = sample(fast), attend(fast)
    assert torch.equal(sample(ours), sample(ours)) and "6 of 6" in account(ours)
    assert relative_error(sample(fast), plain) < 1e-6


def test_a_graph_made_without_the_node_for_a_new_size_costs_it_one_pass(model, monkeypatch):
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", host.attention_pytorch)
    fast, _ = compiled(model, ["diffusion_model"], options={"guard_filter_fn": skip_torch_compile_dict})
    ours, prompt = attend(fast), models.conditioning("flux")
    for side, calls in ((16, 9), (24, 6), (24, 9)):
        empty = torch.zeros(1, 16, side, side)
        for patcher in (fast, ours):
            comfy.sample.sample(patcher, empty + 1, 3, 1.0, "euler", "simple", prompt, prompt, empty)
        assert f"{calls} of {calls} attention calls ran in INT8" in account(ours)


@pytest.mark.gpu
def test_the_stock_compile_node():
    torch.compiler.reset()
    ours = attend(patch(flux()))
    expected, fast = sample(ours), TorchCompileModel.execute(ours, "inductor").result[0]
    assert relative_error(sample(fast), expected) < 0.03 and "6 of 6" in account(fast)


def test_compare_shows_attention_beside_the_layers(model):
    result = compare(model, attend(patch(model), exact_blocks="single_blocks.0"), Sampling(**sampler_settings()))
    names = [layer.name for layer in result.layers]
    found = [layer for layer in result.layers if layer.kind == "INT8 attention"]
    assert [layer.name for layer in found] == ["double_blocks.0.attention", "single_blocks.1.attention"]
    assert all(0.005 < layer.error < 0.02 for layer in found)
    assert names[names.index("single_blocks.1.attention") - 1].startswith("single_blocks.0.")
    assert "Candidate's attention:\n  4 of 6" in str(result) and draw(result).shape[0] == 1
