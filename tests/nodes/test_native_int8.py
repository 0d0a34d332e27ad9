"""ComfyUI's own INT8 text encoders keep their codes, token table included."""

import functools
import types

import comfy.sd
import comfy.sd1_clip
import comfy.text_encoders.llama
import pytest
import torch
from safetensors.torch import load_file

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.nodes.patch_clip import W8A8PatchCLIP
from support import files, layouts, models
from support.patching import layers

folder = pytest.fixture(files.folder)

CONFIG = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
TABLE = "model.embed_tokens"


def encoder(*states, **options):
    network = functools.partial(
        comfy.sd1_clip.SDClipModel,
        textmodel_json_config=CONFIG | {"vocab_size": 49408, "num_key_value_heads": 1},
        model_class=comfy.text_encoders.llama.Qwen3_06B,
    )
    target = types.SimpleNamespace(
        clip=comfy.sd1_clip.SD1ClipModel, tokenizer=comfy.sd1_clip.SD1Tokenizer, params={"clip_model": network}
    )
    options |= {"dtype": torch.bfloat16, "initial_device": torch.device("cpu")}
    return comfy.sd.CLIP(target, state_dict=list(map(dict, states)), model_options=options)


def test_no_code_is_copied_or_changed(folder):
    generator, state = torch.Generator().manual_seed(0), {}
    for key, value in encoder().cond_stage_model.clip_l.transformer.state_dict().items():
        w, name = models._random(key, value.shape, generator), key.removesuffix(".weight")
        parts = layouts.LAYOUTS["native convrot"][0](w)[0] if w.ndim == 2 else {"weight": w}
        state |= {f"{name}.{word}": part for word, part in parts.items()}
    clip = encoder(state, quantization_metadata={"mixed_ops": True})
    patched, report = W8A8PatchCLIP.execute(clip).result
    assert len(layers(patched.patcher)) == 14 and "stored codes kept" in report and "(100%)" in report

    def codes(clip):
        return {key: t.data_ptr() for key, t in clip.cond_stage_model.state_dict().items() if t.dtype == torch.int8}

    ours = codes(patched) | {f"{name}.weight": x.quant.codes.data_ptr() for name, x in layers(patched.patcher).items()}
    assert ours == codes(clip) and f"clip_l.transformer.{TABLE}.weight" in ours
    outputs = [part.encode_from_tokens(part.tokenize("a red fox")) for part in (patched, clip)]
    assert models.relative_error(*outputs) < 0.03

    target = folder.models / "again.safetensors"
    assert main(["convert", str(folder.write(state)), str(target)]) == 0
    written = load_file(target)
    assert written.keys() == state.keys()
    assert all(torch.equal(written[key], state[key]) for key in state if not key.endswith("comfy_quant"))
