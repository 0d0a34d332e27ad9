"""The bytes that the CUDA launchers hand to the driver, read back by field name. No GPU is needed."""

import ctypes
from dataclasses import replace

import pytest
import torch

from comfyui_w8a8.kernels.gemm import gemm_mma
from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.table import Gemm
from comfyui_w8a8.kernels.quantize.prologue import Prologue
from comfyui_w8a8.kernels.runtime import driver
from comfyui_w8a8.kernels.runtime.params import Params
from comfyui_w8a8.kernels.weight_only.packing import Layout
from comfyui_w8a8.ops import select
from comfyui_w8a8.ops.runner import Runner
from comfyui_w8a8.ops.schemes import plan_format
from comfyui_w8a8.ops.weights import QuantWeight
from support.kernels import CARDS, Row, pretend

M, N, K = 300, 544, 640


@pytest.fixture
def launched(monkeypatch):
    """The fields of each launch, with its `blocks`. A tensor map reads as the numbers that it was made from."""
    launches, maps = [], {b"": None}

    def tensor_map(index, *description):
        maps[name := f"map {len(maps)}".encode()] = description
        return name

    class Recorder:
        def __init__(self, *arguments, **options):
            pass

        def resident_clusters(self, cluster):
            return 66

        def bind(self, blocks, params):
            def start(*fields):
                unpacked = params.unpack(params.pack(*fields)).items()
                read = {name: maps[v.rstrip(b"\0")] if isinstance(v, bytes) else v for name, v in unpacked}
                launches.append(read | {"blocks": blocks})

            return start

    pretend(monkeypatch, CARDS["sm_90"])
    for name, value in {"Function": Recorder, "tensor_map": tensor_map, "precompile": lambda *_: None}.items():
        monkeypatch.setattr(driver, name, value)
    return launches


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def codes(*shape):
    return torch.zeros(shape, dtype=torch.int8)


