"""What is said of ComfyUI's own loaders is what they do, for each kind of model."""

import comfy.clip_vision
import comfy.sd
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfyui_w8a8.cli.main import main
from comfyui_w8a8.nodes.host.files.misreading import source_warnings
from comfyui_w8a8.nodes.patch import W8A8Patch
from comfyui_w8a8.nodes.patch_clip import W8A8PatchCLIP
from comfyui_w8a8.ops.checkpoint.stock import DIFFUSION, model_kind
from comfyui_w8a8.ops.checkpoint.summary import summarize
from support import files, layouts, models
from support.models import relative_error

folder = pytest.fixture(files.folder)

LLM = "model.layers.0."
# One linear layer of each encoder and its shape, and the other keys by which ComfyUI tells the encoder.
ENCODERS = {
    "clip_l": ("text_model.encoder.layers.0.mlp.fc1", (3072, 768), {}),
    "t5_base": ("encoder.block.0.layer.0.SelfAttention.k", (768, 768), {}),
    "t5_xxl": ("encoder.block.23.layer.1.DenseReluDense.wi_1", (10240, 4096), {}),
    "qwen3": (
        f"{LLM}self_attn.k_proj",
        (1024, 1024),
        {f"{LLM}post_attention_layernorm.weight": (1024,), f"{LLM}self_attn.q_norm.weight": (128,)},
    ),
}


def native(name, w):
    parts, _ = layouts.scaled(w, layouts.NATIVE)
    return {f"{name}.{word}": part for word, part in parts.items()}


def holds(model, name, w):
    (layer,) = (module for path, module in model.named_modules() if path.endswith(name))
    weight = layer.weight.dequantize() if isinstance(layer.weight, QuantizedTensor) else layer.weight
    return relative_error(weight.cpu(), w) < 0.02


@pytest.mark.parametrize("encoder", ENCODERS)
def test_text_encoders(encoder, folder, capsys):
    name, shape, others = ENCODERS[encoder]
    w, others = layouts.matrix(*shape), {key: torch.ones(size) for key, size in others.items()}
    quantized = folder.write(native(name, w) | others)
    clip = comfy.sd.load_clip([str(quantized)], model_options={"dtype": torch.float16})
    opens = holds(clip.cond_stage_model, name, w)
    assert opens == (encoder in ("t5_xxl", "qwen3"))
    assert summarize(quantized).stock_comfyui == ("opens" if opens else "misreads")
    assert bool(source_warnings(clip.patcher)) != opens

    target = folder.models / "int8.safetensors"
    status = main(["convert", str(folder.write({f"{name}.weight": w.half()} | others)), str(target)])
    out, err = capsys.readouterr()
    assert (status == 0) == target.exists() == ("Stock ComfyUI opens it" in out) == opens
    assert opens or "W8A8 Patch Text Encoder" in err
    if encoder == "clip_l":
        report = W8A8PatchCLIP.execute(clip, exclude="*").result[1]
        assert report.startswith(f"Warning: ComfyUI's loader has misread the quantized layers of {quantized.name}")


def test_an_image_encoder(folder):
    name, w = "vision_model.encoder.layers.22.mlp.fc1", layouts.matrix(4096, 1024)
    others = {"encoder.layers.22.layer_norm1.weight": (1024,), "encoder.layers.0.layer_norm1.weight": (1024,)}
    others["embeddings.position_embedding.weight"] = (257, 1024)
    path = folder.write(native(name, w) | {f"vision_model.{key}": torch.ones(size) for key, size in others.items()})
    assert not holds(comfy.clip_vision.load(str(path)).model, name, w)
    assert summarize(path).stock_comfyui == "misreads"


@pytest.mark.parametrize("family", models.FAMILIES)
def test_diffusion_models_are_known_as_such_with_or_without_control_layers(family):
    shapes = {key: tuple(value.shape) for key, value in models.state_dict(family).items()}
    assert model_kind(shapes) == model_kind(shapes | {"control_layers.0.weight": (8, 8)}) == DIFFUSION
    beside = {"vae.decoder.conv_in.weight": (8, 8), "text_encoders.text_model.encoder.layers.0.weight": (8, 8)}
    assert model_kind({f"model.diffusion_model.{key}": shape for key, shape in shapes.items()} | beside) == DIFFUSION


def test_a_controlnet_is_not_converted(folder, capsys):
    trunk = {key: value for key, value in models.state_dict("flux").items() if not key.startswith("final_layer")}
    source = folder.write(trunk | {"controlnet_blocks.0.weight": layouts.matrix(256, 256)})
    assert main(["convert", str(source), str(folder.models / "int8.safetensors")]) == 1
    assert "a ControlNet" in capsys.readouterr().err and list(folder.models.iterdir()) == [source]


def test_no_promise_is_made_for_an_unknown_model(folder, capsys):
    target = folder.models / "int8.safetensors"
    assert main(["convert", str(folder.write({"blocks.0.q.weight": layouts.matrix()})), str(target)]) == 0
    assert "opens it" not in capsys.readouterr().out and summarize(target).stock_comfyui == "unknown"


@pytest.mark.parametrize(("layout", "warned"), [("bitsandbytes", True), ("native convrot", False), (None, False)])
def test_the_patch_node_warns_of_a_misread_file(layout, warned, folder):
    path = folder.write(layouts.encode(models.state_dict("flux"), lambda key: layout)[0])
    report = W8A8Patch.execute(comfy.sd.load_diffusion_model(str(path))).result[1]
    assert (path.name in report) == report.startswith("Warning: ComfyUI's loader has misread") == warned
