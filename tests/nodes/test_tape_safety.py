"""A tape does what the block's own forward would have done, or is not used."""

import copy
import gc
import operator
import threading
import types
import weakref
from random import Random

import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.ldm.lightricks import model as ltx
from comfy.ldm.modules import attention
from comfy.quant_ops import ck
from comfy.text_encoders import llama
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.fused.taping import premises, rules
from support import blocks, models, unseen
from support.toy_block import TOKENS, WIDTH, Block, inputs
from support.unseen import assert_same, outcomes


@pytest.fixture(autouse=True)
def this_file_is_model_code(monkeypatch):
    monkeypatch.setattr(premises, "TRUSTED", [*premises.TRUSTED, f"{__name__}.", f"{Block.__module__}."])


def made_of(body):
    block = blocks.quantized(Block(body))
    fused.apply(block)
    return block


def reasons(block):
    return {outcome.unfused for outcome in outcomes(block)} - {None}


@torch.library.custom_op("w8a8_tests::negate", mutates_args=("x",))
def negate(x: torch.Tensor) -> None:
    x.neg_()


WRITES = {
    "method": lambda x: x.mul_(x),
    "operator": lambda x: x.__imul__(x),
    "item": lambda x: x.__setitem__((slice(None), 0), 3.0),
    "view": lambda x: x.flatten()[:70].zero_(),
    "out": lambda x: torch.exp(x, out=x),
    "inplace": lambda x: functional.relu(x, inplace=True),
    "foreach": lambda x: torch._foreach_neg_([x]),
    "custom op": lambda x: torch.ops.w8a8_tests.negate(x),
    "aten": lambda x: torch.ops.aten.neg_.default(x),
    "data": lambda x: x.data.neg_(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_to_what_pending_work_is_made_from(write):
    def body(self, x, m):
        normed, first = self.norm(x) * (1 + m) + m, self.a(x)
        write(x)
        second, gated = self.b(x), self.c(normed) * m
        write(m)
        return first + second, gated + x, normed

    block = made_of(body)
    assert_same(block, inputs(), {})
    assert not reasons(block)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda self, x, y, _: (x + self.b(y), x), id="returned"),
        pytest.param(lambda self, x, y, _: (x[0].detach(), x + self.b(y)), id="a view is returned"),
        pytest.param(lambda self, x, y, _: self.c(x + self.b(y)) * x, id="read later"),
        pytest.param(lambda self, x, y, _: (self.c(self.norm(x)), x + self.b(y)), id="read by pending work"),
        pytest.param(lambda self, x, y, keep: (keep(x), x + self.b(y))[1], id="kept by a patch"),
        pytest.param(lambda self, x, y, _: x.view(TOKENS, 2, -1).transpose(0, 1) + self.b(y), id="turned"),
    ],
)  # fmt: skip
def test_a_sum_leaves_a_residual_that_is_still_needed(body):
    block, kept = made_of(lambda self, y, keep: body(self, y + self.a(y), y, keep)), []
    assert assert_same(block, (inputs()[0],), {"keep": kept.append})["residuals"] == 2
    assert not reasons(block) and all(models.relative_error(x, kept[0]) < 2e-3 for x in kept)


def test_arguments_that_share_memory_only_at_later_calls():
    def body(self, x, y):
        normed = self.norm(y)
        x += self.a(x)
        return self.b(normed)

    block = made_of(body)
    assert assert_same(block, (inputs()[0], inputs(1)[0]), {})["norms"]
    with torch.inference_mode():
        for share in (lambda x: x, lambda x: x.view(x.shape)):
            ours, theirs = inputs()[0], inputs()[0]
            with blocks.unfused(block):
                expected = block(theirs, share(theirs))
            assert models.relative_error(block(ours, share(ours)), expected) < 2e-3