def at(**tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def test_a_struct_is_laid_out_as_c_does():
    params = Params(("int", "a"), ("const u8*", "b"), ("float", "c"), ("TensorMap", "d"), ("int", "e"))
    packed = params.pack(1, 2, 0.0, b"\3", 4)
    assert [(index, byte) for index, byte in enumerate(packed) if byte] == [(0, 1), (8, 2), (64, 3), (192, 4)]
    assert len(packed) == 256 and "int a; const u8* b; float c; TensorMap d; int e;" in params.text


@pytest.mark.parametrize("name", ["gemm_hopper", "block_gemm_hopper", "gemm_mma", "sparse_hopper", "sparse_mma"])
def test_gemms(launched, name):
    sparse, options = name.startswith("sparse"), {"block": 128} if name.startswith("block") else {}
    a, b, meta = codes(M, K), codes(N, K // 2 if sparse else K), [codes(N, K // 8)] * sparse
    a_scale, b_scale, out = torch.ones(M), torch.ones(N), half(M, N + 24)[:, 8:-16]
    bias, t, up, gate, residual = epilogue = Epilogue(
        half(N), half(M, 48), half(N, 48), half(3, N + 8)[:, 8:], half(M, N + 16)[:, :N]
    )
    config = (gemm_mma.TILES[0], 1) if name == "gemm_mma" else None
    Row(name)(a, a_scale, b, b_scale, epilogue, out, *meta, config=config, **options)
    Row(name)(a, a_scale, b, b_scale[:1], Epilogue(), out, *meta, config=config, **options)
    whole, plain = launched
    expected = at(a_scale=a_scale, b_scale=b_scale, bias=bias, gate=gate, residual=residual, out=out)
    expected |= {"gate_stride": N + 8, "residual_stride": N + 16, "out_stride": N + 24, "tokens_per_gate": 100}
    expected |= {"m": M, "n": N, "k": K, "rank": 48, "b_scale_stride": 1}
    assert {field: whole[field] for field in expected} == expected
    assert not any(plain[field] for field in ("bias", "gate", "residual", "t", "up", "rank", "b_scale_stride"))

    operands = at(a=a, b=b, t=t, up=up) | (at(meta=meta[0]) if sparse else {})
    assert {field: whole[field] if name.endswith("mma") else whole[field][0] for field in operands} == operands
    if name == "sparse_hopper":
        assert whole["residual_map"][:4] == (residual.data_ptr(), 1, (2 * N, M), (2 * (N + 16),))
        assert whole["out_map"][:4] == (out.data_ptr(), 1, (2 * N, M), (2 * (N + 24),))
    elif name.endswith("hopper"):
        layouts = [whole[field][1:4] for field in ("a", "b", "t", "up")]
        assert layouts == [(1, (K, M), (K,)), (1, (K, N), (K,)), (2, (48, M), (96,)), (2, (48, N), (96,))]


def test_a_split_product_gets_a_workspace_and_one_block_for_each_job(launched):
    tile = gemm_mma.TILES[-1]
    Row("gemm_mma")(codes(M, K), torch.ones(M), codes(N, K), torch.ones(N), Epilogue(), half(M, N), config=(tile, 3))
    (fields,) = launched
    jobs = 3 * -(-M // tile.rows) * -(-N // tile.columns)
    assert (fields["splits"], fields["jobs"], fields["blocks"]) == (3, jobs, min(jobs, 132))
    assert fields["partials"] and fields["finished"] not in (0, fields["partials"])


def test_every_split_product_counts_its_finished_jobs_from_zero(launched, monkeypatch):
    tile, counters = gemm_mma.TILES[-1], []
    count = -(-M // tile.rows) * -(-N // tile.columns)

    def start(partials, finished, *_):
        live = (ctypes.c_int * count).from_address(finished)
        counters.append(list(live))
        live[:] = [3] * count  # as the kernel leaves them

    monkeypatch.setattr(driver.Function, "bind", lambda *_: start)
    launch = gemm_mma.build((tile, 3), Gemm(M, N, K, torch.float16), torch.device("cpu"))
    for _ in range(2):
        launch(codes(M, K), torch.ones(M), codes(N, K), torch.ones(N), Epilogue(), half(M, N))
    assert counters == [[0] * count] * 2


@pytest.mark.parametrize("name", ["gemm_hopper", "gemm_mma"])
def test_no_gemm_is_given_a_row_that_does_not_start_on_16_bytes(launched, name):
    residual, out = half(1, N).expand(M, N), half(M, N + 1)[:, 1:]
    Row(name)(codes(M, K), torch.ones(M), codes(N, K), torch.ones(N), Epilogue(half(N + 1)[1:], residual=residual), out)
    (fields,) = launched
    assert not (fields["bias"] | fields["out"]) & 15 and fields["residual_stride"] == fields["out_stride"] == N


def test_quantizer(launched):
    x, scale, shift = half(6, K + 8)[:, 8:], half(2, K + 16)[:, :K], half(3, K + 24)[:, :K]
    result = Row("quantize_cuda")(x, Prologue(None, "rms", 0.5, scale, shift, 2.0), None)
    head, static_scale = half(6, 96)[:, :64], torch.ones(())
    Row("quantize_cuda")(x, Prologue("silu", head=head), static_scale, codes=torch.float8_e4m3fn)
    modulated, joined = launched
    assert modulated == at(x=x, scale=scale, shift=shift, codes=result[0], scales=result[1]) | {
        **{"x_stride": K + 8, "scale_stride": K + 16, "shift_stride": K + 24, "head": 0, "head_stride": 0},
        **{"tokens": 6, "tokens_per_scale": 3, "tokens_per_shift": 2, "eps": 0.5, "offset": 2.0},
        **{"static_scale": 0, "blocks": 2},
    }
    assert joined.items() >= (at(head=head, static_scale=static_scale) | {"head_stride": 96}).items()


def test_lora_down(launched):
    a, a_scale, down = codes(M, K), torch.ones(M), half(48, K)
    t = Row("lora_down_cuda")(a, a_scale, down)
    assert launched == [at(a=a, a_scale=a_scale, down=down, t=t) | {"m": M, "k": K, "rank": 48, "blocks": 16}]


def test_qk_rope(launched):
    q, k, table = half(2, 9, 5, 64)[:, :7, :4], half(2, 8, 3, 64)[:, :7, :2], torch.zeros(1, 7, 1, 32, 2, 2)
    q_weight, k_weight, q_out = half(64), half(64), half(2, 4, 7, 64).transpose(1, 2)
    Row("qk_rope_cuda")((q, q_weight, 0.25, q_out), (k, k_weight, 0.5, k), table)
    steps = {"q": (2880, 320, 64), "q_out": (1792, 64, 448), "k": (1536, 192, 64), "k_out": (1536, 192, 64)}
    strides = {f"{x}_{axis}": steps[x][i] for x in steps for i, axis in enumerate(("item", "token", "head"))}
    rest = {"table_item": 0, "table_token": 128, "q_eps": 0.25, "k_eps": 0.5, "tokens": 7, "blocks": 28}
    addresses = at(q=q, k=k, q_weight=q_weight, k_weight=k_weight, q_out=q_out, k_out=k, table=table)
    assert launched == [addresses | strides | rest]


def test_weight_only(launched):
    layout, x, bias, rows = Layout(N, K, 4, 128), half(19, K + 8)[:, :K], half(N), half(100, K)
    packed, scale, zero = codes(N, K // 2), half(N, 5), codes(N, 5)
    out = Row("weight_only_cuda")(x, packed, scale, zero, None, bias, layout=layout)
    Row("dequantize_cuda")(rows, 7, packed, scale, zero, None, layout=layout)
    weight = at(codes=packed, scale=scale, zero=zero) | {"meta": 0, "per_channel": 1}
    product, decoding = launched
    assert product == weight | at(x=x, bias=bias, out=out) | {"x_stride": 2 * (K + 8), "m": 19, "n": N, "blocks": 34}
    sizes = {"first": 7, "rows": 100, "k": K, "row_bytes": K // 2, "e5m2": 0, "blocks": 170}
    assert decoding == weight | at(out=rows) | sizes


@pytest.mark.parametrize("arch", ["sm_90", "sm_89"])
def test_a_warm_plain_layer_sends_the_same_fields_by_its_shorter_way(launched, monkeypatch, arch):
    pretend(monkeypatch, CARDS[arch])
    monkeypatch.setattr(select, "_self_check", lambda *_: None)
    fmt, x, bias = plan_format("int8_convrot", N, K), half(3, 100, K), half(N)
    runner, weight = Runner("", fmt), QuantWeight(fmt, codes(N, K), torch.ones(N, 1))
    runner(x, weight, bias)
    with monkeypatch.context() as warm:
        warm.setattr(runner, "run", None)
        y = runner(x, weight, bias)
    first_quantizer, first_gemm, quantizer, gemm = launched
    a = gemm["a"] if arch == "sm_89" else gemm["a"][0]
    assert (a, gemm["a_scale"], gemm["out"]) == (quantizer["codes"], quantizer["scales"], y.data_ptr())
    assert quantizer["scales"] - quantizer["codes"] == M * K and y.shape == (3, 100, N)
    temporary = dict.fromkeys(("codes", "scales", "eps", "a", "a_scale", "out", "partials", "finished"))
    assert (quantizer | temporary, gemm | temporary) == (first_quantizer | temporary, first_gemm | temporary)

    # Tensors that it cannot take as they are go the long way.
    runner(half(3, 100, 2 * K)[..., :K], weight, bias)
    assert launched[-2]["x_stride"] == 2 * K
    runner(x, weight, wide := bias.float())
    assert launched[-1]["bias"] != wide.data_ptr()


@pytest.fixture
def warm(launched, monkeypatch):
    """A runner that has planned its shorter way, and the input, weight and bias of that call."""
    monkeypatch.setattr(select, "_self_check", lambda *_: None)
    fmt = plan_format("int8_convrot", N, K)
    runner, operands = Runner("", fmt), (half(M, K), QuantWeight(fmt, codes(N, K), torch.ones(N, 1)), half(N))
    runner(*operands)
    return runner, *operands


def test_the_shorter_way_reads_the_weight_and_bias_of_each_call(launched, warm, monkeypatch):
    runner, x, weight, _ = warm
    monkeypatch.setattr(runner, "run", None)
    other, bias = QuantWeight(weight.format, codes(N, K), torch.ones(())), half(N)
    runner(x, other, bias)
    gemm = launched[-1]
    assert gemm.items() >= (at(b_scale=other.scale, bias=bias) | {"b_scale_stride": 0}).items()
    assert gemm["b"][0] == other.codes.data_ptr()


def test_the_shorter_way_passes_on_no_address_that_is_off_16_bytes(launched, warm):
    runner, x, weight, bias = warm
    runner(half(M * K + 1)[1:].view(M, K), weight, bias)
    runner(x, replace(weight, codes=codes(N * K + 1)[1:].view(N, K)), bias)
    runner(x, weight, half(N + 1)[1:])
    assert [fields["x"] & 15 for fields in launched[::2]] == [0] * 4
    assert [(fields["b"][0] | fields["bias"]) & 15 for fields in launched[1::2]] == [0] * 4


@pytest.mark.parametrize(
    "fields", [{"input_gain": torch.ones(K)}, {"basis": torch.eye(16)}, {"down": half(16, K), "up": half(N, 16)}]
)
def test_the_shorter_way_is_not_taken_by_a_weight_with_more_than_codes_and_scales(warm, monkeypatch, fields):
    runner, x, weight, bias = warm
    monkeypatch.setattr(runner, "run", lambda *_: "the long way")
    assert runner(x, replace(weight, **fields), bias) == "the long way"
