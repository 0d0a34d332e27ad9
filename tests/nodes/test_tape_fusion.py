"""The fusion that is taken from a block's own code: what it fuses, in which models, and under which patches."""

import types
from collections import Counter
from unittest import mock

import comfy.ops
import pytest
import torch
from comfy.ldm.flux import layers as flux
from comfy.ldm.modules import attention
from comfy.text_encoders import t5
from torch import nn

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host import fused, layer, residency
from comfyui_w8a8.nodes.host.layer import quantized_layers
from comfyui_w8a8.ops.eager import EagerRunner
from comfyui_w8a8.ops.weights import LowRank
from support import blocks, models, patching, unseen
from support.unseen import assert_same, outcomes

Linear = comfy.ops.manual_cast.Linear

# How many layers get a norm, an activation, a gate and a residual, and how many reuse another's quantized input.
WORK = {
    "ltx": (4, 1, 2, 3, 3),
    "ltx2": (4, 1, 2, 3, 3),
    "anima": (5, 4, 3, 6, 3),
    "llama": (5, 1, 0, 2, 3),
    "t5": (0, 1, 0, 2, 3),  # its norm is written out in several operations
    "moss": (4, 1, 2, 2, 2),
    "moss_reference": (4, 1, 2, 2, 2),
    "qwen21": (5, 1, 2, 2, 3),
    "flux3": (4, 1, 1, 1, 3),
    "flux3_ranges": (4, 1, 1, 1, 3),
    "qwen_reference": (8, 4, 4, 4, 4),
    "krea_reference": (6, 1, 2, 2, 4),
    "hunyuan_i2v": (1, 2, 1, 1, 0),
    "flux_double": (4, 4, 4, 4, 0),
    "flux_single": (1, 2, 1, 1, 0),
    "flux2_single": (1, 1, 1, 1, 0),
    "ovis_double": (6, 4, 4, 4, 2),
    "wan_i2v": (5, 1, 2, 3, 4),
    "sdxl": (10, 2, 0, 6, 6),
    "qwen": (8, 4, 4, 4, 4),
    "krea": (6, 1, 2, 2, 4),
    "minimax": (2, 2, 2, 2, 0),
    "z_image": (3, 1, 0, 0, 1),
}


def counts(work):
    return tuple(work[name] for name in ("norms", "activations", "gates", "residuals", "shared"))


@pytest.mark.parametrize("name", WORK)
def test_matches_the_stock_block_and_fuses_its_work(name):
    block, arguments, keywords = unseen.build(name)
    fused.apply(block)
    assert counts(assert_same(block, arguments, keywords)) == WORK[name]
    assert not any(outcome.unfused or outcome.distrusted for outcome in outcomes(block))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["ltx", "anima", "moss_reference", "flux3", "krea_reference", "z_image"])
def test_in_int8_it_is_as_close_to_exact_as_the_stock_block(name, dtype):
    expected = unseen.call(*unseen.build(name)).result
    block, arguments, keywords = unseen.build(name, dtype, scheme="int8_convrot")
    stock_error = models.relative_error(unseen.call(block, arguments, keywords).result, expected)
    fused.apply(block)
    first, _, taped = (unseen.call(block, arguments, keywords) for _ in range(3))
    assert taped.work["norms"] and torch.equal(first.result, taped.result)
    assert models.relative_error(taped.result, expected) < 1.2 * stock_error < 0.06
    assert not any(outcome.unfused or outcome.distrusted for outcome in outcomes(block))


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORK)
def test_on_the_packs_own_kernels(name):
    block, arguments, keywords = unseen.build(name, torch.bfloat16, scheme="int8_convrot")
    fused.apply(block)
    first, _, taped = (unseen.call(block, arguments, keywords).result for _ in range(3))
    assert any(
        kernel.startswith("gemm") for layer in quantized_layers(block).values() for kernel in layer.runner.kernels
    )
    assert torch.equal(first, taped) and models.relative_error(taped, unseen.call(*unseen.build(name)).result) < 0.05
    assert not any(outcome.unfused or outcome.distrusted for outcome in outcomes(block))


