"""The rest of a graph around a quantized model: compile, control, patches, rebuilds, saving and training."""

import functools
import types
from unittest import mock

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.ldm.flux.math
import comfy.model_management
import comfy.ops
import comfy.sample
import comfy.sd
import pytest
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.patcher_extension import PatcherInjection, WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_model_advanced import ModelSamplingFlux
from comfy_extras.nodes_torch_compile import TorchCompileModel
from comfy_extras.nodes_train import TrainLoraNode
from torch._dynamo.testing import CompileCounterWithBackend

from comfyui_w8a8.ops.convert import pipeline
from support import models
from support.patching import flux, gain, kernel_calls, layers, patch, sample, vram_budget, with_lora

pytestmark = pytest.mark.usefixtures("inference_mode")

LINEAR = "diffusion_model.single_blocks.0.linear2"


@pytest.fixture
def compiler(monkeypatch):
    """Traces as inductor does and counts the graphs, without the minutes that generating code for a CPU takes."""
    torch.compiler.reset()
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", attention_pytorch)  # the CPU's own cannot be traced
    return CompileCounterWithBackend("aot_eager")


def test_blocks_compile_whole_share_a_graph_and_take_a_new_lora_strength(compiler):
    patched, lora = patch(flux(), fuse_blocks=False), models.lora(flux())
    expected = [sample(with_lora(patched, lora, strength)) for strength in (1.0, 0.5)]
    blocks = [f"diffusion_model.single_blocks.{index}" for index in range(2)]
    set_torch_compile_wrapper(patched, compiler, fullgraph=True, keys=blocks)
    for strength, eager in zip((1.0, 0.5), expected, strict=True):
        assert models.relative_error(sample(with_lora(patched, lora, strength)), eager) < 1e-6
    assert compiler.frame_count == 1
    assert sum("w8a8.linear" in str(node.target) for node in compiler.graphs[0].graph.nodes) == 3


def test_compiling_before_the_node_compiles_the_quantized_blocks(compiler):
    model = flux()
    expected = sample(patch(model))
    set_torch_compile_wrapper(model, compiler, keys=["diffusion_model.single_blocks.1"])
    assert models.relative_error(sample(patch(model)), expected) < 0.02
    assert compiler.frame_count == 1
    assert "w8a8.linear" in compiler.graphs[0].code


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["before", "after"])
def test_the_stock_compile_node(order):
    def compiled(model):
        return TorchCompileModel.execute(model, "inductor").result[0]

    torch.compiler.reset()
    model = with_lora(flux(), models.lora(flux()))
    candidate = patch(compiled(model)) if order == "before" else compiled(patch(model))
    with kernel_calls() as calls:
        result = sample(candidate)
    assert calls[""] == 2 * len(layers(candidate))  # the compiled op's runners have no names
    assert models.relative_error(result, sample(patch(model))) < 0.02


def test_a_compiled_block_runs_with_its_weights_offloaded(compiler):
    patched = patch(flux(), exclude="single_blocks")
    name = "diffusion_model.double_blocks.0.img_mlp"
    patched.add_patches({f"{name}.0.bias": (torch.ones(1024),)})  # makes ComfyUI cast the layer on a CPU too
    expected = sample(patched, steps=1)
    set_torch_compile_wrapper(patched, compiler, keys=[name])
    with vram_budget(0), kernel_calls() as calls:
        assert models.relative_error(sample(patched, steps=1), expected) < 0.02
    assert calls[f"{name}.0"] == 1


@pytest.mark.gpu
def test_a_cuda_graph_replays_layers_and_their_loras():
    patched = with_lora(patch(flux()), models.lora(flux()))
    comfy.model_management.load_models_gpu([patched])
    mlp = patched.get_model_object("diffusion_model.double_blocks.0.img_mlp")
    for tokens in (1, 300):
        x = torch.randn(1, tokens, 256, device="cuda", dtype=torch.bfloat16)
        for _ in range(2):  # the first call checks the fusion, and the second records it
            mlp(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = mlp(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, mlp(x))


def sample_with_control(model, family, control):
    positive = [[text, extras | {"control": control}] for text, extras in models.conditioning(family)]
    latent = models.latent(family)["samples"]
    start = comfy.sample.prepare_noise(latent, 0)
    return comfy.sample.sample(model, start, 1, 1.0, "euler", "simple", positive, positive, latent, disable_pbar=True)


def randomized(network):
    generator = torch.Generator().manual_seed(3)
    for parameter in network.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / parameter[0].numel() ** 0.5 / 2)
    return network


