"""ComfyUI's own blocks, fused, honour what the stock ones honour: patches, hooks, changed modules and changed code."""

import copy
import functools
import importlib.util
import inspect
import sys
import types

import pytest
import torch
from comfy.ldm.flux import layers, math
from comfy.ldm.modules import attention

from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.copy_tree import copy_tree
from comfyui_w8a8.nodes.host.layer import quantized_layers
from support import blocks, models, unseen


def fused_block(name):
    block = blocks.build(name)
    fused.apply(block)
    arguments = blocks.examples(block)[0]
    plain, absorbed = blocks.call(block, arguments)
    assert absorbed
    return block, arguments, plain


def assert_honoured(block, arguments, plain, **keywords):
    expected = blocks.call_stock(block, arguments, **keywords)
    assert models.relative_error(expected, plain) > 0.01
    for _ in range(3):  # it tests itself, records, and then runs its tape
        assert models.relative_error(blocks.call(block, arguments, **keywords)[0], expected) < 2e-3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flux_double", {"patches": {"attn1_patch": [lambda q, k, v, **_: {"v": -v}]}}),
        ("flux_single", {"patches": {"attn1_output_patch": [lambda x, _: -x]}}),
        ("wan_t2v", {"patches": {"attn1_patch": [lambda given: -given["x"]]}}),
        ("wan_t2v", {"patches": {"attn2_patch": [lambda given: -given["x"]]}}),
        ("unet", {"patches": {"middle_patch": [lambda x, _: -x]}}),
        ("unet", {"patches": {"attn2_patch": [lambda q, k, v, _: (q, k, -v)]}}),
        ("unet", {"block": ("middle", 0), "patches_replace": {"attn1": {("middle", 0): lambda q, k, v, _: v}}}),
        ("sdxl", {"block": ("input", 4), "patches_replace": {"attn2": {("input", 4, 1): lambda q, k, v, _: q}}}),
        ("qwen", {"patches": {"attn1_patch": [lambda q, k, v, **_: {"v": -v}]}}),
        ("krea", {"block_index": 0, "patches": {"attn1_output_patch": [lambda x, _: -x]}}),
    ],
)
def test_patches_inside_the_block(name, options):
    assert_honoured(*fused_block(name), transformer_options=options)


def test_patches_outside_the_block_leave_it_fused():
    block, arguments, plain = fused_block("unet")
    options = {"patches": {"output_block_patch": [None]}, "patches_replace": {"dit": {}}, "block": ("middle", 0)}
    assert torch.equal(blocks.call(block, arguments, transformer_options=options)[0], plain)


@pytest.mark.parametrize("name", ["flux_single", "wan_i2v", "unet", "sdxl"])
def test_an_attention_override_is_called_as_often_as_by_the_stock_block(name):
    block = blocks.build(name)
    fused.apply(block)
    arguments, calls = blocks.examples(block)[0], []

    def override(attend, *args, **kwargs):
        calls.append((args[0].shape, kwargs["transformer_options"].get("block_index")))
        return -attend(*args, **kwargs)

    options = {"optimized_attention_override": override}
    result, absorbed = blocks.call(block, arguments, transformer_options=dict(options))
    ours, calls[:] = list(calls), []
    expected = blocks.call_stock(block, arguments, transformer_options=options)
    assert absorbed and ours == calls and models.relative_error(result, expected) < 2e-3


@pytest.mark.parametrize("path", ["img_attn.qkv", "img_norm2", "txt_mlp", "img_mlp.1", "txt_attn.norm.key_norm"])
def test_a_hook_is_run_and_fusion_returns_when_it_goes(path):
    block, arguments, plain = fused_block("flux_double")
    with block.get_submodule(path).register_forward_hook(lambda module, given, result: -result):
        assert_honoured(block, arguments, plain)
    assert torch.equal(blocks.call(block, arguments)[0], plain)


def test_a_hook_on_every_module():
    block, arguments, plain = fused_block("flux_single")
    hook = torch.nn.modules.module.register_module_forward_hook
    with hook(lambda module, given, result: -result if module is block.pre_norm else None):
        assert_honoured(block, arguments, plain)