def _step(rng, block, values, m):
    """One operation of the kind that blocks are made of, on any of the values so far."""
    x, y = rng.choice([*values, *values[-1:] * 8]), rng.choice(values)
    layer, cut = rng.choice((block.a, block.b, block.c)), rng.randrange(1, TOKENS)
    rows, v = rng.choice((slice(cut), slice(cut, None))), rng.choice((m, m[:1], m[0, 0], m * 0.5))
    choices = (
        lambda: layer(x),
        lambda: layer(x),
        lambda: layer(x.reshape(-1, 3, 4, WIDTH)).view(x.shape),
        lambda: rng.choice((block.norm, block.rms))(x),
        lambda: functional.layer_norm(x, (WIDTH,)),
        lambda: ck.adaln(x, m, m),
        lambda: rng.choice((functional.silu, functional.gelu))(x),
        lambda: block.wide(torch.cat((y, functional.gelu(x)), -1)),
        lambda: x * (1 + v),
        lambda: v * x,
        lambda: x + v,
        lambda: x + y,
        lambda: x * y.tanh(),
        lambda: torch.addcmul(v, x, 1 + m),
        lambda: torch.addcmul(y, x, v),
        lambda: torch.addcmul(x, x, v),
        lambda: torch.add(y, x, alpha=0.5),
        lambda: torch.cat((x[:, :cut] * v, x[:, cut:] * m), 1),
        lambda: torch.cat((x[:, :cut], y[:, cut:]), 1),
        lambda: x.view(-1, WIDTH).view(x.shape),
        lambda: x.to(torch.float32).contiguous(),
        lambda: x.mul_(v),
        lambda: x.add_(v),
        lambda: x.add_(y),
        lambda: y.add_(x),
        lambda: y.addcmul_(x, v),
        lambda: torch.add(y, x, out=y),
        lambda: (x[:, rows].mul_(v).add_(m), x)[1],
        lambda: (y[:, rows].addcmul_(x[:, rows], v), y)[1],
        lambda: (y.__setitem__((slice(None), rows), x[:, rows]), y)[1],
        lambda: (m.mul_(-0.9), x)[1],
        lambda: (y[:, rows].neg_(), x)[1],
    )
    return rng.choice(choices[:7] if rng.random() < 0.3 else choices)()


def random_program(self, x, m, seed):
    rng, values = Random(seed), [x]
    for _ in range(14):
        values.append(_step(rng, self, values, m))
        if len(values) > 4:
            del values[rng.randrange(len(values) - 1)]
    return values


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in range(0, 160, 40)], ids=str)
def test_random_programs(seeds):
    block, work = made_of(random_program), 0
    for seed in seeds:
        fused.journal.start_run()
        with unseen.recordings() as made:
            for data in range(3):  # other values for the tape than it was recorded with
                given = (*inputs(data, batch=1 + seed % 2), seed)
                with blocks.unfused(block):
                    expected = unseen.call(block, given, {}).result
                result = unseen.call(block, given, {}).result
                assert models.relative_error(result, expected) < (5e-3 if result.is_cuda else 1e-4), seed
        work += sum(count for outcome in outcomes(block) for _, count in outcome.gains)
        assert len(made) < 3 and not any(outcome.unfused or outcome.distrusted for outcome in outcomes(block)), seed
    assert work > len(seeds)


def _counting(self, x, m):
    self.calls = getattr(self, "calls", 0) + 1
    return self.a(self.norm(x)) * self.calls


def _caching(self, x, m):
    self.kept = y = self.a(self.norm(x)) + getattr(self, "kept", 0)
    return y.clone()


_FREE_MEMORY = torch.no_grad()(comfy.model_management.get_free_memory)


def _under_autocast(self, x, m):
    normed = self.norm(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        return self.a(normed) + (x @ x[0].T[:, :1]).float()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (_counting, "keep something between calls"),
        (_caching, "keep something between calls"),
        (_under_autocast, "autocast"),
        (lambda self, x, m: self.a(x) if x[0, 0, 0].relu() else self.b(x), "reads a tensor's bool"),
        (lambda self, x, m: self.a(x) * x.max().item(), "reads a tensor's item"),
        (lambda self, x, m: self.a(x) / len(x[x > 0]), "indices"),
        (lambda self, x, m: self.a.forward(self.norm(x)), "go around"),
        (lambda self, x, m: self.a(x) * (comfy.model_management.get_free_memory() > 0), "get_free_memory"),
        (lambda self, x, m: self.a(x) * (_FREE_MEMORY() > 0), "_FREE_MEMORY"),
    ],
)
def test_python_that_no_tape_can_stand_for_runs_every_time(body, reason):
    block, twin = made_of(body), blocks.quantized(Block(body))
    for seed in range(5):
        ours, theirs = (unseen.call(each, inputs(seed), {}).result for each in (block, twin))
        assert models.relative_error(ours, theirs) < 2e-3
    assert any(reason in text for text in reasons(block)), reasons(block)


def test_a_block_that_writes_to_its_arguments_or_options():
    def body(self, x, kept, options):
        y = self.a(self.norm(x))
        kept.append(y) if kept is not None else options.__setitem__("seen", options.get("seen", 0) + 1)
        return x

    block, kept, options = made_of(body), [], {}
    with torch.inference_mode():
        for _ in range(4):
            block(inputs()[0], kept, {})
            block(inputs()[0], None, options)
        assert options == {"seen": 4} and all(torch.equal(y, kept[0]) and type(y) is torch.Tensor for y in kept)
        assert len(kept) == 4 and models.relative_error(kept[0], block.a(block.norm(inputs()[0]))) < 2e-3