def test_controlnet():
    model = flux()
    config = model.model.model_config.unet_config
    network = comfy.ldm.flux.controlnet.ControlNetFlux(operations=comfy.ops.manual_cast, **config)
    control = comfy.controlnet.ControlNet(randomized(network), load_device=model.load_device)
    control.set_cond_hint(torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(0)))
    reference = sample_with_control(model, "flux", control)
    assert models.relative_error(sample(model, steps=1), reference) > 0.1
    assert models.relative_error(sample_with_control(patch(model), "flux", control), reference) < 0.02


def test_control_lora_builds_its_network_from_quantized_weights():
    model = models.load("sdxl")
    config = {key: value for key, value in model.model.model_config.unet_config.items() if key != "out_channels"}
    network = comfy.cldm.cldm.ControlNet(hint_channels=3, operations=comfy.ops.manual_cast, **config)
    borrowed = model.model.diffusion_model.state_dict()
    control = comfy.controlnet.ControlLora(
        {k: v for k, v in randomized(network).state_dict().items() if k not in borrowed}
    )
    control.set_cond_hint(torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
    reference, plain = sample_with_control(model, "sdxl", control), models.sample(model, "sdxl", steps=1)
    result = sample_with_control(patch(model, fuse_blocks=False), "sdxl", control)
    assert models.relative_error(result, reference) < min(0.03, models.relative_error(plain, reference) / 4)


def damp_attention(model):
    model.set_model_attn1_patch(lambda q, k, v, **_: {"q": q, "k": k, "v": v * -2})


def replace_block(model):
    def halved(inputs, extras):
        return {"img": extras["original_block"](inputs)["img"] / 2 + 1}

    model.set_model_patch_replace(halved, "dit", "single_block", 0)


def replace_method(model):
    def forward(mlp, x):
        return mlp[2](mlp[0](x).relu()) * 4

    name = "diffusion_model.double_blocks.0.img_mlp"
    model.add_object_patch(f"{name}.forward", types.MethodType(forward, model.get_model_object(name)))


def shift_schedule(model):
    model.object_patches.update(ModelSamplingFlux().patch(model, 3.0, 3.0, 1024, 1024)[0].object_patches)


def guide_with_the_schedule(model):
    def guidance(args, root=model.model):
        return args["denoised"] * (1 + root.model_sampling.sigma_max / 2 + len(model.patches))

    model.set_model_sampler_post_cfg_function(guidance)


def wrap_weight(model):
    model.add_weight_wrapper(f"{LINEAR}.weight", lambda weight: weight * -2)


@pytest.mark.parametrize(
    "change", [damp_attention, replace_block, replace_method, wrap_weight, shift_schedule, guide_with_the_schedule]
)
def test_patches_from_other_nodes_work_before_and_after(change):
    """The earlier node's model has been sampled, so its patches are in the tree when ours gets it."""

    def changed(model):
        model = model.clone()
        change(model)
        return model

    model = flux()
    earlier = changed(model)
    plain, reference = sample(model), sample(earlier)
    assert models.relative_error(plain, reference) > 0.05
    for candidate in (patch(earlier), changed(patch(model))):
        with kernel_calls() as calls:
            assert models.relative_error(sample(candidate), reference) < 0.02
        assert (
            calls["diffusion_model.double_blocks.0.img_mlp.0"] >= 2
        )  # the first fused call runs some layers again, to compare


def close_over_a_layer(model):
    layer = model.get_model_object(LINEAR)
    model.add_object_patch("diffusion_model.single_blocks.0.forward", lambda x, **_: layer(x))


def give_a_layer_to_a_partial(model):
    forward = functools.partial(lambda layer, x, **_: layer(x), model.get_model_object(LINEAR))
    model.add_object_patch("diffusion_model.single_blocks.0.forward", forward)


def keep_a_block_in_its_replacement(model):
    state = types.SimpleNamespace(blocks=[model.get_model_object("diffusion_model.single_blocks.0")])
    model.set_model_patch_replace(lambda inputs, _: state.blocks[0](**inputs), "dit", "single_block", 0)


def swap_the_forward_around_each_call(model):
    swap = mock.patch.multiple(model.get_model_object("diffusion_model"), forward_orig=None)

    def wrapper(apply_model, inputs):
        with swap:
            return apply_model(inputs["input"], inputs["timestep"], **inputs["c"])

    model.set_model_unet_function_wrapper(wrapper)


def wrap_the_network(model):
    network = model.get_model_object("diffusion_model")
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "cache", lambda _, *args, net=network: net._forward(*args))


