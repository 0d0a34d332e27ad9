import pytest
import torch
from torch import nn

from comfyui_w8a8 import QuantLinear, calibrate, quantize_model
from comfyui_w8a8.ops.calibration.rounding import round_compensated
from comfyui_w8a8.ops.schemes import SCHEMES, decode
from comfyui_w8a8.ops.sparsity import is_two_four, magnitude_mask
from support.calibration import Stack, calibrated, inputs, snr

SPARSE = {"backend": "sparse", "sparse_min_k": 0}


def converted(gains=(1, 1, 1), **options):
    model = Stack(gains)
    return model, quantize_model(model, **options)


def pruned_names(report):
    return [layer.name for layer in report.layers if layer.sparse]


@pytest.fixture(scope="module")
def stats():
    return calibrated(Stack())


def test_magnitude_pruning_warns_with_the_error_that_it_made():
    model, report = converted(**SPARSE)
    errors = []
    for block, original in zip(model.blocks, Stack().blocks, strict=True):
        weight, fmt = original.fc.weight, block.fc.quant_weight.format
        assert (fmt.scheme, fmt.rotation, fmt.sparse) == ("int8_row", 0, True)
        assert torch.allclose(block.fc.weight, weight * magnitude_mask(weight), atol=float(weight.abs().max()) / 250)
        errors.append(float((block.fc.weight - weight).norm() / weight.norm()))
    (warning,) = (warning for warning in report.warnings if "Pruned" in warning)
    assert "3 layers by magnitude" in warning
    assert f"will suffer. Measured weight error: {sorted(errors)[1]:.0%}" in warning


def test_a_single_layer_warns_too(caplog):
    QuantLinear.from_linear(nn.Linear(640, 32), backend="sparse")
    assert "Pruned 1 layer by magnitude" in caplog.text


@pytest.mark.parametrize("with_calibration", [False, True])
def test_weights_that_are_already_two_four_are_kept_exactly(with_calibration):
    model = Stack()
    for block in model.blocks:
        codes = (block.fc.weight * 300).round().clamp(-127, 127)
        codes[:, 0] = 127
        block.fc.weight.copy_(codes * magnitude_mask(codes) / 512)
    weights = [block.fc.weight for block in model.blocks]
    report = quantize_model(model, calibration=calibrated(model) if with_calibration else None, **SPARSE)
    assert len(pruned_names(report)) == 3
    assert all(torch.equal(block.fc.weight, weight) for block, weight in zip(model.blocks, weights, strict=True))
    assert "Already 2:4, so nothing was pruned: 3 layers." in str(report)
    assert "Pruned" not in str(report)


def test_layers_that_are_not_pruned_run_as_under_auto_and_say_why():
    layers = {"fits": (640, 128), "narrow": (512, 128), "ragged": (704, 128), "img_mod": (640, 128)}
    model = nn.ModuleList([nn.ModuleDict({name: nn.Linear(*shape) for name, shape in layers.items()})])
    fits, *others = quantize_model(model, backend="sparse").layers
    assert fits.sparse
    for record, reason in zip(others, ("sparse_min_k (640)", "multiples of 128", "modulation"), strict=True):
        assert (record.sparse, record.scheme) == (False, "int8_convrot")
        assert reason in record.reason
        assert model.get_submodule(record.name).runner.backend == "auto"
    assert "no layer can be pruned" in str(converted(backend="sparse")[1])


@pytest.mark.parametrize(("fraction", "blocks"), [(0, []), (0.2, [2]), (0.6, [1, 2, 3]), (1, [0, 1, 2, 3, 4])])
def test_without_a_calibration_the_fraction_starts_in_the_middle(fraction, blocks):
    _, report = converted((1,) * 5, sparse_fraction=fraction, **SPARSE)
    assert pruned_names(report) == [f"blocks.{block}.fc" for block in blocks]


def test_with_a_calibration_the_least_sensitive_layers_go_first():
    gains = (0.1, 1, 3, 0.2)
    _, report = converted(gains, calibration=calibrated(Stack(gains)), sparse_fraction=0.5, **SPARSE)
    assert pruned_names(report) == ["blocks.0.fc", "blocks.3.fc"]


def test_second_order_pruning_and_then_the_correction_each_gain(stats):
    plain, _ = converted(**SPARSE)
    updated, _ = converted(calibration=stats, sparse_rank=0, **SPARSE)
    corrected, report = converted(calibration=stats, sparse_rank=8, **SPARSE)
    results = [snr(model, Stack()) for model in (plain, updated, corrected)]
    assert results[1] > results[0] + 6
    assert results[2] > results[1] + 1.5
    weight = corrected.blocks[0].fc.quant_weight
    assert is_two_four(decode(weight))
    assert (weight.down.shape, weight.up.shape) == ((8, 128), (128, 8))
    assert updated.blocks[0].fc.quant_weight.down is None
    x = nn.functional.normalize(inputs(512, seed=7))
    exact = Stack().blocks[0].fc(x)
    true_error = float((corrected.blocks[0].fc(x) - exact).norm() / exact.norm())
    assert report.losses[0].error == pytest.approx(true_error, rel=0.1)


