"""QuantLinear, Feed and Sink on every dense backend: on the GPU if there is one, else with `tc` in the interpreter."""

import copy
import io
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from comfyui_w8a8 import QuantLinear
from comfyui_w8a8.kernels.quantize.prologue import ACTIVATIONS
from comfyui_w8a8.kernels.quantize.rotation import hadamard
from comfyui_w8a8.kernels.runtime import memory
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops import eager, select
from comfyui_w8a8.ops.engines import plan_call
from comfyui_w8a8.ops.feed import Feed, Sink
from comfyui_w8a8.ops.library import dense as library
from comfyui_w8a8.ops.library.linear import linear_op
from comfyui_w8a8.ops.weights import TENSOR_FIELDS, LowRank
from support import kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter gets bfloat16 wrong
backends = pytest.mark.parametrize("backend", ["tc", "int_mm", "dequant"], indirect=True)


@pytest.fixture
def backend(request):
    if request.param == "tc":
        request.getfixturevalue("tc_device")
    return request.param


def values(*shape, dtype=HALF, seed=0):
    return noise(*shape, seed=seed + sum(shape)).to(DEVICE, dtype)


def pair(k=256, n=128, dtype=HALF, **options):
    linear = nn.Linear(k, n, device=DEVICE, dtype=dtype).requires_grad_(False)
    linear.weight.copy_(values(n, k) / k**0.5)
    return linear, QuantLinear.from_linear(linear, **options)


