"""W8A8PatchCLIP on text encoders in ComfyUI's own classes."""

import functools
import types

import comfy.hooks
import comfy.sd
import comfy.sd1_clip
import comfy.text_encoders.llama
import comfy.text_encoders.sa_t5
import comfy.text_encoders.t5
import pytest
import real_models
import safetensors.torch
import torch
from comfy.diffusers_convert import convert_text_enc_state_dict_v20
from comfy_extras.nodes_hooks import SetClipHooks

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host.fused import account, journal, taping
from comfyui_w8a8.nodes.patch_clip import W8A8PatchCLIP
from support import models
from support.patching import gain, kernel_calls, layers, loading_by_hand

pytestmark = pytest.mark.usefixtures("inference_mode")

PROMPT = "a red fox asleep on a pile of birch logs in a sunlit greenhouse, 35mm photograph, shallow depth of field"
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODERS = {
    "clip": (
        comfy.clip_model.CLIPTextModel,
        SMALL | {"hidden_act": "quick_gelu", "max_position_embeddings": 77, "eos_token_id": 49407},
    ),
    "llama": (comfy.text_encoders.llama.Llama2, SMALL | {"vocab_size": 49408, "num_key_value_heads": 1}),
    "qwen": (comfy.text_encoders.llama.Qwen3_06B, SMALL | {"vocab_size": 49408, "num_key_value_heads": 1}),
}


def text_encoder(model_class, config, tokenizer=comfy.sd1_clip.SD1Tokenizer, name=None, **settings):
    """A CLIP object around one network, whose weights are still to be filled in."""
    encoder = functools.partial(
        comfy.sd1_clip.SDClipModel, textmodel_json_config=config, model_class=model_class, **settings
    )
    target = types.SimpleNamespace(
        clip=comfy.sd1_clip.SD1ClipModel, tokenizer=tokenizer, params={"clip_model": encoder, "name": name}
    )
    return comfy.sd.CLIP(target, model_options={"dtype": torch.bfloat16, "initial_device": torch.device("cpu")})


def random_encoder(kind):
    clip = text_encoder(*ENCODERS[kind])
    for seed, parameter in enumerate(clip.cond_stage_model.parameters()):
        values = noise(*parameter.shape, seed=seed) if parameter.ndim else 0.0
        parameter.copy_(values / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 1 + values / 20)
    return clip


def encode(clip):
    return clip.encode_from_tokens_scheduled(clip.tokenize(PROMPT))[0][0].float()


def patch(clip, **options):
    return W8A8PatchCLIP.execute(clip, **options).result[0]


def test_an_encoder_stays_fused_however_many_prompts_it_has_seen(monkeypatch):
    monkeypatch.setattr(taping, "_SPARE_RECORDINGS", 1)
    patched, sampled = patch(random_encoder("llama")), torch.nn.Module()
    journal.entry(sampled)
    for length in range(8, 14):
        patched.encode_from_tokens({"l": [[(token, 1.0) for token in range(length)]]})
    assert [block.is_fused for block in account.blocks(patched.cond_stage_model)] == [True, True]
    assert sampled in journal.entries  # a sampler may be under way


@pytest.mark.parametrize("kind", ENCODERS)
def test_every_style_of_encoder_runs_on_the_kernels(kind):
    clip = random_encoder(kind)
    reference, patched = encode(clip), patch(clip)
    with kernel_calls() as calls:
        result = encode(patched)
    assert len(layers(patched.patcher)) >= 12
    assert all(calls[name] for name in layers(patched.patcher))
    assert 0 < models.relative_error(result, reference) < 0.05
    assert torch.equal(encode(clip), reference)


def first_layer_lora():
    name = "lora_te_text_model_encoder_layers_0_mlp_fc1"
    return {f"{name}.lora_down.weight": noise(4, 256) / 16, f"{name}.lora_up.weight": noise(512, 4, seed=1) / 4}


def with_lora(clip, lora):
    return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]


def with_hook(clip, lora):
    return SetClipHooks().apply_hooks(clip, False, False, comfy.hooks.create_hook_lora(lora, 0.0, 1.0))[0]


@pytest.mark.parametrize("apply", [with_lora, with_hook])
def test_a_text_encoder_lora_keeps_its_effect(apply):
    clip = random_encoder("clip")

    def change(encoder):
        return encode(apply(encoder, first_layer_lora())) - encode(encoder)

    assert gain(change(patch(clip)), change(clip)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("instead_of", ["partially_load", "model_use_more_vram"])
def test_an_encoder_that_a_pack_loads_by_hand_gets_its_loras_and_hooks(instead_of):
    clip = patch(random_encoder("clip"))
    styled = with_lora(clip, first_layer_lora())
    encoders = styled, with_hook(styled, first_layer_lora()), clip
    expected = list(map(encode, encoders))
    assert min(models.relative_error(expected[1], other) for other in expected[::2]) > 0.05
    with loading_by_hand(instead_of):
        assert all(map(torch.equal, map(encode, encoders), expected))


@pytest.mark.parametrize("hooked", ["input", "output"])
def test_a_hook_on_a_shared_float_layer_stays_in_its_own_branch(hooked):
    clip = random_encoder("clip")
    first, second = (clip, patch(clip, exclude="*.layers.0.*"))[:: 1 if hooked == "input" else -1]
    plain, styled = encode(second), with_hook(first, first_layer_lora())
    expected = encode(styled)
    assert models.relative_error(expected, plain) > 0.1
    assert torch.equal(encode(second), plain)
    assert torch.equal(encode(styled), expected)


def test_the_stock_save_node_can_join_q_k_and_v():
    def saved(clip):
        clip.load_model()
        state = convert_text_enc_state_dict_v20(clip.state_dict_for_saving(), "clip_l")
        return {key: value.to("cpu") for key, value in state.items() if value.ndim == 2}

    clip = random_encoder("clip")
    reference, result = saved(clip), saved(patch(clip, overrides="*text_projection = int8_row"))
    assert any("in_proj_weight" in key for key in reference)
    assert max(models.relative_error(result[key], reference[key]) for key in reference) < 0.02


def test_flan_t5_base_stays_within_a_thousandth_in_cosine():
    hub = pytest.importorskip("huggingface_hub")
    try:
        weights = hub.hf_hub_download(real_models.T5, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{real_models.T5} cannot be downloaded: {error}")
    config = {
        "d_model": 768, "d_kv": 64, "d_ff": 2048, "num_heads": 12, "num_layers": 12, "vocab_size": 32128,
        "model_type": "t5", "is_gated_act": True, "dense_act_fn": "gelu_pytorch_tanh",
    }  # fmt: skip
    tokenizer, tokens = comfy.text_encoders.sa_t5.SAT5Tokenizer, {"end": 1, "pad": 0}
    clip = text_encoder(
        comfy.text_encoders.t5.T5,
        config,
        tokenizer,
        "t5base",
        special_tokens=tokens,
        enable_attention_masks=True,
        zero_out_masked=True,
    )
    assert clip.load_sd(safetensors.torch.load_file(weights)).missing_keys == []
    patched = patch(clip)
    cosine = torch.cosine_similarity(encode(patched).flatten(), encode(clip).flatten(), 0)
    assert len(layers(patched.patcher)) == 84
    assert 0.999 <= cosine < 1
