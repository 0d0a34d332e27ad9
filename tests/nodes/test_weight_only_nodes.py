"""The low-bit formats in ComfyUI: sampling, LoRA, offloading, saving and loading."""

import pytest
import torch

from support import files, models
from support.patching import flux, gain, kernel_calls, layers, patch, sample, vram_budget, with_lora

pytestmark = pytest.mark.usefixtures("inference_mode")
folder = pytest.fixture(files.folder)

PRUNED = {"backend": "sparse", "sparse_min_k": 0}
# The options, and the most that two steps may differ from float.
CASES = {
    "int4": ({"scheme": "int4_weight", "group_size": "64"}, 0.15),
    "fp6": ({"scheme": "fp6_weight"}, 0.08),
    "fp5": ({"scheme": "fp5_weight"}, 0.1),
    "int4_2:4": ({"scheme": "int4_weight", **PRUNED}, 0.5),
    "int8_2:4": ({"scheme": "int8_weight", "group_size": "128", **PRUNED}, 0.5),
}


@pytest.mark.parametrize("case", CASES)
def test_sampling_with_a_lora_resident_and_offloaded(case):
    options, limit = CASES[case]
    model = flux()
    lora, patched = models.lora(model, strength=0.5), patch(model, **options)
    reference, plain = sample(model), sample(patched)
    assert 0 < models.relative_error(plain, reference) < limit
    assert {layer.format.sparse for layer in layers(patched).values()} == {"backend" in options}

    styled = with_lora(patched, lora)
    expected = sample(styled)
    assert gain(expected - plain, sample(with_lora(model, lora)) - reference) == pytest.approx(1, abs=max(limit, 0.1))
    with vram_budget(0), kernel_calls() as calls:
        assert torch.equal(sample(styled), expected)
    assert styled.model.model_lowvram and all(calls[name] == 2 for name in layers(styled))


@pytest.mark.parametrize("case", CASES)
def test_a_saved_model_samples_the_same(case, folder):
    patched = patch(flux(), **CASES[case][0])
    again, _ = folder.load(folder.save(patched))
    assert [layer.format for layer in layers(again).values()] == [layer.format for layer in layers(patched).values()]
    assert torch.equal(sample(again), sample(patched))


def test_the_small_card_recipe_reaches_exactly_the_modulation_layers():
    patched = patch(flux(), overrides="*_mod.lin = int4_weight\n*.modulation.lin = int4_weight")
    for name, layer in layers(patched).items():
        assert layer.format.scheme == ("int4_weight" if "mod" in name.partition(".")[2] else "int8_convrot"), name
