"""Queries, keys and values: their norms, RoPE and joining take one kernel, whatever the block does with them."""

from functools import partial
from random import Random

import pytest
import torch
from comfy.ldm.modules import attention
from comfy.quant_ops import ck
from torch.nn import functional

from comfyui_w8a8.kernels.qk_rope import table
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host import fused, layer
from comfyui_w8a8.nodes.host.fused.taping import heads, premises
from comfyui_w8a8.nodes.host.layer import quantized_layers
from comfyui_w8a8.ops.weights import LowRank
from support import blocks, models, patching, unseen
from support.toy_block import TOKENS, WIDTH, Block, inputs

IDLE = {"patches": {"attn1_patch": [lambda *_, **__: {}]}}


def of_one_item(arguments):
    return [x[:1] if isinstance(x, torch.Tensor) else x for x in arguments]


@pytest.mark.parametrize(
    ("name", "options", "launches"),
    [
        ("flux_single", {}, ["qk norm rope"]),
        ("flux_single", IDLE, ["qk norm", "qk rope"]),
        ("flux_double", {}, ["qk norm rope"] * 2 + ["q"] * 2),
        ("flux_double", IDLE, ["qk norm"] * 2 + ["q"] * 2 + ["qk rope"]),
        ("qwen", {}, ["qk norm rope"] * 2),  # its layers write to the joined tensors
        ("wan_t2v", {}, ["qk norm rope"]),
        ("ltx2", {}, ["qk norm rope"]),
        ("anima", {}, ["qk norm rope", "q norm", "q norm"]),
        ("z_image", {}, ["qk norm rope", "q"]),
        ("krea", {}, ["q norm rope"] * 2),
    ],
)
def test_launches(name, options, launches, monkeypatch):
    block, arguments, keywords = unseen.build(name, torch.bfloat16)
    arguments = of_one_item(arguments) if name == "qwen" else arguments
    seen, planned = [], heads.planned

    def noting(q, k, rotations, halves):
        run, title = planned(q, k, rotations, halves), "qk" if k else "q"
        title += " norm" * (q[1] is not None) + " rope" * (rotations is not None)
        return lambda *operands: seen.append(title) or run(*operands)

    def attend(real, q, *args, skip_reshape=False, **kwargs):
        assert not skip_reshape or q.stride(1) < q.stride(2)  # or its result would have to be transposed
        return real(q, *args, skip_reshape=skip_reshape, **kwargs)

    monkeypatch.setattr(heads, "planned", noting)
    keywords["transformer_options"] = options | {"optimized_attention_override": attend}
    fused.apply(block)
    for _ in range(3):
        seen.clear()
        result = unseen.call(block, arguments, keywords).result
    assert seen == launches
    with blocks.unfused(block):
        expected = unseen.call(block, arguments, keywords | {"transformer_options": {}}).result
    assert models.relative_error(result, expected) < 0.02


@pytest.mark.parametrize("name", ["flux_double", "qwen"])
def test_a_patch_gets_the_strides_of_the_stock_block(name):
    block, arguments, _ = unseen.build(name)
    fused.apply(block)

    def patch(q, k, v, **_):
        return {"k": (k.view(4, 24, 128) + v.view(4, 24, 128)).view(q.shape).mT.contiguous().mT}

    unseen.assert_same(block, arguments, {"transformer_options": {"patches": {"attn1_patch": [patch]}}})
    assert not any(outcome.unfused for outcome in unseen.outcomes(block))


@pytest.mark.parametrize("change", ["lora", "offloaded", "edited"])
def test_layers_that_write_to_the_joined_tensors_follow_their_weights(change, monkeypatch):
    block, arguments, _ = unseen.build("qwen")
    arguments, fetched, acquire = of_one_item(arguments), [], layer.acquire
    fused.apply(block)
    unseen.assert_same(block, arguments, {})
    projections = quantized_layers(block.attn).values()
    for seed, each in enumerate(projections):
        if change == "lora":
            each.set_side(
                LowRank(*(0.1 * noise(*shape, seed=seed).to(blocks.DEVICE) for shape in ((8, 256), (256, 8))))
            )
        each.weight_function = [torch.neg] * (change == "edited")
    if change == "offloaded":
        monkeypatch.setattr(layer, "is_resident", lambda *_: False)
        monkeypatch.setattr(layer, "acquire", lambda module, *rest: fetched.append(module) or acquire(module, *rest))
    unseen.assert_same(block, arguments, {})
    fetched.clear()
    assert unseen.call(block, arguments, {}).work["norms"] == (2 if change == "edited" else 8)
    assert [fetched.count(each) for each in projections] == [change == "offloaded"] * 8


