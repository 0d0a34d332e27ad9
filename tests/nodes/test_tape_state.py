"""State that a tape could freeze: each block here is compared, call by call, with a twin that was never fused."""

import functools
import random

import comfy.ops
import pytest
import torch
from comfy.ldm.modules import attention
from torch import nn

from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.fused.taping import premises
from support import blocks, models, unseen
from support.toy_block import Block, inputs

GAINS, GAIN, CALLS = {"now": 1}, 1, 0


@pytest.fixture(autouse=True)
def this_file_is_model_code(monkeypatch):
    monkeypatch.setattr(premises, "TRUSTED", [*premises.TRUSTED, f"{__name__}.", f"{Block.__module__}."])


def assert_follows(body, run, dtype=torch.float32, cls=Block):
    """`run(block)` yields results, and changes what it likes between them."""
    block, twin = (blocks.quantized(cls(body), dtype) for _ in range(2))
    fused.apply(block)
    with torch.inference_mode():
        ours, theirs = ([x.clone() for x in run(each)] for each in (block, twin))
    errors = [models.relative_error(*pair) for pair in zip(ours, theirs, strict=True)]
    assert max(errors) < (2e-3 if dtype is torch.float32 else 2e-2), errors
    return block


def changing(prepare, change):
    """Three calls make a tape. Then something changes."""

    def run(block):
        prepare(block)
        for step in range(6):
            if step == 3:
                change(block)
            yield block(*inputs(step))

    return run


def of_another_pack(source, **names):
    return eval(source, {"__name__": "another_pack", **names})  # noqa: S307


def test_a_subclass_that_a_pack_derives_runs_once():
    def derive(block):
        forward = of_another_pack("lambda self, x, m: 2 * base.forward(self, x + m, m)", base=type(block))
        block.__class__ = type("Derived", (type(block),), {"forward": forward})

    block = assert_follows(lambda self, x, m: self.a(self.norm(x)), changing(lambda _: None, derive))
    [said] = fused.account.blocks(nn.ModuleList([block]))
    assert said.unfused == "their class has been replaced by Derived"


@pytest.mark.parametrize(("name", "part"), [("ltx", "ff"), ("wan_t2v", "self_attn")])
def test_a_pack_that_patches_the_class_of_a_fused_part(name, part, monkeypatch):
    block, arguments, keywords = unseen.build(name)
    fused.apply(block)
    unseen.assert_same(block, arguments, keywords)
    module = getattr(block, part)
    negated = of_another_pack("lambda *args, **kwargs: -old(*args, **kwargs)", old=type(module).forward)
    monkeypatch.setattr(type(module), "forward", negated)
    result = unseen.call(block, arguments, keywords).result
    monkeypatch.undo()
    module.register_forward_hook(lambda *call: -call[2])
    assert models.relative_error(result, unseen.call(block, arguments, keywords).result) < 2e-3


def test_a_list_inside_an_attribute():
    run = changing(lambda block: setattr(block, "gains", ([1],)), lambda block: block.gains[0].insert(0, 3))
    assert_follows(lambda self, x, m: self.a(x) * self.gains[0][0], run)


class Swapped(comfy.ops.disable_weight_init.LayerNorm):
    """As Stable Cascade derives its norms."""

    def forward(self, x):
        return super().forward(x.flip(1)).flip(1)


def test_a_lora_that_comes_later_on_a_models_own_kind_of_layer():
    def prepare(block):
        block.norm.__class__, block.norm.weight_function, block.norm.bias_function = Swapped, [], []

    run = changing(prepare, lambda block: block.norm.weight_function.append(torch.neg))
    block = assert_follows(lambda self, x, m: x + self.a(self.norm(x)), run)
    assert {(outcome.unfused, outcome.visitors) for outcome in unseen.outcomes(block)} == {(None, ())}


def test_a_block_that_asks_how_a_layer_is_loaded():
    run = changing(lambda _: None, lambda block: setattr(block.norm, "comfy_cast_weights", False))
    assert_follows(lambda self, x, m: self.a(x) if self.norm.comfy_cast_weights else self.b(x), run)


def _with_extra(self, x, m):
    extra = getattr(self, "extra", None)
    return self.a(x) if extra is None else extra(x) if callable(extra) else self.a(x) * extra


@pytest.mark.parametrize("empty", [True, False], ids=["was None", "was absent"])
@pytest.mark.parametrize("kind", ["module", "parameter", "buffer"])
def test_a_part_that_is_added_later(kind, empty):
    """ComfyUI takes an object patch out by assigning None, which stays among the module's children."""
    value = nn.Tanh() if kind == "module" else nn.Parameter(inputs()[1], False)

    def register(block, value):
        getattr(block, f"register_{kind}")("extra", value)

    run = changing(lambda block: empty and register(block, None), lambda block: register(block, value))
    assert_follows(_with_extra, run)