def test_an_object_patch_on_a_forward():
    block, arguments, plain = fused_block("wan_t2v")
    original = block.cross_attn.forward
    block.cross_attn.forward = lambda x, *args, **kwargs: x
    assert_honoured(block, arguments, plain)
    block.cross_attn.forward = original  # how ComfyUI takes a patch out
    assert torch.equal(blocks.call(block, arguments)[0], plain)


def test_an_object_patch_on_another_method():
    block, arguments, plain = fused_block("qwen")
    block._apply_gate = lambda x, y, *_: y
    assert_honoured(block, arguments, plain)


def test_a_subclass_put_on_top():
    block, arguments, plain = fused_block("qwen")
    block.__class__ = type("Theirs", (type(block),), {"_apply_gate": lambda self, x, y, *_: y})
    assert_honoured(block, arguments, plain)


def test_a_swapped_module():
    block, arguments, plain = fused_block("flux_single")
    block.mlp_act = torch.nn.Tanh()
    assert_honoured(block, arguments, plain)


def test_modulation_of_token_ranges():
    assert_honoured(*fused_block("flux_single"), modulation_dims=[(0, 8, 0)])


def test_ranges_that_leave_a_gap():
    block, (x, t_emb, _, table), plain = fused_block("minimax")
    assert_honoured(block, (x, t_emb, [(0, 3, 1), (12, 32, 0)], table), plain)


@pytest.mark.parametrize(
    ("owner", "name"), [(layers.SingleStreamBlock, "forward"), (layers, "apply_mod"), (layers, "attention")]
)
def test_code_that_another_pack_replaces_later(monkeypatch, owner, name):
    block, arguments, plain = fused_block("flux_single")
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: -original(*args, **kwargs)))
    assert_honoured(block, arguments, plain)


def test_code_that_another_pack_has_replaced_is_not_trusted_even_if_it_agrees(monkeypatch):
    original = math.apply_rope
    monkeypatch.setattr(math, "apply_rope", functools.wraps(original)(lambda *args: original(*args)))
    block = blocks.build("flux_single")
    fused.apply(block)
    unseen.assert_same(block, blocks.examples(block)[0], {})
    [outcome] = unseen.outcomes(block)
    assert "has replaced apply_rope" in outcome.unfused


def test_a_replaced_attention_function_is_used(monkeypatch):
    block, arguments, plain = fused_block("flux_single")
    monkeypatch.setattr(
        math, "optimized_attention", lambda *args, **kwargs: -attention.attention_basic(*args, **kwargs)
    )
    result, absorbed = blocks.call(block, arguments)
    assert absorbed and models.relative_error(result, plain) > 0.01


@pytest.fixture
def edited_host(tmp_path, monkeypatch):
    """Builds a single block from ComfyUI's source with one edit, as a later release might make."""

    def build(old, new):
        head, marker, block = inspect.getsource(layers).partition("class SingleStreamBlock")
        assert old in block
        path = tmp_path / "layers.py"
        path.write_text(head + marker + block.replace(old, new, 1))
        spec = importlib.util.spec_from_file_location(layers.__name__, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, layers.__name__, module)
        spec.loader.exec_module(module)
        return blocks.quantized(module.SingleStreamBlock(256, 2, 2.0, **blocks.OPS))

    return build


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(1 + mod.scale)", "(1.001 + mod.scale)"),
        ('nn.GELU(approximate="tanh")', "nn.GELU()"),
        ("x += apply_mod", "x = x + apply_mod"),
        ("self.mlp_act(mlp)", "self.mlp_act(mlp).clamp(max=1)"),
        ("q, k = self.norm(q, k, v)", "q, k = self.norm(q * 2, k, v); k = k * 3"),
    ],
)
def test_a_changed_host_is_followed(edited_host, old, new):
    block = edited_host(old, new)
    fused.apply(block)
    assert unseen.assert_same(block, blocks.examples(block)[0], {})["norms"]


