"""The fusions that any model gets: MLPs, and inputs that several layers share."""

import comfy.ops
import pytest
import torch
from comfy.ldm.flux import layers as flux
from comfy.ldm.krea2 import model as krea
from comfy.ldm.lightricks import model as ltx
from comfy.ldm.lumina import model as lumina
from comfy.ldm.modules import attention
from comfy.text_encoders import t5
from torch import nn

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.fused import guard
from comfyui_w8a8.ops.runner import Runner
from support import blocks, models, patching

Linear = comfy.ops.manual_cast.Linear


def run(module, *arguments, **keywords):
    """The result, and the Feed that each layer got."""
    feeds = {}

    def recording(original):
        def record(runner, feed, *args, **kwargs):
            feeds[runner.name] = feed
            return original(runner, feed, *args, **kwargs)

        return record

    with torch.inference_mode(), patching.replaced(Runner, "run", recording):
        return module(*arguments, **keywords), feeds


def tokens(seed=0, dtype=torch.float32):
    return noise(2, 20, 256, seed=seed).to(blocks.DEVICE, dtype)


@pytest.mark.parametrize(
    ("build", "act"),
    [
        (lambda: nn.Sequential(Linear(256, 512), nn.GELU("tanh"), Linear(512, 256)), "gelu_tanh"),
        (lambda: nn.Sequential(Linear(256, 256), nn.GELU(), nn.Dropout(0.1), Linear(256, 256)), "gelu"),
        (lambda: flux.MLPEmbedder(256, 512, **blocks.OPS), "silu"),
        (lambda: flux.build_mlp(256, 512, mlp_silu_act=True, **blocks.OPS), "swiglu"),
        (lambda: ltx.FeedForward(256, 256, **blocks.OPS), "gelu_tanh"),
        (lambda: attention.FeedForward(256, glu=True, **blocks.OPS), "geglu"),
        (lambda: krea.SwiGLU(256, 2, **blocks.OPS), "swiglu"),
        (lambda: t5.T5DenseGatedActDense(256, 512, "gelu_pytorch_tanh", None, None, comfy.ops.manual_cast), None),
        (lambda: nn.Sequential(Linear(256, 512), nn.ReLU(), Linear(512, 256)), None),
    ],
)
def test_an_mlp_is_recognised_by_what_it_computes(build, act):
    module = blocks.quantized(build())
    expected, _ = run(module, tokens())
    assert (fused.apply(module) == ["Fused: MLPs (1)."]) == (act is not None)
    result, feeds = run(module, tokens())
    assert [*feeds.values()][-1].prologue.act == act
    assert models.relative_error(result, expected) < (2e-3 if result.is_cuda else 1e-5)


def test_an_mlp_that_clamps_in_float16_is_fused_in_other_types_only():
    for dtype, act in ((torch.bfloat16, "swiglu"), (torch.float16, None)):
        module = blocks.quantized(lumina.FeedForward(256, 512, 256, None, **blocks.SETTINGS), dtype)
        fused.apply(module)
        assert run(module, tokens(dtype=dtype))[1]["w2"].prologue.act == act


def test_mlps_that_differ_only_in_a_function_are_told_apart():
    def mlp(act):
        module = t5.T5DenseActDense(256, 512, "relu", None, None, comfy.ops.manual_cast)
        module.act = act
        return module

    model = blocks.quantized(nn.Sequential(*map(mlp, (nn.functional.gelu, nn.functional.relu, nn.functional.silu))))
    expected, _ = run(model, tokens())
    assert fused.apply(model) == ["Fused: MLPs (2)."]
    assert models.relative_error(run(model, tokens())[0], expected) < 2e-3
    model[0].act = nn.functional.relu
    assert run(model[0], tokens())[1]["0.wo"].prologue.act is None


def shared(feeds):
    groups = {}
    for name, feed in feeds.items():
        groups.setdefault(id(feed), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def test_q_k_and_v_share_only_what_is_the_same_tensor():
    module = blocks.quantized(ltx.CrossAttention(256, heads=4, **blocks.OPS), scheme="int8_convrot")
    own, cross = run(module, tokens())[0], run(module, tokens(), tokens(1))[0]
    fused.apply(module)
    assert shared(run(module, tokens())[1]) == []  # the first call only watches
    result, feeds = run(module, tokens())
    assert shared(feeds) == [["to_q", "to_k", "to_v"]] and torch.equal(result, own)
    result, feeds = run(module, tokens(), tokens(1))
    assert shared(feeds) == [["to_k", "to_v"]] and torch.equal(result, cross)
    assert module.to_q.feed_source is None


def test_nothing_is_shared_past_a_hook_or_a_patch():
    module = blocks.quantized(ltx.CrossAttention(256, heads=4, **blocks.OPS))
    fused.apply(module)
    run(module, tokens())
    assert shared(run(module, tokens(), transformer_options={"patches": {"attn1_patch": [None]}})[1]) == []
    module.to_k.register_forward_pre_hook(lambda layer, given: given[0].neg_())
    assert shared(run(module, tokens())[1]) == []


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Linear(256, 256), Linear(256, 256)


class WritesSometimes(Pair):
    def forward(self, x, flip=False):
        y = self.a(x)
        if flip:
            x *= -1
        return y + self.b(x)


def negate(x):
    x.neg_()


class WritesOutOfSight(Pair):
    def forward(self, x, flip=False):
        y = self.a(x)
        negate(x)
        return y + self.b(x)


@pytest.mark.parametrize("cls", [WritesSometimes, WritesOutOfSight])
def test_an_input_that_changes_between_layers_is_not_shared(monkeypatch, cls):
    monkeypatch.setattr(guard, "_HOST_PACKAGES", (*guard._HOST_PACKAGES, __name__))
    module = blocks.quantized(cls(), scheme="int8_convrot")
    expected, _ = run(module, tokens(), True)
    fused.apply(module)
    run(module, tokens())
    assert torch.equal(run(module, tokens(), True)[0], expected)