@pytest.mark.parametrize("place", ["attribute", "partial", "method", "property"])
def test_another_packs_function_that_touches_no_tensor(place):
    class Own(Block):
        pass

    gains = []

    def prepare(block):
        gains[:] = [1]
        gain = of_another_pack("lambda *_: gains[-1]", gains=gains)
        if place in ("attribute", "partial"):
            block.gain = gain if place == "attribute" else functools.partial(gain)
        else:
            Own.gain = gain if place == "method" else property(gain)

    def body(self, x, m):
        return self.a(x) * (self.gain if place == "property" else self.gain())

    assert_follows(body, changing(prepare, lambda _: gains.append(3)), cls=Own)


def _gain():
    return GAIN


def _counted(self, x, m):
    global CALLS
    CALLS += 1
    return self.a(x) * CALLS


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x, m: self.a(x) * _gain(),
        lambda self, x, m: self.a(x) * GAINS["now"],
        lambda self, x, m: self.a(x) * random.random(),
        lambda self, x, m: self.a(x) * torch.rand_like(x),
        _counted,
    ],
    ids=["read by a helper", "dict", "random", "torch's random", "counter"],
)
def test_globals(body):
    def prepare(_):
        globals().update(GAIN=1, CALLS=0)
        GAINS["now"] = 1
        random.seed(0)
        torch.manual_seed(0)

    assert_follows(body, changing(prepare, lambda _: (globals().update(GAIN=3), GAINS.update(now=3))))


def test_an_attribute_that_was_also_an_argument():
    def run(block):
        x, block.reference = inputs()
        for m in (*[block.reference] * 3, -block.reference):
            yield block(x, m)

    assert_follows(lambda self, x, m: self.a(x) * self.reference + m, run)


def test_a_block_that_keeps_its_argument_for_others():
    def body(self, x, m):
        self.seen = m
        return self.a(x)

    def run(block):
        x, m = inputs()
        for given in (m, m, m, -m):
            block(x, given)
            yield block.seen

    assert_follows(body, run)


@pytest.mark.parametrize("beside", [{}, {"patch": print}], ids=["alone", "beside a patch"])
def test_a_counter_inside_an_option(beside):
    def body(self, x, m, options):
        options["cache"]["end"] += 1
        return self.a(x) * options["cache"]["end"]

    def run(block):
        options = {"cache": {"end": 0, **beside}}
        return (block(*inputs(), options) for _ in range(5))

    assert_follows(body, run)


def test_an_object_among_options_that_are_gone_through():
    def body(self, x, m, options):
        return self.a(x) * (options["schedule"].gain if options else 1)

    def run(block):
        schedule = of_another_pack("type('Schedule', (), {})()")
        return (block(*inputs(), {"schedule": schedule}) for schedule.gain in range(1, 6))

    assert_follows(body, run)


def test_an_argument_that_is_both_callable_and_a_list():
    def body(self, x, parts):
        return parts[len(parts) - 1](self.a(x)) + sum(part(x) for part in parts) if parts else x

    assert_follows(body, lambda block: (block(inputs()[0], nn.ModuleList([nn.Tanh()] * n)) for n in (1, 1, 1, 2, 0)))


def test_attention_that_hands_back_v_at_first():
    def body(self, x, options):
        v = self.b(x)
        return self.c(attention.optimized_attention(self.a(x), x, v, 1, transformer_options=options)) + v

    def run(block):
        for step in range(6):

            def skip(_, q, k, v, *args, skipped=step < 3, **kwargs):
                return v if skipped else q

            yield block(inputs()[0], {"optimized_attention_override": skip})

    assert_follows(body, run)


def test_attention_that_is_chosen_at_each_call(monkeypatch):
    def body(self, x, m):
        return self.b(attention.optimized_attention_for_device(torch.device("cuda"))(self.a(x), x, x, 1))

    def choose(function):
        return lambda _: monkeypatch.setattr(attention, "optimized_attention", function)

    assert_follows(body, changing(choose(attention.attention_basic), choose(lambda q, k, v, heads: -v)))


def test_a_patch_that_hands_back_what_another_was_given():
    def run(block):
        for step in range(6):
            seen = []
            yield block(inputs()[0], seen.append, lambda y, skipped=step < 3, seen=seen: seen[0] if skipped else -y)

    assert_follows(lambda self, x, first, second: (first(x), second(self.a(x)) + x)[1], run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        lambda self, x, m: self.norm(x).float().tanh(),
        lambda self, x, m: self.rms(x).float().tanh(),
        lambda self, x, m: self.a(((self.norm(x) * (1 + m)).float() * m.float()).type_as(x)),
        lambda self, x, m: self.a(((nn.functional.layer_norm(x, (64,)) * (1 + m)).float() * m.float()).type_as(x)),
    ],
)
def test_16_bit_work_that_goes_on_in_float32(body, dtype):
    block = assert_follows(body, lambda block: (block(*(x.to(dtype) for x in inputs())) for _ in range(3)), dtype)
    assert not any(outcome.distrusted or outcome.unfused for outcome in unseen.outcomes(block))
