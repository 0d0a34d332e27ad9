import copy
import re

import pytest
import torch
from torch import nn

from comfyui_w8a8 import calibrate, quantize_model
from comfyui_w8a8.ops.calibration.sensitivity import probe_groups
from comfyui_w8a8.ops.calibration.statistics import decode_rows
from support.calibration import Stack, calibrated, inputs


def hook_count(model):
    return sum(len(module._forward_pre_hooks) for module in model.modules())


def test_the_model_and_its_outputs_are_untouched():
    model, x = Stack(), inputs(64)
    expected, state, outputs = model(x), copy.deepcopy(model.state_dict()), []
    random_state = torch.get_rng_state()
    stats = calibrate(model, lambda: outputs.append(model(x)))
    assert torch.equal(outputs[0], expected)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert hook_count(model) == 0
    first = stats.layers["blocks.0.fc"]
    assert (first.tokens, first.calls, first.peak) == (64, 1, float(x.abs().max()))


def test_the_budget_holds_and_the_sample_covers_every_call_evenly():
    model = nn.Sequential(nn.Linear(128, 8))
    stats = calibrate(model, lambda: [model(torch.eye(128)[call].expand(500, -1)) for call in range(8)], memory_gb=1e-4)
    assert 0.9e5 < stats.nbytes <= 1e5
    rows = decode_rows(stats.layers["0"].samples[0])
    counts = rows.argmax(1).bincount()
    assert len(counts) == 8
    assert 0.7 < counts.min() / counts.float().mean() <= counts.max() / counts.float().mean() < 1.3


@pytest.mark.parametrize("width", [5, 24])
def test_rows_of_any_width_and_stride_are_kept_to_fp8_precision(width):
    model, x = nn.Sequential(nn.Linear(width, 8)), torch.randn(width, 30).T
    rows = decode_rows(calibrate(model, lambda: model(x)).layers["0"].samples[0])
    assert nn.functional.cosine_similarity(rows, x).min() > 0.998


def test_an_input_that_comes_at_every_step_does_not_make_pruning_look_free():
    model, text = Stack((1,), width=512), inputs(77, width=512)
    once = calibrate(model, lambda: model(text))
    often = calibrate(model, lambda: [model(x) for _ in range(20) for x in (text, text.clone())])
    layer = often.layers["blocks.0.fc"]
    assert (layer.rows, layer.tokens, layer.calls) == (77, 40 * 77, 40)
    options = {"backend": "sparse", "sparse_min_k": 0}
    reports = [quantize_model(copy.deepcopy(model), calibration=stats, **options) for stats in (once, often)]
    assert re.search("Measured output error a layer: [78]%", "\n".join(reports[0].warnings))
    assert reports[1].warnings == reports[0].warnings


def test_a_compiled_module_has_the_layer_names_of_the_plain_one():
    model = Stack()
    wrapped = torch.compile(model, backend="eager")
    stats = calibrate(wrapped, lambda: model(inputs(64)))
    assert len(quantize_model(model, calibration=stats).quantized) == 3


def test_an_expert_that_gets_no_tokens_can_be_chained():
    class Experts(Stack):
        def forward(self, x):
            return torch.cat([self.blocks[0].fc(x), self.blocks[1].fc(x[:0])])

    model = Experts()
    first = calibrate(model, lambda: model(inputs(64)))
    both = calibrate(model, lambda: model(inputs(64, seed=1)), earlier=first)
    assert [layer.rows for layer in both.layers.values()] == [128, 0, 0]


@pytest.mark.parametrize(
    "options", [{}, {"scheme": "fp8_static"}, {"backend": "sparse", "sparse_min_k": 0, "quality_target": 22}]
)
def test_torchs_default_dtype_and_device_change_nothing(options):
    expected, model, x = Stack(), Stack(), inputs(512)
    quantize_model(expected, calibration=calibrate(expected, lambda: expected(x)), **options)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            quantize_model(model, calibration=calibrate(model, lambda: model(x)), **options)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(model(x), expected(x))


