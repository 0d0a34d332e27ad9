"""Checkpoints with a network, text encoders and a VAE, beside ComfyUI's own loader."""

import json
import types

import comfy.clip_model
import comfy.model_base
import comfy.ops
import comfy.sd
import comfy.sd1_clip
import comfy.taesd.taesd
import folder_paths
import pytest
import torch
from safetensors.torch import load_file

from comfyui_w8a8.nodes.checkpoint_loader import W8A8CheckpointLoader
from comfyui_w8a8.nodes.patch_clip import W8A8PatchCLIP
from comfyui_w8a8.nodes.save import W8A8Save
from support import files, layouts, models
from support.models import relative_error
from support.patching import layers

NETWORK = "model.diffusion_model."
FC1 = "conditioner.embedders.0.transformer.text_model.encoder.layers.0.mlp.fc1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The text encoders that ComfyUI builds here are small."""
    small = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}

    def load(stream):
        config = json.load(stream)
        return config | small if "hidden_size" in config else config

    monkeypatch.setattr(comfy.sd1_clip, "json", types.SimpleNamespace(load=load))
    for made in files.folder(tmp_path, monkeypatch):
        paths = [str(made.models), str(made.output / "checkpoints")], folder_paths.supported_pt_extensions
        monkeypatch.setitem(folder_paths.folder_names_and_paths, "checkpoints", paths)
        yield made


@pytest.fixture
def sdxl(folder):
    """The tensors of a checkpoint that predicts v, as ComfyUI names them."""
    model = models.load("sdxl", torch.float16)
    clip = comfy.sd.CLIP(model.model.model_config.clip_target())
    vae = comfy.taesd.taesd.TAESD(latent_channels=4)
    generator = torch.Generator().manual_seed(0)
    parts = [
        {key: models._random(key, value.shape, generator).half() for key, value in state.items()}
        for state in (clip.get_sd(), vae.state_dict())
    ]
    state = model.model.state_dict_for_saving(model.model.diffusion_model.state_dict(), *parts)
    marks = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
    return {key: value.contiguous() for key, value in state.items()} | marks


def load(path, **options):
    return W8A8CheckpointLoader.execute(path.name, **options).result


def stock(path):
    return comfy.sd.load_checkpoint_guess_config(str(path))[:3]


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize("a red fox"))


def decode(vae):
    return vae.decode(torch.ones(1, 4, 4, 4))


def sample(model):
    return models.sample(model, "sdxl", steps=1)


def save(folder, model, **parts):
    before = set(folder.output.rglob("*.safetensors"))
    message = W8A8Save.execute(model, "diffusion_models/W8A8", **parts).ui.as_dict()["text"][0]
    (path,) = set(folder.output.glob("checkpoints/*.safetensors")) - before
    return path, message


def test_a_checkpoint_is_loaded_and_saved_for_the_stock_loader(sdxl, folder):
    path = folder.write(sdxl | {"model_ema.decay": torch.ones(())})
    assert path.name in W8A8CheckpointLoader.define_schema().inputs[0].options
    (model, clip, vae, report), expected = load(path, cache=True), stock(path)
    assert "Cache: wrote" in report
    assert layers(model) and "Not loaded: the file's model_ema." in report and "empty" not in report
    assert relative_error(sample(model), sample(expected[0])) < 0.03
    assert torch.equal(encode(clip), encode(expected[1])) and torch.equal(decode(vae), decode(expected[2]))
    for part, key in ((clip, "clip_g.transformer.text_projection.weight"), (vae, "taesd_decoder.1.weight")):
        again, arguments = part.patcher.cached_patcher_init
        reloaded, held = (patcher.model.state_dict()[key].cpu() for patcher in (again(*arguments), part.patcher))
        assert torch.equal(reloaded, held)

    names = ("lora_te1_text_model_encoder_layers_0_mlp_fc2", "lora_te2_text_model_encoder_layers_0_self_attn_v_proj")
    lora = {f"{name}.diff": layouts.matrix(128, width) for name, width in zip(names, (256, 128), strict=True)}
    changed = comfy.sd.load_lora_for_models(None, clip, lora, 0, 1)[1]
    assert relative_error(encode(changed), encode(clip)) > 0.2
    for encoder, error in ((changed, 1e-3), (W8A8PatchCLIP.execute(changed).result[0], 0.02)):
        saved, message = save(folder, model, clip=encoder, vae=vae)
        assert "Stock ComfyUI opens it" in message and ("float16" in message) == (encoder is not changed)
        result = stock(saved)
        assert relative_error(encode(result[1]), encode(encoder)) < error
    assert relative_error(sample(result[0]), sample(model)) < 0.03 and result[0].model.model_sampling.zsnr
    assert relative_error(decode(result[2]), decode(vae)) < 1e-3
    assert torch.equal(sample(load(saved)[0]), sample(model))


def test_a_packed_network_and_an_encoder_that_comfyui_would_misread(sdxl, folder):
    model, clip, vae, _ = load(folder.write(sdxl), scheme="int4_weight")
    saved, message = save(folder, model, clip=clip, vae=vae)
    assert "Only W8A8 Load Checkpoint opens it" in message
    parts, _ = layouts.scaled(sdxl[f"{FC1}.weight"].float(), layouts.NATIVE)
    state = load_file(saved) | {f"{FC1}.{word}": part for word, part in parts.items()}
    state["first_stage_model.vae_shift"] = torch.tensor(torch.nan)
    again, encoder, _, report = load(folder.write(state))
    assert "1 layers of the text encoder or VAE were decoded" in report and "NaN or infinite values in first" in report
    assert relative_error(encode(encoder), encode(clip)) < 0.02 and torch.equal(sample(again), sample(model))


@pytest.mark.parametrize("prefix", ["", NETWORK])
def test_the_report_names_the_parts_that_a_file_lacks(prefix, folder):
    model, clip, vae, report = load(folder.write(models.state_dict("flux"), prefix=prefix))
    assert layers(model) and clip is None and "CLIP output is empty" in report and "VAE output is empty" in report
    with pytest.raises(RuntimeError, match="VAE is invalid"):
        save(folder, model, vae=vae)


@pytest.mark.parametrize(
    "marks",
    [
        {"edm_mean": torch.zeros(4), "edm_std": torch.ones(4)},
        {"edm_vpred.sigma_max": torch.tensor(99.0), "edm_vpred.sigma_min": torch.tensor(0.01)},
    ],
    ids=["edm", "v edm"],
)
def test_what_the_model_predicts_is_saved(marks, sdxl, folder):
    del sdxl["v_pred"], sdxl["ztsnr"]
    model, _, vae, _ = load(folder.write(sdxl | marks), exclude="output_blocks, input_blocks.[7,8]")
    saved, _ = save(folder, model, vae=vae)
    result = stock(saved)[0].model
    assert result.model_type == model.model.model_type != comfy.model_base.ModelType.EPS
    torch.testing.assert_close(result.model_sampling.sigmas.cpu(), model.model.model_sampling.sigmas.cpu())
