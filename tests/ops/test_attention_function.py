"""`comfyui_w8a8.attention`: its results, its routing and its errors. The kernels have tests of their own."""

import logging
import math

import pytest
import torch
from attention_quality import relative_error, synthetic
from torch.nn.functional import scaled_dot_product_attention

from comfyui_w8a8 import attention
from comfyui_w8a8.kernels.attention.ref import attention_ref
from comfyui_w8a8.kernels.runtime.log import warn_once
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops.library.attention import attention as attention_op
from support.kernels import DEVICE

KEYS = 70


def operands(batch=2, heads=4, kv_heads=4, queries=33, keys=KEYS, width=64, dtype=torch.float32):
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [noise(batch, *shape, width, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def exact(q, k, v, mask=None, scale=None):
    mask = mask if mask is None or mask.dtype == torch.bool else mask.float()
    return scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, scale=scale, enable_gqa=True)


@pytest.fixture
def warnings(caplog):
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "comfyui_w8a8"):
        yield caplog


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_cpu_gives_the_reference_and_exact_gives_torchs(dtype):
    q, k, v = operands(dtype=dtype)
    assert torch.equal(attention(q, k, v), attention_ref(q, k, v, None, 0.125))
    assert 0.005 < relative_error(attention(q, k, v), exact(q, k, v)) < 0.02
    assert torch.equal(attention(q, k, v, precision="exact"), scaled_dot_product_attention(q, k, v))


@pytest.mark.parametrize("scale", [None, 0.05, -0.1, 0])
@pytest.mark.parametrize("sizes", [{"width": 40}, {"width": 160}, {"kv_heads": 2}, {"keys": 1}, {"queries": 1}])
def test_sizes_and_scales(sizes, scale, warnings):
    q, k, v = operands(**sizes)
    assert relative_error(attention(q, k, v, scale=scale), exact(q, k, v, scale=scale)) < 0.02
    assert not warnings.text


def test_keys_and_values_may_serve_the_whole_batch():
    q, k, v = operands()
    assert relative_error(attention(q, k[:1], v[:1]), exact(q, k[:1], v[:1])) < 0.02


KEPT = torch.arange(KEYS) < torch.tensor([50, 9]).view(2, 1, 1, 1)
KEY_MASKS = {
    "boolean": KEPT,
    "one row": KEPT[0, 0],
    "expanded": KEPT.expand(2, 4, 33, KEYS),
    "minus infinity": KEPT.float().log(),
    "lowest float": (KEPT.bfloat16() - 1) * torch.finfo(torch.bfloat16).max,
    "weights": noise(2, 1, 1, KEYS),
    "every key low": noise(2, 1, 1, KEYS) - 1e4,
    "one value for all keys": torch.ones(1, 1, dtype=torch.bool),
}


@pytest.mark.parametrize("name", KEY_MASKS)
def test_a_mask_of_keys_stays_in_int8(name, warnings):
    q, k, v = operands()
    assert 0.003 < relative_error(attention(q, k, v, KEY_MASKS[name]), exact(q, k, v, KEY_MASKS[name])) < 0.02
    assert not warnings.text


def test_an_item_with_no_key_gives_zeros():
    assert not attention(*operands(), torch.full((1, KEYS), -math.inf)).any()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda q, k, v: (q, k, v, torch.ones(33, KEYS).tril().bool()), "mask differs"),
        (lambda q, k, v: (q, k[:, :2], v[:, :2], noise(4, 1, KEYS)), "mask differs"),
        (lambda q, k, v: (q, k, v[..., :32]), "differ in width"),
        (lambda *_: operands(width=512), "heads of 512"),
        (lambda *_: operands(width=20), "heads of 20"),
        (lambda *_: operands(dtype=torch.float64), "float64"),
        (lambda q, k, v: (q[:, :, :0], k, v), "empty"),
        (lambda q, k, v: (q, k.requires_grad_(), v), "gradients"),
    ],
)
def test_what_int8_cannot_do_runs_exact_and_is_logged(change, why, warnings):
    arguments = change(*operands())
    out = attention(*arguments)
    torch.testing.assert_close(out.float(), exact(*arguments))
    assert why in warnings.text and out.requires_grad == (why == "gradients")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[0], k[0], v[0]), r"\[batch, heads, tokens, head dim\]. q is \[4, 33, 64\]"),
        (lambda q, k, v: (q, k.half(), v), "one float type"),
        (lambda q, k, v: (q.int(), k.int(), v.int()), "one float type"),
        (lambda q, k, v: (q, k.to("meta"), v), "one device"),
        (lambda q, k, v: (q, k, v[:, :, :5]), "k and v must agree"),
        (lambda q, k, v: (q[..., :32], k, v), "one head dim"),
        (lambda q, k, v: (q[:1], k, v), "q's batch"),
        (lambda q, k, v: (q, k[:, :3], v[:, :3]), "multiple"),
        (lambda q, k, v: (q, k, v, KEPT.long()), "boolean or an additive float"),
        (lambda q, k, v: (q, k, v, KEPT[:, 0, 0]), r"mask is \[2, 70\]"),
        (lambda q, k, v: (q, k, v, KEPT.to("meta")), "mask must be on"),
        (lambda q, k, v: (q, k, v, None, math.nan), "scale"),
        (lambda q, k, v: (q, k, v, None, "0.1"), "scale"),
        (lambda q, k, v: (q, k, v, None, None, "fp8"), "int8, exact"),
        (lambda q, k, v: (q.numpy(), k, v), "q must be a tensor"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(*change(*operands()))


@pytest.mark.parametrize(("mask", "precision"), [(KEPT, "int8"), (None, "exact")])
def test_the_op_passes_opcheck(mask, precision):
    q, k, v = (x.to(DEVICE) for x in operands(kv_heads=2, dtype=torch.bfloat16))
    torch.library.opcheck(attention_op, (q, k, v, mask if mask is None else mask.to(DEVICE), None, precision))


def test_compiles_as_one_graph_for_any_length():
    compiled = torch.compile(lambda *x: attention(*x, scale=0.1), backend="aot_eager", fullgraph=True, dynamic=True)
    for queries in (33, 40):
        q, k, v = operands(queries=queries)
        assert torch.equal(compiled(q, k, v, KEPT), attention(q, k, v, KEPT, 0.1))


@pytest.mark.parametrize("kind", ["gaussian", "hard"])
def test_the_error_on_a_flux_picture_is_within_two_percent(kind):
    q, k, v = synthetic(kind, 1, 512, 4608, 128, DEVICE)
    assert 0.005 < relative_error(attention(q, k, v), exact(q, k, v)) < 0.02