def _negated(function):
    return lambda *args, **kwargs: -function(*args, **kwargs)


ATTEND = attention.attention_basic
CHANGES = {
    "hook": lambda block, patch: block.ff.net[2].register_forward_hook(lambda *given: -given[2]),
    "hook that writes": lambda block, patch: block.attn1.to_k.register_forward_pre_hook(lambda _, x: x[0].neg_()),
    "forward": lambda block, patch: setattr(block.attn2, "forward", lambda x, **_: x * 2),
    "setting": lambda block, patch: setattr(block.attn1, "heads", 4),
    "eps": lambda block, patch: setattr(block.attn1.k_norm, "eps", 10.0),
    "child": lambda block, patch: block.attn1.to_out.append(nn.Tanh()),
    "swapped child": lambda block, patch: setattr(block.attn1, "q_norm", nn.Tanh()),
    "weight": lambda block, patch: setattr(block, "scale_shift_table", nn.Parameter(-block.scale_shift_table, False)),
    "class": lambda block, patch: patch.setattr(ltx.FeedForward, "forward", _negated(ltx.FeedForward.forward)),
    "function": lambda block, patch: patch.setattr(comfy.ldm.common_dit, "rms_norm", torch.tanh),
    "attention": lambda block, patch: patch.setattr(attention, "optimized_attention", _negated(ATTEND)),
}  # fmt: skip


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_tape_was_made(change, monkeypatch):
    block, arguments, keywords = unseen.build("ltx")
    fused.apply(block)
    assert_same(block, arguments, keywords)
    before = unseen.call(block, arguments, keywords).result
    change(block, monkeypatch)
    assert_same(block, arguments, keywords)
    assert models.relative_error(unseen.call(block, arguments, keywords).result, before) > 0.01


class Settings:
    gain = 2


Settings.__module__ = "another_pack"


@pytest.mark.parametrize("settings", [llama.Llama2Config(), Settings()], ids=["ComfyUI's", "another pack's"])
def test_an_attribute_of_an_attribute(settings):
    block = made_of(lambda self, x, m: self.a(self.norm(x)) * self.settings.gain)
    block.settings = settings
    for settings.gain in (2, 3):
        assert_same(block, inputs(), {})
    assert bool(reasons(block)) == isinstance(settings, Settings)


def test_modules_and_weights_that_are_tied_in_one_block_only():
    def body(self, x, m):
        return self.a(x) * self.norm.weight + 2 * self.b(x) * self.rms.weight

    for owner, name, source in (("", "b", "a"), ("rms", "weight", "norm.weight")):
        stack = blocks.quantized(nn.ModuleList([Block(body), Block(body)]))
        fused.apply(stack)
        setattr(stack[0].get_submodule(owner), name, operator.attrgetter(source)(stack[0]))
        for block in stack:
            assert_same(block, inputs(), {})


def test_one_of_torchs_functions_replaced_after_the_tape_was_made(monkeypatch):
    block = made_of(lambda self, x, m: self.a(functional.scaled_dot_product_attention(x, x, x)))
    assert_same(block, inputs(), {})
    monkeypatch.setattr(functional, "scaled_dot_product_attention", _negated(functional.scaled_dot_product_attention))
    assert_same(block, inputs(), {})


def test_options_count_only_where_they_are_read():
    block = made_of(lambda self, x, m, options: self.a(self.norm(x)) * options.copy().get("gain", 1))
    assert_same(block, (*inputs(), {"index": 0}), {})
    with unseen.recordings() as made:
        assert_same(block, (*inputs(), {"index": 1}), {})
        assert not made
        assert_same(block, (*inputs(), {"gain": 2}), {})
        assert_same(block, (*inputs(), {"gain": 3}), {})


def test_a_unets_blocks_share_a_tape_and_their_patches_get_each_calls_options():
    block, arguments, _ = unseen.build("unet")
    fused.apply(block)

    def scaled(x, extra):
        return x * (extra["block_index"] + extra["block"][1] + len(extra["schedule"]) + extra["more"]["gain"])

    def options(index):
        own = {"block": ("input", index), "block_index": index, "schedule": torch.ones(index), "more": {"gain": index}}
        return {"transformer_options": own | {"patches": {"middle_patch": [scaled]}}}

    assert_same(block, arguments, options(1))
    with unseen.recordings() as made:
        assert_same(block, arguments, options(2))
    assert not made and not reasons(block)