def inject(model):
    model.set_injections("motion", [PatcherInjection(lambda _: None, lambda _: None)])


def add_a_gpu(model):
    model.set_additional_models("multigpu", [flux()])


@pytest.mark.parametrize(
    ("change", "node"),
    [
        (close_over_a_layer, "single_blocks.0.forward"),
        (give_a_layer_to_a_partial, "single_blocks.0.forward"),
        (keep_a_block_in_its_replacement, "patches_replace"),
        (swap_the_forward_around_each_call, "model_function_wrapper"),
        (wrap_the_network, "cache"),
        (inject, "motion"),
        (add_a_gpu, "multi-GPU"),
    ],
)
def test_an_order_that_cannot_work_says_which_node_to_move(change, node):
    model = flux()
    change(model)
    with pytest.raises(ValueError, match=f"{node}.*Move it after"):
        patch(model)


def test_a_rebuild_is_quantized_reads_no_file_and_keeps_loras(monkeypatch):
    model = flux()
    model.cached_patcher_init = (pytest.fail, ("the float model was loaded again",))
    lora = models.lora(model) | {f"{LINEAR}.dora_scale": torch.ones(256, 1)}
    styled = with_lora(patch(model), lora)
    expected = sample(styled)
    monkeypatch.setattr(pipeline, "quantize_layer", None)
    for rebuilt in (styled.deepclone_multigpu(styled.load_device), styled.clone(force_deepcopy=True)):
        assert not set(rebuilt.model.modules()) & set(styled.model.modules())
        assert torch.equal(sample(rebuilt), expected)
    assert torch.equal(sample(styled), expected)


def test_the_stock_save_node_writes_float_weights_with_the_loras_in(tmp_path):
    model = flux()
    styled = with_lora(patch(model), models.lora(model, strength=0.5))
    expected = sample(styled)
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), styled)
    saved = comfy.sd.load_diffusion_model(str(tmp_path / "saved.safetensors"))
    assert not layers(saved)
    assert models.relative_error(sample(saved), expected) < 0.02


def test_gradients_pass_through_for_lora_training():
    with torch.inference_mode(False):
        gradients = []
        for model in (flux(), patch(flux())):
            comfy.model_management.load_models_gpu([model])
            x = torch.ones(2, 256, device=model.load_device, dtype=torch.bfloat16, requires_grad=True)
            model.get_model_object("diffusion_model.double_blocks.0.img_mlp")(x).sum().backward()
            gradients.append(x.grad)
        comfy.model_management.unload_all_models()
    assert gain(*gradients) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("bypass", [False, True])
def test_the_stock_training_node_sees_the_loss_of_the_float_model(bypass, tmp_path):
    def losses(model):
        settings = {item.id: item.default for item in TrainLoraNode.define_schema().inputs if hasattr(item, "default")}
        settings |= {"model": model, "latents": {"samples": torch.ones(1, 16, 1, 8, 8)}, "steps": 2}
        settings |= {"positive": models.conditioning("wan"), "bypass_mode": bypass, "learning_rate": 0.01}
        torch.manual_seed(0)
        return TrainLoraNode.execute(**{name: [value] for name, value in settings.items()}).result[1]["loss"]

    comfy.utils.save_torch_file(models.state_dict("wan"), str(tmp_path / "wan.safetensors"))
    model = comfy.sd.load_diffusion_model(str(tmp_path / "wan.safetensors"), {"dtype": torch.bfloat16})
    assert losses(patch(model)) == pytest.approx(losses(model), rel=0.02)
