"""The Python API on a real diffusers pipeline, with real PEFT."""

import copy

import pytest
import torch

from comfyui_w8a8 import QuantLinear, load_quantized, quantize_model, save_quantized
from comfyui_w8a8.cli.main import main

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

CONFIG = dict(in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=128, num_attention_heads=2)
CONFIG |= dict(joint_attention_dim=256, pooled_projection_dim=32)


@pytest.fixture
def pipeline():
    torch.manual_seed(0)
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    network = diffusers.FluxTransformer2DModel(**CONFIG).eval()
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=network, **absent)


def sample(pipeline):
    generator = torch.Generator().manual_seed(0)
    text, pooled = (torch.randn(1, *shape, generator=generator) for shape in ((8, 256), (32,)))
    settings = dict(height=64, width=64, num_inference_steps=2, output_type="latent", generator=generator)
    return pipeline(prompt_embeds=text, pooled_prompt_embeds=pooled, **settings).images


def lora(rank):
    layers = [f"transformer.transformer_blocks.0.attn.to_{letter}" for letter in "qkv"]
    shapes = {"A": (rank, 256), "B": (256, rank)}
    return {f"{name}.lora_{f}.weight": torch.randn(shape) / 8 for name in layers for f, shape in shapes.items()}


def error(value, expected):
    return ((value - expected).norm() / expected.norm()).item()


def test_loras_load_mix_and_unload_after_quantizing(pipeline):
    reference, loras = copy.deepcopy(pipeline), {"small": lora(4), "large": lora(128)}
    assert quantize_model(pipeline.transformer).quantized
    plain, float_plain = sample(pipeline), sample(reference)
    for pipe in (pipeline, reference):
        for name, tensors in loras.items():
            pipe.load_lora_weights(dict(tensors), adapter_name=name)
        pipe.set_adapters(["small", "large"], [0.5, 0.25])
    assert error(sample(pipeline) - plain, sample(reference) - float_plain) < 0.03

    layer, x = pipeline.transformer.transformer_blocks[0].attn.to_q, torch.randn(3, 256)
    key = "transformer.transformer_blocks.0.attn.to_q.lora_{}.weight".format
    branch = sum(w * x @ t[key("A")].T @ t[key("B")].T for t, w in zip(loras.values(), (0.5, 0.25), strict=True))
    assert isinstance(layer.base_layer, QuantLinear) and error(layer(x) - layer.base_layer(x), branch) < 1e-5

    with pytest.raises(RuntimeError, match="before quantizing"):
        pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert torch.equal(sample(pipeline), plain)


def test_a_lora_that_was_loaded_before_stays_float_and_can_be_unloaded(pipeline):
    plain = copy.deepcopy(pipeline)
    pipeline.load_lora_weights(lora(128))
    expected = sample(pipeline)
    report, plain_report = (quantize_model(pipe.transformer) for pipe in (pipeline, plain))
    assert len(report.quantized) == len(plain_report.quantized) and error(sample(pipeline), expected) < 0.02
    pipeline.unload_lora_weights()
    assert torch.equal(sample(pipeline), sample(plain))


def test_a_pipeline_starts_from_a_file_without_its_float_network(pipeline, tmp_path):
    pipeline.transformer.save_pretrained(tmp_path / "float")
    converted, saved = tmp_path / "converted.safetensors", tmp_path / "saved.safetensors"
    assert main(["convert", str(tmp_path / "float"), str(converted), "--device", "cpu"]) == 0
    quantize_model(pipeline.transformer)
    save_quantized(pipeline.transformer, saved)
    expected = sample(pipeline)
    for path in (saved, converted, tmp_path / "float"):
        with accelerate.init_empty_weights():
            pipeline.transformer = diffusers.FluxTransformer2DModel.from_config(CONFIG).eval()
        load_quantized(pipeline.transformer, path)
        assert torch.equal(sample(pipeline), expected)


def test_a_pipeline_is_told_which_part_to_pass(pipeline):
    with pytest.raises(ValueError, match=r"not a FluxPipeline.*: \.transformer"):
        quantize_model(pipeline)