def test_one_tape_serves_every_block_of_a_kind_without_its_python():
    stack = nn.ModuleList(unseen.build("ltx")[0] for _ in range(4))
    _, arguments, keywords = unseen.build("ltx")
    stack[3].scale_shift_table.data.neg_()
    assert fused.apply(stack) == ["Fused: BasicTransformerBlock (4)."]
    with unseen.recordings() as made:
        for block in stack:
            assert_same(block, arguments, keywords, calls=1)
    assert len(made) == 2  # the first was compared with the stock operations


@pytest.mark.parametrize(
    ("build", "act"),
    [
        (lambda: nn.Sequential(Linear(256, 256), nn.GELU(), nn.Dropout(0.1), Linear(256, 256)), True),
        (lambda: flux.MLPEmbedder(256, 512, **blocks.OPS), True),
        (lambda: attention.FeedForward(256, glu=True, **blocks.OPS), True),
        (lambda: t5.T5DenseGatedActDense(256, 512, "gelu_pytorch_tanh", None, None, comfy.ops.manual_cast), True),
        (lambda: nn.Sequential(Linear(256, 512), nn.ReLU(), Linear(512, 256)), False),
    ],
)
def test_an_mlp_on_its_own(build, act):
    module = blocks.quantized(build())
    fused.apply(module)
    assert assert_same(module, (noise(2, 20, 256).to(blocks.DEVICE),), {})["activations"] == act


def test_wan_is_modulated_by_frame_without_a_copy_for_each_token():
    block, (x, _, *rest), _ = unseen.build("wan_t2v")
    fused.apply(block)
    arguments = (x, noise(2, 2, 6, 256).to(x), *rest)
    assert counts(assert_same(block, arguments, {})) == (4, 1, 2, 3, 3)
    assert not any("repeat_interleave" in name for name in unseen.operations(block, arguments, {}))


@pytest.mark.parametrize(("name", "key"), [("flux_single", "modulation_dims"), ("flux_double", "modulation_dims_img")])
def test_a_range_of_no_tokens_costs_no_fusion(name, key):
    """Flux KV Cache drops the reference's tokens after the first step, and their range stays."""
    block, arguments, _ = unseen.build(name)
    arguments = [torch.stack([x, -x], 1) if x is not None and x.dim() == 2 else x for x in arguments]
    keywords = {"modulation_dims_txt": [(0, None, 0)]} if name == "flux_double" else {}
    fused.apply(block)
    assert counts(assert_same(block, arguments, keywords | {key: [(0, 16, 0), (16, 20, 1)]})) == WORK[name]
    assert not any(outcome.unfused or outcome.distrusted for outcome in outcomes(block))


def ip_adapter(q, k, v, options):
    image = attention.optimized_attention(q, k[:, :4], -v[:, :4], options["n_heads"])
    return attention.optimized_attention(q, k, v, options["n_heads"]) + 0.5 * image


def by_the_text_length(q, k, v, extra_options, **_):
    return {"v": v * extra_options["img_slice"][0]}


def patches(**tables):
    options = {"block": ("middle", 0), "block_index": 0, "sigmas": torch.ones(2)}  # a sampler's always hold tensors
    return {"transformer_options": options | {"patches": tables}}


def replacing(**tables):
    found = {name: {("middle", 0): patch} for name, patch in tables.items()}
    return {"transformer_options": {"block": ("middle", 0), "patches_replace": found}}


