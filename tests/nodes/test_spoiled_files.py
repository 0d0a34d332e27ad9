"""Take a valid file of any layout and change one tensor: the loader gives the right weights, or names the cause."""

import os
import random

import pytest
import torch

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.checkpoint.container import CheckpointError, open_tensor_file
from comfyui_w8a8.ops.schemes import dequantize
from support import files, layouts, models
from support.patching import layers

folder = pytest.fixture(files.folder)

SEEDS = range(int(os.environ.get("W8A8_TEST_SEEDS", "40")))
WRITTEN = ["int8_convrot", "int8_block128", "int4_weight", "fp8_dynamic"]
WORDS = ["weight_zero_point", "v_input.weight", "smooth_scale", "scale", "scale_weight", "weight_scale", "SCB", "gain"]
WORDS += ["weight_down", "weight_input_gain", "hadanorm_sigma", "quarot_hadamard", "weight.absmax", "comfy_quant"]
CONFIGS = [b"", b"\0" * 30, b"{", b"[]", b"\xff\xfe", b'{"format": 3}', b'{"format": "int5"}', b'{"convrot": "yes"}']
# ComfyUI tells a model by a few keys and shapes, and does not say which it missed.
UNDETECTED = ("detects no diffusion model", "cannot tell the model from", "does not fit the model that ComfyUI detects")


@pytest.fixture(scope="module")
def flux():
    return models.state_dict("flux", context_in_dim=256, depth_single_blocks=1)


def drop(tensors, key, rng):
    del tensors[key]
    return [key]


def add(tensors, key, rng):
    layer = ".".join(part for part in key.split(".")[:-1] if part != "weight")
    new = f"{layer}.{rng.choice([word for word in WORDS if f'{layer}.{word}' not in tensors])}"
    tensors[new] = torch.rand(rng.choice([(), (256,), (256, 1), (128, 128)])) + 2
    return [key, new]


def rename(tensors, key, rng):
    new = rng.choice([f"{key}2", f"old_{key}", key.upper(), f"{key}.data", key.replace(".", "_")])
    tensors[new] = tensors.pop(key)
    return [key, new]


def reshape(tensors, key, rng):
    old = torch.atleast_1d(tensors[key])
    tensors[key] = rng.choice(
        [old.flatten(), old[None], old[..., None], old[:-1], old[..., :-1], old[:0], torch.cat([old, old])]
    )
    return [key]


def spoil(tensors, key, rng):
    old = tensors[key]
    if key.endswith("comfy_quant"):
        tensors[key] = torch.tensor(list(rng.choice(CONFIGS)), dtype=torch.uint8)
    elif old.ndim == 2 and old.numel() > 10_000 and (rng.random() < 0.5 or not old.is_floating_point()):
        tensors[key] = torch.zeros_like(old)
    elif old.is_floating_point() and old.numel():
        values = old.float().flatten().clone()
        is_scale = "scale" in key.rpartition(".")[2][1:] or key.endswith(("SCB", "sigma"))
        bad = [torch.nan, *[torch.inf] * (old.dtype != layouts.E4M3), *[-1.0] * is_scale]
        values[rng.randrange(len(values))] = rng.choice(bad)
        tensors[key] = values.reshape(old.shape).to(old.dtype)
    else:
        tensors[key] = torch.full_like(old, 127)
    return [key]


def valid_file(flux, folder, rng):
    state = files.flux_in_diffusers_names(flux) if rng.random() < 0.15 else flux
    if rng.random() < 0.3:
        target = folder.models / "written.safetensors"
        sparse = ["--backend", "sparse", "--sparse-min-k", "0"]
        options = rng.choice([sparse, *(["--scheme", scheme] for scheme in WRITTEN)])
        assert main(["convert", str(folder.write(state)), str(target), "--device", "cpu", *options]) == 0
        file = open_tensor_file(target)
        return {key: entry.read() for key, entry in file.entries.items()}, file.metadata, state is flux
    name = rng.choice([None, *layouts.LAYOUTS])
    return layouts.encode(state, lambda key: name)[0], None, state is flux


def weights(model):
    quantized = {f"{name}.weight": dequantize(layer.quant).cpu() for name, layer in layers(model).items()}
    return {key: quantized.get(key, value) for key, value in model.model.named_parameters()} | quantized


@pytest.mark.parametrize("seed", SEEDS)
def test_the_right_weights_or_the_cause(seed, flux, folder):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensors, metadata, comfy_names = valid_file(flux, folder, rng)
    prefix = "" if metadata else rng.choice(["", "model.diffusion_model."])
    sound, sound_report = folder.load(folder.write(tensors, metadata, prefix))

    word = rng.choice(sorted({key.rpartition(".")[2] for key in tensors}))  # so that rare kinds get their turn
    key = rng.choice(sorted(key for key in tensors if key.rpartition(".")[2] == word))
    change = rng.choice([drop, add, rename, reshape, spoil] if "." in key else [drop])
    changed = change(tensors, key, rng)
    print(change.__name__, changed)
    path = folder.write(tensors, metadata, prefix)
    try:
        model, report = folder.load(path)
    except CheckpointError as error:
        said = str(error)
    else:
        new = set(report.splitlines()) - set(sound_report.splitlines())
        said = "\n".join(line for line in new if line.startswith("Warning") and path.name in line)
        if not said:
            return torch.testing.assert_close(weights(model), weights(sound), rtol=1e-5, atol=1e-7)
    # Under diffusers names, a message may use ComfyUI's name for the layer.
    names = [name.rpartition(".")[0].removesuffix(".weight") or name for name in changed] if comfy_names else [""]
    assert path.name in said and any(text in said for text in (*names, *UNDETECTED))