@pytest.mark.parametrize("calls", [0, 3])
def test_nothing_is_recorded_while_a_cuda_graph_is_captured(calls, monkeypatch):
    block, arguments, keywords = unseen.build("ltx")
    fused.apply(block)
    for _ in range(calls):
        unseen.call(block, arguments, keywords)
    monkeypatch.setattr(fused.taping, "is_capturing", lambda _: True)
    with unseen.recordings() as made:
        assert bool(assert_same(block, arguments, keywords)["norms"]) == bool(calls)
    assert not made


def test_a_patch_is_called_once_whatever_it_answers_and_may_keep_what_it_gets():
    block, arguments, _ = unseen.build("flux_double")
    fused.apply(block)

    def run(step):
        seen = []

        def first(q, k, v, extra_options, **_):
            extra_options["note"] = step
            seen.append(k)
            return {"v": v} if q.mul_(2) is None else {}

        def second(q, k, v, extra_options, **_):
            seen.append(torch.tensor([extra_options["note"]], device=q.device))
            return [{}, {"v": v}, {"v": -v}, {"k": k.flip(2), "attn_mask": q[0, 0, :, :24]}][step]

        options = {"patches": {"attn1_patch": [first, second]}}
        return torch.cat([unseen.call(block, arguments, {"transformer_options": options}).result, *unseen.flat(seen)])

    for step in (0, 0, 0, 1, 2, 2, 3, 0, 3):
        with blocks.unfused(block):
            expected = run(step)
        assert models.relative_error(run(step), expected) < 2e-3
    assert not reasons(block)


def test_a_module_whose_result_changes_form_is_an_error_once():
    block, arguments, keywords = unseen.build("ltx")
    fused.apply(block)
    tokens = [24]
    block.ff.register_forward_hook(lambda module, given, result: result[:, : tokens[0]])
    assert_same(block, arguments, keywords)
    fused.journal.start_run()  # another workflow may have another hook there
    tokens[0] = 1
    assert_same(block, arguments, keywords)
    tokens[0] = 24  # by then the block has changed its input, so it cannot start again
    with pytest.raises(RuntimeError, match=r"BasicTransformerBlock.*Run the workflow again"):
        unseen.call(block, arguments, keywords)
    assert_same(block, arguments, keywords)


def test_arguments_that_never_repeat_end_the_recording():
    block = made_of(lambda self, x, gain: self.a(self.norm(x)) * gain)
    with unseen.recordings() as made:
        for gain in range(1, 40):
            assert_same(block, (inputs()[0], gain), {}, calls=1)
    assert len(made) < 30 and reasons(block) == {"their arguments or their patches' answers keep changing"}


@pytest.mark.parametrize("calls", range(3))
def test_cancel_in_the_middle_of_a_block(calls):
    block, arguments, keywords = unseen.build("ltx")
    fused.apply(block)
    cancel, originals = [], (nn.Module.__call__, attention.optimized_attention, comfy.ops.cast_bias_weight)

    def override(attend, *args, **kwargs):
        comfy.model_management.interrupt_current_processing(bool(cancel))
        return attend(*args, **kwargs)

    keywords["transformer_options"] = {"optimized_attention_override": override}
    for _ in range(calls):
        unseen.call(block, arguments, keywords)
    cancel.append(True)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        unseen.call(block, arguments, keywords)
    assert originals == (nn.Module.__call__, attention.optimized_attention, comfy.ops.cast_bias_weight)
    assert not torch._C._len_torch_function_stack()
    cancel.clear()
    assert assert_same(block, arguments, keywords)["norms"]


def test_a_value_that_was_kept_before_an_error_is_right():
    kept = []

    def body(self, x, m):
        kept.append(self.norm(x) * m)
        raise KeyError("the model's own")

    block = made_of(body)
    with pytest.raises(KeyError, match="the model's own"):
        unseen.call(block, inputs(), {})
    assert type(kept[0]) is torch.Tensor
    assert models.relative_error(kept[0], block.norm(inputs()[0]) * inputs()[1]) < 2e-3


def test_a_recording_keeps_no_tensor_alive():
    block, arguments, _ = unseen.build("flux_double")
    fused.apply(block)
    seen = []

    def patch(q, k, v, pe, **_):
        seen.extend(map(weakref.ref, (q, k, v, pe)))
        return {"v": -v}

    gc.disable()
    try:
        assert_same(block, arguments, {"transformer_options": {"patches": {"attn1_patch": [patch]}}})
        assert len(seen) == 16 and not any(reference() is not None for reference in seen)
    finally:
        gc.enable()