@pytest.mark.parametrize(
    ("condition", "keywords"),
    [
        ('transformer_options.get("flip")', {"transformer_options": {"flip": True}}),
        ('"flip" in transformer_options.get("patches", {})', {"transformer_options": {"patches": {"flip": []}}}),
        ('"flip" in transformer_options.copy()', {"transformer_options": {"flip": True}}),
        ("flip", {"flip": True}),
    ],
)
def test_an_option_that_the_host_gains_is_honoured(edited_host, condition, keywords):
    old = "transformer_options={}) -> Tensor:\n"
    block = edited_host(old, f"transformer_options={{}}, flip=False):\n        if {condition}: x = -x\n")
    assert fused.apply(block) == ["Fused: SingleStreamBlock (1)."]
    arguments = blocks.examples(block)[0]
    assert_honoured(block, arguments, blocks.call(block, arguments)[0], **keywords)


def test_a_copy_stays_fused_and_fusing_twice_is_harmless():
    block, arguments, plain = fused_block("wan_t2v")
    twin = copy_tree(block, {layer: layer.sibling() for layer in quantized_layers(block).values()})[id(block)]
    assert torch.equal(blocks.call(twin, arguments)[0], plain)
    assert fused.apply(twin) == ["Fused: WanAttentionBlock (1)."]
    assert torch.equal(blocks.call(twin, arguments)[0], plain)


def test_gradients_flow_through_the_stock_block():
    block, (x, *rest), _ = fused_block("unet")
    block(x.requires_grad_(), *rest).sum().backward()
    assert x.grad.abs().sum() > 0


def test_compiles_as_one_graph(monkeypatch):
    monkeypatch.setattr(math, "optimized_attention", attention.attention_pytorch)  # the CPU's default reads free memory
    block, arguments, plain = fused_block("flux_single")
    with torch.inference_mode():
        result = torch.compile(block, backend="eager", fullgraph=True)(*copy.deepcopy(arguments))
    assert models.relative_error(result.flatten(), plain) < 2e-3


def test_a_forward_patched_onto_the_block_wins():
    block, arguments, _ = fused_block("flux_single")
    block.forward = types.MethodType(lambda self, x, *_: x, block)
    assert torch.equal(blocks.call(block, arguments)[0], arguments[0].flatten())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("unet", lambda block: setattr(block, "is_res", False)),
        ("unet", lambda block: block.ff.net.append(torch.nn.Tanh())),
        ("sdxl", lambda block: setattr(block.transformer_blocks[1], "is_res", False)),
        ("qwen", lambda block: block.img_mlp.net.append(torch.nn.Tanh())),
        ("wan_t2v", lambda block: setattr(block, "norm2", blocks.quantized(type(block.norm2)(256)))),
    ],
)
def test_a_module_that_is_changed_but_keeps_its_class(name, change):
    block, arguments, plain = fused_block(name)
    change(block)
    result = blocks.call(block, arguments)[0]
    assert models.relative_error(result, plain) > 0.01
    assert models.relative_error(result, blocks.call_stock(block, arguments)) < 2e-3


def test_patches_that_were_taken_out_before_fusing_leave_no_trace():
    block = blocks.build("unet")
    for _ in range(2):
        for module in block.modules():
            module.forward = module.forward
        fused.apply(block)
        assert blocks.call(block, blocks.examples(block)[0])[1]


def test_autocast():
    block, arguments, _ = fused_block("unet")
    with torch.autocast(blocks.DEVICE.type, torch.bfloat16):
        assert not blocks.call(block, arguments)[1]


def test_an_option_that_only_long_sequences_read_is_honoured(edited_host):
    line = "        if self.modulation:\n"
    block = edited_host(line, f'        if x.shape[1] > 16 and transformer_options.get("flip"): x = -x\n{line}')
    assert fused.apply(block) == ["Fused: SingleStreamBlock (1)."]
    x, vec, *_ = blocks.examples(block)[0]
    arguments = x.repeat(1, 2, 1), vec, None
    assert_honoured(block, arguments, blocks.call(block, arguments)[0], transformer_options={"flip": True})


def test_blocks_that_comfyui_has_loaded_still_share_their_tapes():
    model = torch.nn.ModuleList(blocks.build("flux_single") for _ in range(2))
    for name, module in model.named_modules():
        module.seed_key = name  # left behind by dynamic VRAM
    assert fused.apply(model) == ["Fused: SingleStreamBlock (2)."]
    assert type(model[0]) is type(model[1])