def test_a_kernel_that_disagrees_with_the_hosts_rope_is_dropped(caplog):
    block, arguments, keywords = unseen.build("anima")
    fused.apply(block)
    with patching.replaced(heads, "qk_rope_ref", lambda _: lambda *operands, halves: table.qk_rope_ref(*operands)):
        unseen.assert_same(block, arguments, keywords)
    assert "rms_rope_split_half is" in caplog.text


HEADS, D = 4, WIDTH // 4


def _step(rng, block, values, rotations):
    """One operation on [B, L, heads, D], done as models do it: in that order of axes, or swapped."""
    swapped = rng.random() < 0.5
    turn = (lambda x: x.transpose(1, 2)) if swapped else (lambda x: x)
    x, y, cut = rng.choice([*values, *values[-1:] * 4]), rng.choice(values), rng.randrange(2, TOKENS - 1)
    layer, weight = rng.choice((block.a, block.b, block.c)), block.rms.weight[:D]
    rotation = rng.choice((rotations, rotations[:1, :, :1]))
    attend = partial(attention.optimized_attention, heads=HEADS, skip_reshape=True)

    def project(x):
        return layer(x.flatten(2)).view(x.shape)

    choices = (
        lambda: project(x),
        lambda: block.rms(layer(x.flatten(2))).unflatten(2, (HEADS, D)),
        lambda: turn(functional.rms_norm(turn(x), (D,), weight, 1e-6)),
        lambda: turn(rng.choice((ck.apply_rope1, ck.apply_rope_split_half1))(turn(x), turn(rotation))),
        lambda: turn(rng.choice(ck.rms_rope(turn(x), turn(y), turn(rotation), weight))),
        lambda: turn(torch.cat((turn(project(x[:, :cut])), turn(y[:, cut:])), 1 + swapped)),
        lambda: turn(turn(x).contiguous()),
        lambda: x.unsqueeze(3).repeat(1, 1, 1, 1, 1).flatten(2, 3),
        lambda: attend(*(z.transpose(1, 2) for z in (x, y, x))).view(x.shape),
        lambda: (y.mul_(-0.9), x)[1],
        lambda: (rotations.neg_(), x)[1],
    )
    return rng.choice(choices)()


def test_a_layer_that_works_on_each_head_is_joined_to_another_stream(monkeypatch):
    def body(self, x, rotations):
        x = x.view(1, -1, 2, WIDTH)
        return torch.cat((self.a(x), ck.apply_rope1(x, rotations)), 1)

    monkeypatch.setattr(premises, "TRUSTED", [*premises.TRUSTED, f"{__name__}.", f"{Block.__module__}."])
    block, x = blocks.quantized(Block(body), scheme="int8_row"), inputs(batch=1)[0].repeat(1, 2, 1)
    fused.apply(block)
    rotations = blocks.Samples(x.device, x.dtype).rotations(TOKENS, WIDTH, 1).movedim(1, 2)
    unseen.assert_same(block, (x, rotations), {})
    assert [outcome.gains for outcome in unseen.outcomes(block)] == [(("RoPEs", 1),)]


def random_program(self, x, rotations, seed):
    rng, values = Random(seed), [self.a(x).view(len(x), TOKENS, HEADS, D)]
    for _ in range(10):
        values.append(_step(rng, self, values, rotations))
        if len(values) > 3:
            del values[rng.randrange(len(values) - 1)]
    return values


def test_random_programs(monkeypatch):
    monkeypatch.setattr(premises, "TRUSTED", [*premises.TRUSTED, f"{__name__}.", f"{Block.__module__}."])
    block, ropes = blocks.quantized(Block(random_program)), 0
    fused.apply(block)
    for seed in range(40):
        fused.journal.start_run()
        x = inputs(seed, batch=1 + seed % 2)[0]
        rotations = blocks.Samples(x.device, x.dtype).rotations(TOKENS * HEADS, D, len(x))
        for data in range(3):
            given = (x + data, rotations.view(len(x), TOKENS, HEADS, D // 2, 2, 2), seed)
            with blocks.unfused(block):
                expected = unseen.call(block, given, {}).result
            result = unseen.call(block, given, {}).result
            assert models.relative_error(result, expected) < (5e-3 if result.is_cuda else 1e-4), seed
        assert not any(outcome.unfused or outcome.distrusted for outcome in unseen.outcomes(block)), seed
        ropes += sum(dict(outcome.gains).get("RoPEs", 0) for outcome in unseen.outcomes(block))
    assert ropes > 40
