"""`backend = sparse` on a Flux whose weights are 2:4 already, so that pruning hides no other error."""

import comfy.model_management
import comfy.sd
import pytest
import torch

from comfyui_w8a8.kernels.runtime.device import card
from comfyui_w8a8.nodes.host.files.loading import load_model
from comfyui_w8a8.nodes.host.files.saving import save_patcher
from comfyui_w8a8.ops.convert.options import Options
from comfyui_w8a8.ops.sparsity import magnitude_mask
from support import models
from support.patching import gain, kernel_calls, layers, patch, sample, vram_budget, with_lora

pytestmark = pytest.mark.usefixtures("inference_mode")


@pytest.fixture
def model():
    weights = models.state_dict("flux")
    for name, weight in weights.items():
        if "_blocks." in name and weight.dim() == 2:
            weights[name] = weight * magnitude_mask(weight)
    return comfy.sd.load_diffusion_model_state_dict(weights, model_options={"dtype": torch.bfloat16})


def sparse(model, **options):
    return patch(model, backend="sparse", sparse_min_k=0, **options)


def pruned(model):
    return {name: layer for name, layer in layers(model).items() if layer.format.sparse}


def test_it_matches_float_on_the_sparse_kernels(model):
    patched, device = sparse(model), comfy.model_management.get_torch_device()
    assert len(pruned(patched)) == 12
    assert models.relative_error(sample(patched), sample(model)) < 0.03
    has_sparse_cores = device.type == "cuda" and card(device).sm >= 80
    assert {layer.runner.warm_up(device, layer.dtype).backend == "sparse" for layer in pruned(patched).values()} == {
        has_sparse_cores
    }


def test_a_lora_is_applied_whole(model):
    patched, lora = sparse(model), models.lora(model, strength=0.5)
    styled = with_lora(patched, lora)
    change, true_change = sample(styled) - sample(patched), sample(with_lora(model, lora)) - sample(model)
    assert gain(change, true_change) == pytest.approx(1, abs=0.03)
    assert pruned(styled).keys() == pruned(patched).keys()


def test_offloading_gives_the_same_latent(model):
    styled = with_lora(sparse(model), models.lora(model))
    expected = sample(styled)
    with vram_budget(0), kernel_calls() as calls:
        assert torch.equal(sample(styled), expected)
    assert styled.model.model_lowvram
    assert all(calls[name] == 2 for name in pruned(styled))


def test_fused_blocks_hand_their_activations_to_pruned_layers(model):
    fused, expected = sparse(model), sample(sparse(model, fuse_blocks=False))
    with kernel_calls() as calls:
        assert models.relative_error(sample(fused), expected) < 0.03
    assert sum(bool(calls[name, "gelu_tanh"]) for name in pruned(fused)) == 4


def test_a_saved_model_comes_back_bit_for_bit(model, tmp_path):
    patched, path = sparse(model), tmp_path / "sparse.safetensors"
    save_patcher(patched, path)
    loaded, _ = load_model(str(path), Options(), False)
    assert pruned(loaded).keys() == pruned(patched).keys()
    for name, layer in pruned(loaded).items():
        torch.testing.assert_close(layer.quant.tensors(), pruned(patched)[name].quant.tensors(), rtol=0, atol=0)
    assert torch.equal(sample(loaded), sample(patched))