@pytest.mark.parametrize(
    ("name", "keywords", "work"),
    [
        ("flux_double", patches(attn1_patch=[lambda q, k, v, **_: {"v": -v}]), (4, 4, 4, 4, 0)),
        ("flux_single", patches(attn1_output_patch=[lambda x, extra: x.mul_(2)]), (1, 2, 1, 1, 0)),
        ("qwen", patches(attn1_patch=[by_the_text_length]), (8, 4, 4, 4, 4)),
        ("wan_t2v", patches(attn2_patch=[lambda given: -given["x"]]), (4, 1, 2, 3, 3)),
        ("unet", replacing(attn2=ip_adapter), (5, 1, 0, 3, 3)),
        ("unet", replacing(attn1=lambda q, k, v, _: v), (5, 1, 0, 3, 3)),
        ("unet", patches(attn2_patch=[lambda n, k, v, _: (n.neg_(), k, v)]), (4, 1, 0, 3, 3)),
        ("anima", patches(mlp_patch=[lambda given: given | {"x": -given["x"]}]), (4, 4, 3, 6, 3)),
    ],
)  # fmt: skip
def test_a_patch_costs_only_the_fusion_that_it_touches(name, keywords, work):
    block, arguments, _ = unseen.build(name)
    fused.apply(block)
    plain = unseen.call(block, arguments, {}).result
    assert counts(assert_same(block, arguments, keywords)) == work
    assert models.relative_error(unseen.call(block, arguments, keywords).result, plain) > 0.01
    assert not any(outcome.unfused for outcome in outcomes(block))


def test_patches_that_pass_a_tensor_on_in_the_options():
    """As InfiniteTalk's do."""

    def leaves(given):
        given["transformer_options"]["map"] = given["q"].mean(2)[..., :1]
        return given["x"]

    def takes(given):
        return given["x"] + given["transformer_options"].pop("map")

    block, (x, *rest), _ = unseen.build("wan_t2v")
    fused.apply(block)
    for gain in (1, -2):
        assert_same(block, (x * gain, *rest), patches(attn1_patch=[leaves], attn2_patch=[takes]))
    assert not any(outcome.unfused for outcome in outcomes(block))


def test_a_childs_replaced_forward():
    def forward(self, x, context, transformer_options, **_):
        return self.o(attention.optimized_attention(self.q(x), self.k(context), -self.v(context), self.num_heads))

    block, arguments, _ = unseen.build("wan_t2v")
    fused.apply(block)
    block.cross_attn.forward = types.MethodType(forward, block.cross_attn)
    assert counts(assert_same(block, arguments, {"transformer_options": {}})) == (4, 1, 2, 2, 2)
    [outcome] = outcomes(block)
    assert outcome.visitors == ("test_a_childs_replaced_forward in test_tape_fusion.py",)


def test_minimax_given_its_attention(monkeypatch):
    """As later ComfyUI's sparse attention does. The block is this host's, with that one argument added."""
    source = unseen.edited_source(
        blocks.minimax,
        "class DiTBlock",
        ("transformer_options={}):", "transformer_options={}, attention=None):"),
        ("self.attn(h, ", "(attention or self.attn)(h, "),
    )
    monkeypatch.setattr(blocks.minimax, "DiTBlock", source["DiTBlock"])
    block, arguments, _ = unseen.build("minimax")
    assert fused.apply(block) == ["Fused: DiTBlock (1)."]
    given = {"attention": lambda h, **rest: -block.attn(h, **rest)}
    assert counts(assert_same(block, arguments, given)) == (1, 2, 1, 1, 0)


def test_loras_and_float_layers():
    block, arguments, keywords = unseen.build("ltx", keep=("attn1.to_k", "attn2.to_out.0"))
    fused.apply(block)
    assert counts(assert_same(block, arguments, keywords))[:4] == (2, 1, 2, 2)
    before = unseen.call(block, arguments, keywords).result
    for seed, each in enumerate(quantized_layers(block).values()):
        factors = noise(16, each.in_features, seed=seed), noise(each.out_features, 16, seed=seed)
        each.set_side(LowRank(*(0.05 * factor.to(blocks.DEVICE) for factor in factors)))
    block.attn1.q_norm.weight_function = [lambda weight: weight * 2]
    block.ff.net[2].weight_function = [lambda weight: -weight]
    assert_same(block, arguments, keywords)
    assert models.relative_error(unseen.call(block, arguments, keywords).result, before) > 0.1