def test_attention_can_free_what_it_is_handed_in_containers():
    if not hasattr(attention, "AttentionTensorContainer"):
        pytest.skip("this ComfyUI has no containers")
    freed = []

    def consuming(*containers, **_):
        q, k, v = (container.take() for container in containers[:3])
        result, storages = q * k + v, [StorageWeakRef(x.untyped_storage()) for x in (q, k, v)]
        del q, k, v
        freed.append(all(storage.expired() for storage in storages))
        return result

    def body(self, x, m, options):
        y = self.norm(x)
        q, k, v = (attention.AttentionTensorContainer(layer(y)) for layer in (self.a, self.b, self.c))
        return x + attention.optimized_attention(q, k, v, 1, transformer_options=options)

    block, override = made_of(body), types.SimpleNamespace(container_function=consuming)
    assert assert_same(block, (*inputs(), {"optimized_attention_override": override}), {})["norms"] == 3
    assert freed == [True] * 4 and not reasons(block)


def test_the_block_of_another_packs_model_runs_its_own_code(monkeypatch):
    monkeypatch.setattr(premises, "TRUSTED", premises.TRUSTED[:-2])
    assert fused.apply(blocks.quantized(Block(None))) == ["Fused: nothing."]


def test_a_rule_that_disagrees_with_the_hosts_operation_is_dropped(monkeypatch, caplog):
    as_if_changed = rules.OPENERS_BY_NAME["comfy_kitchen.adaln"]
    monkeypatch.setitem(rules.OPENERS_BY_NAME, "comfy_kitchen.rms_adaln", as_if_changed)
    block, arguments, keywords = unseen.build("moss")
    fused.apply(block)
    work = assert_same(block, arguments, keywords)
    assert not work["norms"] and work["residuals"] == 2
    assert "rms_adaln is" in caplog.text and "away when fused" in caplog.text


def test_a_borrowed_norm_weight_is_not_read_after_it_has_gone_back(monkeypatch):
    def lend(module, x, **_):
        return module.weight.clone(), None, (None, None, None)

    def take_back(module, weight, *_):
        weight.zero_()  # as ComfyUI reuses its buffer

    def body(self, x, m):
        weight, bias, loan = comfy.ops.cast_bias_weight(self.rms, x, offloadable=True)
        normed = functional.rms_norm(x, (WIDTH,), weight, 1e-6)
        comfy.ops.uncast_bias_weight(self.rms, weight, bias, loan)
        return self.a(normed)

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lend)
    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", take_back)
    block = made_of(body)
    assert assert_same(block, inputs(), {})["norms"] and not reasons(block)


def test_training_and_autocast_run_the_stock_block():
    block, (x, context), keywords = unseen.build("ltx")
    fused.apply(block)
    assert_same(block, (x, context), keywords)
    with torch.autocast(blocks.DEVICE.type, torch.bfloat16):
        assert not unseen.call(block, (x, context), keywords).work["norms"]
    block, (x, *rest), keywords = unseen.build("anima")
    fused.apply(block)
    block(x.requires_grad_(), *rest[:2], None, rest[3]).sum().backward()
    assert x.grad.abs().sum() > 0 and "the model is being trained" in reasons(block)


def test_torch_compile_of_the_block_or_of_a_part(monkeypatch):
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_pytorch)
    block, arguments, keywords = unseen.build("ltx")
    fused.apply(block)
    expected = unseen.call(block, arguments, keywords).result
    with torch.inference_mode():
        result = torch.compile(block, backend="eager", fullgraph=True)(*copy.deepcopy(arguments), **keywords)
    assert models.relative_error(result.flatten(), expected[: result.numel()]) < 2e-3
    block.ff = torch.compile(block.ff, backend="eager", fullgraph=True)
    assert assert_same(block, arguments, keywords)["shared"] == 3  # its attention is still fused, on its own


def test_another_thread_is_not_recorded():
    other, results = blocks.quantized(Block(lambda self, x: self.a(self.norm(x)))), []

    def elsewhere(attend, *args, **kwargs):
        thread = threading.Thread(target=lambda: results.append(unseen.call(other, inputs()[:1], {})))
        thread.start()
        thread.join()
        return attend(*args, **kwargs)

    block, arguments, keywords = unseen.build("ltx")
    fused.apply(block)
    assert_same(block, arguments, keywords | {"transformer_options": {"optimized_attention_override": elsewhere}})
    assert all(torch.equal(each.result, results[0].result) and not each.work for each in results)