def test_sensitivity_is_the_gain_from_a_layer_to_the_output():
    class TwoPaths(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False)

        def forward(self, x):
            x *= 2  # in place, as ComfyUI's blocks are
            return {"y": self.loud(x) + 0.1 * self.quiet(input=x)}

    model = TwoPaths()
    layers = calibrate(model, lambda: model(torch.randn(256, 128))).layers
    assert layers["loud"].sensitivity == pytest.approx(0.99, rel=0.1)
    assert layers["quiet"].sensitivity == pytest.approx(0.0099, rel=0.1)


def test_the_summary_names_the_most_sensitive_layers():
    assert "Most sensitive: blocks.1.fc, blocks.2.fc, blocks.0.fc." in str(calibrated(Stack((0.1, 1, 0.3))))


def test_probes_group_neighbours_of_one_kind():
    names = [f"blocks.{block}.mlp.{part}" for block in range(6) for part in (0, 2)]
    assert probe_groups(names, 12) == [[name] for name in names[::2] + names[1::2]]
    assert probe_groups(names, 4) == [names[0:6:2], names[6::2], names[1:6:2], names[7::2]]
    assert probe_groups(names, 1) == [names[::2], names[1::2]]


def test_a_model_that_does_not_repeat_gets_no_sensitivity_and_no_quality_target():
    model = nn.Sequential(Stack(), nn.Dropout(0.5)).train()
    stats = calibrate(model, lambda: model(inputs(32)))
    assert not stats.has_sensitivity
    with pytest.raises(ValueError, match="no dropout"):
        quantize_model(model, calibration=stats, quality_target=40)
    report = quantize_model(model, calibration=stats, backend="sparse", sparse_min_k=0, sparse_fraction=0.3)
    assert any("measured no sensitivity" in warning for warning in report.warnings)


def test_adding_to_an_earlier_calibration_leaves_it_as_it_was():
    model = Stack()
    first = calibrate(model, lambda: model(inputs(40)))
    both = calibrate(model, lambda: model(3 * inputs(60)), earlier=first, probes=0)
    before, after = first.layers["blocks.0.fc"], both.layers["blocks.0.fc"]
    assert (before.rows, after.rows, after.calls) == (40, 100, 2)
    assert after.peak > 2 * before.peak
    assert after.sensitivity == before.sensitivity


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Stack(gains=(1, 1, 1, 1)), r"different model \(Stack\).*no layer 'blocks.3.fc'"),
        (lambda: Stack(width=256), r"'blocks.0.fc' is 128x128, not 256x256"),
        (lambda: Stack(seed=1), r"'blocks.0.fc' has other weights"),
    ],
)
def test_another_models_statistics_are_refused_by_name(other, message):
    stats, model = calibrated(Stack()), other()
    with pytest.raises(ValueError, match=message):
        quantize_model(model, calibration=stats)
    assert all(type(block.fc) is nn.Linear for block in model.blocks)
    with pytest.raises(ValueError, match=message):
        calibrate(model, lambda: None, earlier=stats)


def test_a_lora_or_another_dtype_is_the_same_model():
    stats, model = calibrated(Stack()), Stack().bfloat16()
    for block in model.blocks:
        block.fc.weight += 0.3 * block.fc.weight.std() * torch.randn_like(block.fc.weight)
    assert len(quantize_model(model, calibration=stats).quantized) == 3


def test_cancelling_leaves_no_hooks():
    def cancel(groups):
        yield groups[0]
        raise KeyboardInterrupt

    model = Stack()
    with pytest.raises(KeyboardInterrupt):
        calibrate(model, lambda: model(inputs(8)), progress=cancel)
    assert hook_count(model) == 0


def test_bad_input_is_named():
    model = Stack()
    with pytest.raises(ValueError, match=r"'blocks\.0\.fc' got NaN or infinite input"):
        calibrate(model, lambda: model(inputs(8) / 0))
    with pytest.raises(ValueError, match="called no linear layer"):
        calibrate(model, lambda: None)
    with pytest.raises(ValueError, match="needs at least"):
        calibrate(model, lambda: None, memory_gb=1e-6)
    with pytest.raises(ValueError, match="calibration must come from"):
        quantize_model(model, calibration={})
    with pytest.raises(ValueError, match="quality_target needs a calibration"):
        quantize_model(model, quality_target=30)
    quantize_model(model)
    with pytest.raises(ValueError, match=r"'blocks\.0\.fc' is already quantized"):
        calibrate(model, lambda: None)