def offloaded_loans(monkeypatch):
    """Offloads every layer. The list gets a layer when its weight is fetched, and again when it is given back."""
    events, fetch = [], residency._fetch

    def lend(module, *rest):
        events.append(module)
        return *fetch(module, *rest)[:2], lambda: events.append(module)

    monkeypatch.setattr(layer, "is_resident", lambda *_: False)
    monkeypatch.setattr(residency, "_fetch", lend)
    return events


@pytest.mark.parametrize("name", [*unseen.CASES, "minimax"])
def test_an_offloaded_weight_is_fetched_once_a_call(name, monkeypatch):
    """Also where its layer runs once for each range of tokens."""
    block, arguments, keywords = unseen.build(name)
    fused.apply(block)
    assert_same(block, arguments, keywords)
    resident, events = unseen.call(block, arguments, keywords), offloaded_loans(monkeypatch)
    assert_same(block, arguments, keywords)
    events.clear()
    offloaded = unseen.call(block, arguments, keywords)
    assert offloaded.work["activations" if name == "t5" else "norms"]  # no norm of T5 is fused
    assert offloaded.work == resident.work and torch.equal(offloaded.result, resident.result)
    assert events[::2] == events[1::2]  # each is given back before the next is fetched
    assert Counter(events[::2]) == Counter(quantized_layers(block).values())


def test_a_kept_weight_is_given_back_when_its_block_fails(monkeypatch):
    block, arguments, keywords = unseen.build("minimax")
    fused.apply(block)
    assert_same(block, arguments, keywords)
    events = offloaded_loans(monkeypatch)
    monkeypatch.setattr(block.attn.out_proj.runner, "run", mock.Mock(side_effect=[None, torch.OutOfMemoryError]))
    with pytest.raises(torch.OutOfMemoryError):
        unseen.call(block, arguments, keywords)
    assert events[::2] == events[1::2] and not residency._kept


@pytest.mark.parametrize("name", ["ltx", "anima", "moss", "qwen_reference"])
def test_needs_no_more_memory_than_the_stock_block(name):
    block, arguments, keywords = unseen.build(name)
    on_a_gpu = {"optimized_attention_override": lambda _, *args, **kwargs: attention.attention_pytorch(*args, **kwargs)}
    keywords["transformer_options"] = on_a_gpu
    stock = unseen.peak_bytes(block, arguments, keywords)
    fused.apply(block)
    assert_same(block, arguments, keywords)
    assert unseen.peak_bytes(block, arguments, keywords) <= stock


def test_wans_sums_share_one_tensor():
    """Its MLP is the peak of a video's step."""
    block, arguments, _ = unseen.build("wan_t2v")
    fused.apply(block)
    assert_same(block, arguments, {})
    sums = []

    def noting(run):
        def noted(runner, feed, weight, bias, side=None, sink=None):
            result = run(runner, feed, weight, bias, side, sink)
            sums.extend([result] * bool(sink))
            return result

        return noted

    with patching.replaced(EagerRunner, "run", noting):
        unseen.call(block, arguments, {})
    assert len(sums) == 3 and len({x.data_ptr() for x in sums}) == 1


def test_attention_gets_what_the_stock_block_gives_it():
    block, arguments, keywords = unseen.build("ltx")
    seen = []

    def override(attend, *args, **kwargs):
        assert kwargs["transformer_options"] is options
        seen.append([(type(x), x.shape, x.stride(), x.untyped_storage().nbytes()) for x in args[:3]])
        return attend(*args, **kwargs)

    options = {"optimized_attention_override": override}
    fused.apply(block)
    assert_same(block, arguments, keywords | {"transformer_options": options})
    assert seen == seen[:2] * 4
