"""Packing, rounding and the ops of the weight-only formats."""

from dataclasses import replace

import pytest
import torch

from comfyui_w8a8 import QuantLinear, quantize_model
from comfyui_w8a8.kernels.weight_only.packing import pack, unpack
from comfyui_w8a8.ops.library import weight_only as ops
from comfyui_w8a8.ops.schemes import dequantize, quantize
from comfyui_w8a8.ops.schemes.weight_only import minifloat_values, mismatch
from support import lowbit

CPU = torch.device("cpu")


def arguments(weight):
    fmt = weight.format
    return weight.codes, weight.scale, weight.zero, weight.meta, fmt.scheme, fmt.in_features, fmt.group


@pytest.mark.parametrize("width", [1, 128, 200, 1024])
@pytest.mark.parametrize("bits", [4, 5, 6])
def test_unpack_undoes_pack(bits, width):
    codes = torch.randint(1 << bits, (5, width), dtype=torch.uint8)
    assert torch.equal(unpack(pack(codes, bits), bits, width), codes)


def test_the_packed_bytes_are_those_that_saved_files_hold():
    codes = torch.zeros(1, 128, dtype=torch.uint8)
    codes[0, 8:16] = torch.tensor([0x21, 0x12, 3, 4, 5, 6, 7, 0x38])
    packed = pack(codes, 6)[0]
    assert packed[4:8].tolist() == [0x31, 0x75, 0x42, 0x86]
    assert (packed[64 + 1], packed[80 + 1]) == (0b10000001, 0b10000010)
    assert packed.count_nonzero() == 6


def test_the_small_floats_have_the_standard_values():
    e2m2 = [0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7]
    assert minifloat_values(5, CPU).tolist() == e2m2 + [-value for value in e2m2]
    assert minifloat_values(6, CPU)[[1, 3, 4, 12, 31, 63]].tolist() == [1 / 16, 3 / 16, 0.25, 1, 28, -28]


@pytest.mark.parametrize(
    ("name", "bits", "decibels"),
    [
        ("int8", 8.03, 39),
        ("int8:64", 8.25, 44),
        ("fp6", 6.03, 25),
        ("fp5", 5.03, 24),
        ("int4:32", 4.75, 21.5),
        ("int4", 4.19, 19.2),
        ("int4:256", 4.09, 17.5),
        ("int8_2:4", 5.03, 42),
        ("int4_2:4", 3.13, 20.5),
    ],
)
def test_size_and_error(name, bits, decibels):
    w, weight = lowbit.float_weight(name, 64, 1024), lowbit.weight(name, 64, 1024)
    assert weight.nbytes * 8 / w.numel() == pytest.approx(bits, abs=0.006)
    assert decibels < 20 * (w.norm() / (dequantize(weight) - w).norm()).log10() < decibels + 2


@pytest.mark.parametrize("name", [name for name in lowbit.FORMATS if name != "int8_tensor"])
def test_zeros_stay_zero_and_odd_rows_stay_close(name):
    w = lowbit.float_weight(name, 6, 328)
    w[0], w[1], w[2], w[3], w[4] = 0, w[1].abs(), -w[2].abs(), w[3] * 1e-12, w[4] * 1e12
    w[5, :40] = 0
    weight = quantize(w, lowbit.format_of(name, 6, 328))
    result = dequantize(weight)
    assert mismatch(weight) is None
    assert not result[w == 0].any()
    assert ((result - w).abs().amax(1) <= 0.16 * w.abs().amax(1)).all()


@pytest.mark.parametrize("name", lowbit.MAIN)
def test_ops(name, kernel_device):
    weight = lowbit.weight(name, 32, 256, kernel_device)
    eye, bias = torch.eye(256, dtype=torch.float16, device=kernel_device), torch.ones(32, device=kernel_device).half()
    w = ops.dequantize_weight(*arguments(weight), torch.float16)
    assert torch.equal(w, dequantize(weight, torch.float16))
    assert torch.equal(ops.weight_only(eye[100:160], *arguments(weight), None), w.T[100:160])
    torch.library.opcheck(ops.dequantize_weight, (*arguments(weight), torch.float16))
    torch.library.opcheck(ops.weight_only, (eye[:6].view(2, 3, 256), *arguments(weight), bias))


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_packing_ops(bits, kernel_device):
    codes = torch.randint(1 << bits, (3, 200), dtype=torch.uint8, device=kernel_device)
    assert torch.equal(ops.unpack(ops.pack(codes, bits), bits, 200), codes)
    torch.library.opcheck(ops.pack, (codes, bits))
    torch.library.opcheck(ops.unpack, (ops.pack(codes, bits), bits, 200))


def test_tensors_that_do_not_fit_are_refused():
    weight = lowbit.weight("int4", 32, 256)
    for broken, message in (
        (replace(weight, codes=weight.codes[:, 1:]), "codes should be"),
        (replace(weight, scale=weight.scale.half()), "scale should be"),
        (replace(weight, zero=None), "zero should be"),
        (replace(weight, format=replace(weight.format, group=48)), "groups of 48"),
        (replace(weight, format=replace(weight.format, scheme="int3")), "Unknown weight-only scheme"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.dequantize_weight(*arguments(broken), torch.float16)
    with pytest.raises(ValueError, match="not 3"):
        ops.pack(weight.codes, 3)
    with pytest.raises(ValueError, match="rows of 192"):
        ops.unpack(weight.codes, 6, 256)


def test_the_group_size_comes_from_the_override_then_the_option():
    def groups(**options):
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 128) for _ in range(4)))
        quantize_model(model, scheme="int4_weight", **options)
        return [layer.quant_weight.format.group for layer in model]

    overrides = "1 = INT4_weight : 32\n2 = int8_weight\n3 = fp6_weight"
    assert groups(overrides=overrides) == [128, 32, 0, 0]
    assert groups(overrides=overrides, group_size=64) == [64, 32, 64, 0]
    assert groups(overrides="0 = int4_weight:channel") == [0, 128, 128, 128]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 48}, "Unknown group_size: 48. Use one of: auto, 32"),
        ({"overrides": "* = int4_weight:"}, "Unknown group size in overrides"),
        ({"overrides": "* = fp6_weight:64"}, "only int4_weight and int8_weight take a group size"),
        ({"scheme": "fp5_weight", "backend": "sparse"}, "cannot run scheme"),
    ],
)
def test_meaningless_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        QuantLinear.from_linear(torch.nn.Linear(128, 128), **options)