@pytest.mark.parametrize("scheme", ["int8_tensor", "int8_weight", "int4_weight"])
def test_other_schemes_are_pruned_with_the_calibration_too(stats, scheme):
    plain, _ = converted(scheme=scheme, **SPARSE)
    better, report = converted(scheme=scheme, calibration=stats, **SPARSE)
    assert {(layer.scheme, layer.sparse) for layer in report.layers} == {(scheme, True)}
    assert snr(better, Stack()) > snr(plain, Stack()) + 6


def test_the_correction_never_makes_a_layer_larger_than_dense_int8(stats):
    assert converted(calibration=stats, sparse_rank=128, **SPARSE)[1].bytes_after <= converted()[1].bytes_after


@pytest.mark.parametrize("scheme", sorted(set(SCHEMES) - {"fp8_static", "fp6_weight", "fp5_weight"}))
def test_compensated_rounding_changes_only_the_codes_and_gains(stats, scheme):
    nearest, _ = converted(scheme=scheme, backend="dequant")
    compensated, report = converted(scheme=scheme, backend="dequant", calibration=stats)
    assert snr(compensated, Stack()) > snr(nearest, Stack()) + 4
    before, after = nearest.blocks[0].fc.quant_weight, compensated.blocks[0].fc.quant_weight
    assert (after.format, after.nbytes, after.codes.dtype) == (before.format, before.nbytes, before.codes.dtype)
    assert torch.equal(after.scale, before.scale)
    assert "error compensation: 3 layers" in str(report)


def test_rounding_in_waves_is_as_good_as_column_by_column():
    x = inputs(2048, width=768)
    h = x.T @ x + torch.eye(768) * 0.05
    weight = torch.randn(32, 768, generator=torch.Generator().manual_seed(0)) * 20
    # The textbook recurrence, on the Cholesky factor of the inverse.
    factor, w = torch.linalg.cholesky(torch.linalg.inv(h.double()), upper=True), weight.double()
    for column in range(768):
        error = (w[:, column] - w[:, column].round()) / factor[column, column]
        w[:, column:] -= error[:, None] * factor[column, column:]
    in_waves = round_compensated(weight, h, lambda values, columns: values.round())
    assert ((in_waves - weight) @ x.T).norm() < 1.03 * ((w.float() - weight) @ x.T).norm()


@pytest.mark.parametrize("options", [{}, SPARSE])
@pytest.mark.parametrize("x", [torch.zeros(40, 128), torch.ones(1, 128), torch.eye(128)[:3] * 1e30])
def test_a_degenerate_calibration_still_gives_a_usable_model(x, options):
    model = Stack()
    quantize_model(model, calibration=calibrate(model, lambda: model(x)), **options)
    assert snr(model, Stack()) > (5 if options else 35)


def test_a_layer_that_the_calibration_missed_is_reported_and_not_pruned():
    model = Stack()
    stats = calibrate(model, lambda: model.blocks[0].fc(inputs(256)))
    report = quantize_model(model, calibration=stats, **SPARSE)
    assert pruned_names(report) == ["blocks.0.fc"]
    assert "never reached 2 layers, such as blocks.1.fc" in str(report)


def test_fp8_static_takes_its_input_scale_from_the_calibration(stats):
    model, _ = converted(scheme="fp8_static", calibration=stats)
    assert float(model.blocks[0].fc.input_scale) == pytest.approx(2 * float(inputs(2048).abs().max()) / 448)
    with pytest.raises(ValueError, match=r"'blocks\.0\.fc': fp8_static needs an input scale"):
        converted(scheme="fp8_static")


@pytest.mark.parametrize(("options", "target"), [({}, 44), ({}, 55), (SPARSE, 30), (SPARSE, 44)])
def test_a_quality_target_is_met_by_moving_the_sensitive_layers(options, target):
    gains = (0.02, 1, 0.02, 0.3, 0.02)
    stats = calibrated(Stack(gains))
    assert snr(converted(gains, calibration=stats, **options)[0], Stack(gains)) < target + 1.5
    model, report = converted(gains, calibration=stats, quality_target=target, **options)
    assert snr(model, Stack(gains)) > target - 0.5
    moved = [layer.name for layer in report.layers if "quality_target" in layer.reason]
    assert "blocks.1.fc" in moved
    assert len(moved) < len(gains)


def test_a_quality_target_respects_overrides_and_says_when_they_are_in_its_way(stats):
    _, report = converted(calibration=stats, quality_target=70, overrides="blocks.1.* = int8_row")
    assert [layer.scheme for layer in report.layers] == ["float", "int8_row", "float"]
    assert "quality_target of 70 dB is not met" in str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, SPARSE])
def test_the_gpu_converts_as_well_as_the_cpu(stats, options, dtype):
    reference, model = Stack().to("cuda", dtype), Stack().to("cuda", dtype)
    quantize_model(model, calibration=calibrated(model), **options)
    on_cpu = snr(converted(calibration=stats, **options)[0], Stack())
    assert snr(model, reference) > on_cpu - (0.3 if options else 2)