def error(y, expected):
    assert y.shape == expected.shape
    return float((y.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("size", [16, 64, 256])
def test_rotation_is_the_one_in_comfyui_files(size):
    from comfy_kitchen.tensor.int8_utils import _build_hadamard

    assert torch.equal(hadamard(size), _build_hadamard(size, device="cpu", dtype=torch.float32))


@backends
@pytest.mark.parametrize("scheme", ["int8_convrot", "int8_row", "int8_tensor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_close_to_float(backend, scheme, dtype):
    if (backend, dtype, DEVICE) == ("tc", torch.bfloat16, "cpu"):
        pytest.skip("Triton's interpreter gets bfloat16 wrong")
    linear, layer = pair(dtype=dtype, backend=backend, scheme=scheme)
    for x in (values(2, 37, 256, dtype=dtype), values(256, dtype=dtype), values(256, 40, dtype=dtype).T):
        y = layer(x)
        assert y.dtype == dtype and 1e-3 < error(y, linear(x)) < 0.02
    assert layer(values(2, 0, 256, dtype=dtype)).shape == (2, 0, 128)
    assert torch.equal(layer(values(40, 256, dtype=dtype) * 0), linear.bias.expand(40, -1))


@backends
def test_the_backend_asked_for_runs_and_the_layer_knows_its_kernels(backend):
    _, layer = pair(backend=backend)
    route = layer.runner.warm_up(torch.device(DEVICE), HALF)
    assert (route.backend, route.warnings) == (backend, ()) and not layer.runner.kernels
    layer(values(4096 if DEVICE == "cuda" else 40, 256))
    assert layer.runner.kernels == set(route.kernels)
    assert any(name.startswith("gemm_") for name in route.kernels) == (backend != "dequant")


@backends
@pytest.mark.parametrize("tokens", [3, 40])
def test_large_float16_inputs_stay_finite(backend, tokens):
    linear, layer = pair(k=1024, dtype=torch.float16, backend=backend)
    layer.scale.mul_(0.2)
    linear.weight.mul_(0.2)
    x = (values(tokens, 1024, dtype=torch.float32) * 3e4).clamp(-6e4, 6e4).half()
    assert error(layer(x), linear(x)) < 0.02
    layer.register_buffer("input_gain", torch.full((1024,), 4.0, device=DEVICE))
    layer.scale.div_(4)
    assert error(layer(x), linear(x)) < 0.02


def calls_made(function):
    """The names of the pack's Python functions that `function` enters."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("comfyui_w8a8"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.usefixtures("tc_device")
def test_a_warm_layer_decides_and_prepares_nothing_until_its_factors_change():
    _, layer = pair()
    for name, factor in (("down", values(5, 256) / 16), ("up", values(128, 5))):
        layer.register_buffer(name, factor)
    x, slow = values(40, 256), {"select", "plan_call", "configs", "stacked", "_align", "_rotate"}
    for _ in range(2):
        layer.side = LowRank(values(4, 256), values(128, 4))
        assert {"stacked", "_align", "_rotate"} <= set(calls_made(lambda: layer(x, "silu")))
        assert not slow & set(calls_made(lambda: layer(x, "silu")))


def test_a_correction_that_is_loaded_in_place_takes_effect():
    _, layer = pair(dtype=torch.float32)
    for name, factor in (("down", values(5, 256)), ("up", values(128, 5))):
        layer.register_buffer(name, factor)
    x, state = values(20, 256, dtype=torch.float32), layer.state_dict()
    before = layer(x)
    layer.load_state_dict(state | {"up": state["up"] * 0})
    assert error(before - layer(x), LowRank(state["down"], values(128, 5))(x)) < 0.01


@pytest.mark.usefixtures("tc_device")
def test_a_call_with_another_rank_or_sink_gets_a_plan_of_its_own(monkeypatch):
    _, layer = pair()
    x, y, planned = values(40, 256), values(40, 128), []
    monkeypatch.setattr(eager, "plan_call", lambda *args: planned.append(args[2][3:]) or plan_call(*args))
    low, high = (LowRank(values(rank, 256), values(128, rank)) for rank in (16, 32))
    calls = [(low, None), (high, None), (low, Sink(y[0])), (low, Sink(residual=y)), (low, Sink(y[0].float()))]
    for side, sink in calls * 2:
        layer.runner.run(Feed(x), layer.quant_weight, None, side, sink)
    assert planned == [
        (16, None, None),
        (32, None, None),
        (16, HALF, None),
        (16, None, HALF),
        (16, torch.float32, None),
    ]


def test_factors_of_another_layer_are_refused():
    _, layer = pair()
    layer.side = LowRank(values(4, 128), values(128, 4))
    with pytest.raises(ValueError, match=r"is \[128, 256\], but its LoRA is"):
        layer(values(20, 256))


def test_odd_widths():
    linear, layer = pair(k=131, n=77)
    assert error(layer(values(50, 131)), linear(values(50, 131))) < 0.02


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_input_act(act):
    linear, layer = pair()
    x = 3 * values(2, 20, 512 if ACTIVATIONS[act].gated else 256)
    assert error(layer(x, input_act=act), linear(ACTIVATIONS[act].reference(x.float()).to(HALF))) < 0.02


@pytest.mark.parametrize("situ", ["fused", "separate", "off"])
def test_every_situ_mode_computes_situ(situ):
    linear, layer = pair(situ=situ)
    x = 8 * values(2, 20, 512)
    hidden, gate = x.float().chunk(2, -1)
    expected = linear((4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (hidden / 25).tanh()).to(HALF))
    assert error(layer(x, input_act="situ"), expected) < 0.02


@pytest.mark.parametrize(
    ("width", "act", "dtype", "message"),
    [
        (513, "situ", HALF, "odd width: 513"),
        (256, "relu6", HALF, "Unknown input_act 'relu6'"),
        (256, "swiglu", HALF, "takes 256 features, but its input has 128"),
        (256, None, torch.float64, "not torch.float64"),
    ],
)
def test_bad_input(width, act, dtype, message):
    with pytest.raises(ValueError, match=message):
        pair()[1](values(3, width, dtype=dtype), input_act=act)


@backends
@pytest.mark.parametrize("batch", [1, 2])
def test_feed_and_sink_match_the_unfused_block(backend, batch):
    linear, layer = pair(backend=backend)
    x, residual, frame = values(batch, 40, 256), values(batch, 40, 128), values(batch, 64, 144)
    scale, shift, gate = values(batch, 1, 640).split([256, 256, 128], -1)
    side = LowRank(values(5, 256) / 16, values(128, 5))
    inner = functional.layer_norm(x.float(), (256,), eps=1e-6) * (1 + scale) + shift
    expected = residual + gate * (linear(inner.to(HALF)) + side(inner))
    before, out = frame.clone(), frame[:, 24:, 16:]
    feed = Feed(x, norm="layer", scale=scale, shift=shift, offset=1.0)
    assert layer.runner.run(feed, layer.quant_weight, layer.bias, side, Sink(gate, residual, out)) is out
    assert error(out, expected) < 0.02
    assert torch.equal(frame[:, :24], before[:, :24]) and torch.equal(frame[..., :16], before[..., :16])


@pytest.mark.usefixtures("tc_device")
@pytest.mark.parametrize("act", [None, "gelu_tanh"])
def test_a_faint_side_branch_keeps_its_effect(act):
    _, layer = pair(k=1024, n=512, dtype=torch.float16)
    x, side = values(64, 1024, dtype=torch.float16), LowRank(values(8, 1024) / 32, values(512, 8) * 0.002 / 8**0.5)
    without = layer(x, act).float()
    layer.side = side
    effect, exact = layer(x, act) - without, side(Feed(x, act).dense().float())
    assert float((effect * exact).sum() / exact.square().sum()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("backend", ["int_mm", "dequant"])
def test_chunks_do_not_change_the_result(backend, monkeypatch):
    _, layer = pair(dtype=torch.float32, backend=backend)
    x = values(100, 256, dtype=torch.float32)
    whole = layer(x)
    monkeypatch.setattr(memory, "CHUNK_ELEMENTS", 1)
    assert error(layer(x), whole) < 1e-3


def test_one_copy_of_the_weight_that_survives_casts_copies_and_saving():
    _, layer = pair(dtype=torch.float32)
    assert sum(tensor.nbytes for tensor in layer.buffers()) == 128 * 256 + 128 * 4
    x, scale = values(20, 256), layer.scale.clone()
    assert torch.equal(layer.to(HALF).scale, scale) and layer.weight.dtype == layer.bias.dtype == HALF
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    other = QuantLinear.from_linear(nn.Linear(256, 128, device=DEVICE, dtype=HALF))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(x), layer(x)) and torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_weight_can_be_read_but_not_written():
    linear, layer = pair()
    assert error(functional.linear(values(4, 256), layer.weight, layer.bias), linear(values(4, 256))) < 0.02
    for edit in (
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.add_(1),
        lambda weight: weight.detach().zero_(),
        lambda weight: weight.__setitem__(0, 5),
        lambda weight: setattr(weight, "data", linear.weight),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            edit(layer.weight)


def test_ordinary_module_habits():
    linear, layer = pair(backend="dequant")
    x = values(2, 20, 256, dtype=torch.float32)
    expected = linear.float()(x)
    assert error(layer.type(torch.float32).to(DEVICE).requires_grad_(True)(x), expected) < 0.02
    assert error(layer(x.requires_grad_()).relu_().detach(), expected.relu()) < 0.02
    assert layer.to("meta")(x.to("meta")).shape == (2, 20, 128)


def test_modulation_that_would_broadcast_over_the_batch_is_refused():
    with pytest.raises(ValueError, match="expanded to all 10 tokens"):
        Feed(values(2, 5, 64), scale=values(1, 5, 64))


def test_autocast_gives_the_autocast_dtype():
    linear, layer = pair(dtype=torch.float32)
    x = values(40, 256, dtype=torch.float32)
    with torch.autocast(DEVICE, HALF):
        assert layer(x).dtype == HALF and error(layer(x), linear(x)) < 0.02


@backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_side_branch_is_right_under_an_autocast_of_another_dtype(backend, dtype):
    linear, layer = pair(dtype=dtype, backend=backend)
    x, side = values(40, 256, dtype=dtype), LowRank(values(4, 256) / 16, values(128, 4))
    with torch.autocast(DEVICE, torch.bfloat16):  # a host's layer leaves its input as it is
        y = layer.runner(x, layer.quant_weight, layer.bias, side=side)
    assert y.dtype == dtype and error(y, linear(x) + side(x)) < 0.02


def test_gradients_pass_through():
    x = values(20, 512, dtype=torch.float32).requires_grad_()
    linear, layer = pair(dtype=torch.float32)
    (expected,) = torch.autograd.grad(linear(ACTIVATIONS["swiglu"].reference(x)).square().sum(), x)
    assert error(torch.autograd.grad(layer(x, "swiglu").square().sum(), x)[0], expected) < 0.03


def test_compiles_as_one_graph():
    _, layer = pair()
    layer.side = LowRank(values(4, 256), values(128, 4))
    x = values(2, 20, 512)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, "situ"), layer(x, "situ"))


def test_opcheck():
    _, layer = pair()
    x, weight = values(2, 20, 512), layer.quant_weight
    tensors = [getattr(weight, name) for name in TENSOR_FIELDS]
    torch.library.opcheck(
        linear_op, (x, tensors, layer.bias, None, None, weight.format.to_json(), "auto", "fused", "situ")
    )
    torch.library.opcheck(library.situ, (x,))
    torch.library.opcheck(library.act_quant, (x, 256, "swiglu"))
    operands = (*library.act_quant(x, 256, "swiglu"), weight.codes, weight.scale, layer.bias, HALF)
    torch.library.opcheck(library.gemm_dense, operands)
    assert error(library.gemm_dense(*operands), layer(x, "swiglu").flatten(0, 1)) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_new_token_counts_compile_and_search_nothing(dtype, monkeypatch):
    import triton

    from comfyui_w8a8.kernels.runtime import nvrtc
    from comfyui_w8a8.ops import search

    _, layer = pair(k=1024, n=2048, dtype=dtype)
    for tokens in (*range(1, 18), 100, 600, 2000):
        layer(values(tokens, 1024, dtype=dtype))
    for module, name in ((nvrtc, "compile_cubin"), (search, "_search"), (triton.JITFunction, "run")):
        monkeypatch.setattr(module, name, lambda *args, name=name, **kwargs: pytest.fail(f"{name} was called"))
    for tokens in range(3, 5000, 97):
        assert layer(values(tokens, 1024, dtype=dtype)).isfinite().all()


@pytest.mark.gpu
def test_other_threads_streams_and_graphs():
    from concurrent.futures import ThreadPoolExecutor

    _, layer = pair()
    x = values(300, 256)
    expected = layer(x)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(layer, x).result(), expected)
    graph, buffer = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        y = layer(buffer)
    buffer.copy_(x)
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.gpu
def test_a_first_call_during_capture_is_right_and_is_checked_afterwards(monkeypatch):
    linear, layer = pair()
    x, side, graph = values(300, 256), LowRank(values(4, 256) / 16, values(128, 4)), torch.cuda.CUDAGraph()
    expected = linear(functional.silu(x)) + side(functional.silu(x))
    kernels.forget_choices(monkeypatch)
    layer.side = side
    with torch.cuda.graph(graph):
        y = layer(x, "silu")
    assert not select._verdicts
    assert error(layer(x, "silu"), expected) < 0.02 and select._verdicts
    graph.replay()
    assert error(y, expected) < 0.02
