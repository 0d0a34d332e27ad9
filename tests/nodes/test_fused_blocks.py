"""A fused block of each common model gives what the stock one does, alone and in a sampled model."""

import dataclasses
import re

import pytest
import torch

from comfyui_w8a8.nodes.host import fused
from support import blocks, models, patching, unseen


@pytest.mark.parametrize("name", blocks.BUILDERS)
def test_matches_the_stock_block_exactly(name):
    block = blocks.build(name)
    fused.apply(block)
    for arguments in blocks.examples(block):
        assert unseen.assert_same(block, arguments, {})["norms"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", blocks.BUILDERS)
def test_in_int8_it_is_as_close_to_exact_as_the_stock_block(name, dtype):
    exact, block = blocks.build(name), blocks.build(name, dtype=dtype, scheme="int8_convrot")
    fused.apply(block)
    expected, arguments = blocks.call(exact, blocks.examples(exact)[0])[0], blocks.examples(block, dtype)[0]
    result, absorbed = blocks.call(block, arguments)
    assert absorbed
    stock_error = models.relative_error(blocks.call_stock(block, arguments), expected)
    assert models.relative_error(result, expected) < 1.2 * stock_error < 0.06


@pytest.mark.parametrize(
    "name", ["flux_double", "flux_single", "wan_t2v", "unet", "sdxl", "qwen", "krea", "minimax", "z_image"]
)
def test_changes_the_inputs_that_the_stock_block_changes(name):
    block = blocks.build(name)
    ours, theirs = blocks.examples(block)[0], blocks.examples(block)[0]
    with torch.inference_mode():
        block(*theirs)
        fused.apply(block)
        block(*ours)
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-2)


def _remade(value, change):
    if isinstance(value, torch.Tensor):
        return change(value)
    if dataclasses.is_dataclass(value):
        return type(value)(*(change(vector) for vector in vars(value).values()))
    return type(value)(_remade(item, change) for item in value) if isinstance(value, tuple | list) else value


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x: x[:1] if len(x) == 2 else x, id="one item"),
        pytest.param(lambda x: torch.cat([x, -x[:1]]) if len(x) == 2 else x, id="three items"),
        pytest.param(lambda x: x.mT.contiguous().mT if x.dim() < 5 else x, id="column-major"),
    ],
)
@pytest.mark.parametrize("name", [name for name in blocks.BUILDERS if name != "minimax"])  # which has no batch
def test_other_batches_and_strides(name, change):
    block = blocks.build(name)
    fused.apply(block)
    arguments = _remade(blocks.examples(block)[-1], change)
    assert unseen.assert_same(block, arguments, {}).total()


def test_layers_left_in_float_run_inside_a_fused_block():
    block = blocks.build("flux_double", keep=("img_attn.qkv", "img_mod.lin", "txt_mlp.2"))
    fused.apply(block)
    assert unseen.assert_same(block, blocks.examples(block)[0], {})["norms"] == 3


def test_a_patched_norm_weight_is_used():
    block = blocks.build("unet")
    fused.apply(block)
    arguments = blocks.examples(block)[0]
    before, _ = blocks.call(block, arguments)
    block.norm3.weight_function = [lambda weight: weight * 2]
    result, absorbed = blocks.call(block, arguments)
    assert absorbed and models.relative_error(result, before) > 0.1
    assert models.relative_error(result, blocks.call_stock(block, arguments)) < 2e-3


def test_float16_overflow_saturates_as_in_the_stock_block():
    block = blocks.build("flux_single", dtype=torch.float16)
    fused.apply(block)
    x, *rest = blocks.examples(block, torch.float16)[0]
    block.linear2.bias.data.fill_(65000)
    block.modulation.lin.bias.data[512:] = 4
    result, absorbed = blocks.call(block, (x, *rest))
    assert absorbed and result.isfinite().all() and result.max() == 65504


@pytest.mark.parametrize("path", ["attention.out", "feed_forward.w3", "feed_forward.w2"])
def test_z_image_keeps_each_of_its_float16_clamps(path):
    block, arguments, _ = unseen.build("z_image", torch.float16)
    layer = block.get_submodule(path)
    layer.bias = torch.nn.Parameter(arguments[0].new_zeros(layer.out_features), requires_grad=False)
    layer.bias[0] = torch.inf
    expected = unseen.call(block, arguments, {}).result
    fused.apply(block)
    for _ in range(3):
        result, work = unseen.call(block, arguments, {})
        assert work["norms"] == 3 and models.relative_error(result, expected) < 0.01


@pytest.mark.parametrize(
    ("family", "title"),
    [
        ("flux", "DoubleStreamBlock (1), SingleStreamBlock (2)"),
        ("flux2", "DoubleStreamBlock (1), SingleStreamBlock (2)"),
        ("hunyuan3d", "DoubleStreamBlock (1), SingleStreamBlock (2)"),
        ("wan", "WanAttentionBlock (2)"),
        ("sdxl", "BasicTransformerBlock (15)"),
        ("minimax", "DiTBlock (2)"),
        ("ltx", "BasicTransformerBlock (2)"),
    ],
)
def test_sampling_is_fused_reported_and_no_worse(family, title, caplog):
    source = models.load(family)
    model, report = patching.patch_report(source)
    assert "you accessed" not in caplog.text  # a model config complains of any attribute that it lacks
    unfused, plain_report = patching.patch_report(source, fuse_blocks=False)
    assert title in report and "Fused" not in plain_report
    with caplog.at_level("INFO", "comfyui_w8a8"):
        expected, ours, theirs = (models.sample(m, family, steps=1, cfg=2.0) for m in (source, model, unfused))
    assert re.search("5 of 15 blocks ran" if family == "sdxl" else r"(\d+) of \1 blocks ran", caplog.text)  # few tokens
    assert models.relative_error(ours, expected) < 1.15 * models.relative_error(theirs, expected)
    assert all(fused.stock_class(module) is type(module) for module in source.model.modules())
