"""Offloading, size accounting and leaks."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import comfy.model_management
import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from comfyui_w8a8.kernels.runtime import memory
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.nodes.host.layer import QLinear
from comfyui_w8a8.ops.feed import Feed, Sink
from support import models, vram_modes
from support.patching import flux, kernel_calls, layers, patch, sample, vram_budget, with_lora

pytestmark = pytest.mark.usefixtures("inference_mode")

LINEAR = "diffusion_model.single_blocks.0.linear1"  # 256 -> 1792


def real_bytes(model, device=None):
    tensors = [tensor for module in model.model.modules() for tensor in module.buffers(recurse=False)]
    for module in model.model.modules():
        if isinstance(module, QLinear):
            tensors += [*module.quant.tensors().values(), module.bias]
            if module.side is not None:  # a rotated layer comes to keep a rotated copy of `down`
                tensors += [module.side.up, *[module.side.down] * (2 if module.format.rotation else 1)]
        else:
            tensors += module.parameters(recurse=False)
    return sum(t.nbytes for t in tensors if t is not None and device in (None, t.device))


@pytest.mark.parametrize("options", [{}, {"scheme": "int8_block128"}, {"backend": "sparse", "sparse_min_k": 0}])
def test_the_reported_size_is_the_real_one(options):
    patched = patch(flux(), **options)
    plain_size = patched.model_size()
    styled = with_lora(patched, models.lora(patched, rank=40))
    merged = patched.clone()
    merged.add_patches({f"{name}.weight": (torch.ones(layer.weight.shape),) for name, layer in layers(patched).items()})
    for model in (patched, styled, styled.clone(), merged, patched):
        expected = model.model_size()
        comfy.model_management.load_models_gpu([model])
        assert expected == model.model_size() == model.loaded_size() == real_bytes(model)
    assert styled.model_size() > 1.1 * plain_size
    comfy.model_management.unload_all_models()
    assert (styled.loaded_size(), real_bytes(styled)) == (0, plain_size)


@pytest.mark.parametrize("share", [0.7, 0.5, 0.0])
def test_a_partial_load_gives_the_same_latent_within_its_budget(share):
    model = flux()
    styled = with_lora(patch(model), models.lora(model, rank=16))
    expected, budget = sample(styled), share * styled.model_size()
    with vram_budget(budget), kernel_calls() as calls:
        assert torch.equal(sample(styled), expected)
    assert all(calls[name] == 2 for name in layers(styled))
    assert styled.model.model_lowvram
    assert styled.loaded_size() <= max(budget, styled.applied.side_bytes + 50_000)


def test_unloading_a_part_keeps_loras_and_bias_patches():
    model = flux()
    extras = {f"{LINEAR}.diff_b": torch.ones(1792) / 2, f"{LINEAR}.dora_scale": torch.ones(1792, 1)}
    styled = with_lora(patch(model), models.lora(model) | extras)
    expected = sample(styled)
    styled.partially_unload(styled.offload_device, styled.model_size())
    layer = styled.get_model_object(LINEAR)
    assert layer.bias_function
    assert not layer.weight_function
    x = torch.randn(8, 256).to(styled.load_device, layer.dtype)
    offloaded = layer(x)
    assert torch.equal(sample(styled), expected)
    assert not layer.bias_function
    assert models.relative_error(offloaded, layer(x)) < 0.005


def test_ranges_of_tokens_share_one_fetch_of_an_offloaded_layer():
    styled = with_lora(patch(flux()), models.lora(flux()) | {f"{LINEAR}.diff_b": torch.ones(1792)})
    with vram_budget(0):
        comfy.model_management.load_models_gpu([styled])
    layer, fetches = styled.get_model_object(LINEAR), []
    x = noise(80, 256).to(styled.load_device, layer.dtype)
    out, expected = x.new_zeros(80, 1792), torch.cat([layer(part) for part in x.chunk(2)])
    layer.bias_function.append(lambda bias: fetches.append(1) or bias)
    layer.run_all([(Feed(part), Sink(out=rows)) for part, rows in zip(x.chunk(2), out.chunk(2), strict=True)])
    assert len(fetches) == 1
    assert models.relative_error(out, expected) < 0.005


class LargestWideTensor(TorchDispatchMode):
    """The most elements in any result of 32 bits or more: what a fallback would run out of memory on."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.element_size() >= 4:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("backend", ["int_mm", "dequant"])
def test_fallbacks_keep_their_temporaries_within_a_chunk(backend, monkeypatch):
    patched = with_lora(patch(flux(), backend=backend), models.lora(flux()))
    comfy.model_management.load_models_gpu([patched])
    layer, x = patched.get_model_object(LINEAR), noise(2048, 512).to(patched.load_device, torch.bfloat16)
    layer(x[:64], "swiglu")
    monkeypatch.setattr(memory, "CHUNK_ELEMENTS", 1 << 16)
    with LargestWideTensor() as largest:
        layer(x, "swiglu")
    assert 0 < largest.elements <= 1 << 16


def test_fifty_rounds_leave_nothing_behind():
    model = flux()
    lora, schemes, remains, held = models.lora(model), ("int8_convrot", "int8_row"), [], []
    for round_ in range(50):
        patched = with_lora(
            patch(model, scheme=schemes[round_ % 2], exclude="double_blocks", fuse_blocks=round_ < 4), lora
        )
        comfy.model_management.load_models_gpu([patched])
        if round_ % 10 == 0:
            sample(patched, steps=1)
        remains += [weakref.ref(t) for layer in layers(patched).values() for t in (layer.quant.codes, layer.side.up)]
        remains.append(weakref.ref(patched.model))
        if round_ % 3:  # otherwise it is dropped while it is loaded
            comfy.model_management.unload_all_models()
        del patched
        if round_ in (10, 49):
            gc.collect()
            comfy.model_management.cleanup_models()
            held.append(torch.cuda.memory_allocated() if torch.cuda.is_available() else 0)
    assert [ref for ref in remains if ref() is not None] == []
    assert held[1] <= held[0]


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8_convrot", "int4_weight"])
def test_offloaded_weights_are_pinned_and_stream_to_the_same_bits(scheme):
    patched = patch(models.load("flux", hidden_size=1024, num_heads=8), scheme=scheme)
    expected, pinned_before = sample(patched, steps=100), comfy.model_management.TOTAL_PINNED_MEMORY
    with vram_budget(0):
        assert torch.equal(sample(patched, steps=100), expected)
    assert comfy.model_management.NUM_STREAMS > 1
    large = [t for layer in layers(patched).values() for t in layer.quant.tensors().values() if t.nbytes >= 1 << 16]
    assert all(tensor.is_pinned() for tensor in large)
    assert real_bytes(patched, patched.load_device) < patched.model_size() / 20
    comfy.model_management.unload_all_models()
    assert pinned_before >= comfy.model_management.TOTAL_PINNED_MEMORY


MEGABYTE = 1 << 20
# Flags, a limit on the weights in VRAM, and the most of the model that may then be loaded.
MODES = {
    "dynamic": ([], 0, None),
    "dynamic, half": ([], 64 * MEGABYTE, 0.8),
    "dynamic, unpinned, one stream": (["--disable-pinned-memory", "--disable-async-offload"], 32 * MEGABYTE, 0.6),
    "lowvram, half": (["--lowvram", "--disable-dynamic-vram"], 64 * MEGABYTE, 0.6),
    "novram, torch's allocator": (["--novram", "--disable-cuda-malloc"], 0, 0.1),
}


@pytest.fixture(scope="module")
def mode_results(tmp_path_factory):
    """Each mode's finished process and its results file, and what a full load gives."""
    folder = tmp_path_factory.mktemp("modes")
    weights = models.state_dict("flux", hidden_size=1024, num_heads=8, depth=2, depth_single_blocks=4)
    safetensors.torch.save_file(weights, folder / "flux.safetensors")
    safetensors.torch.save_file(models.state_dict("minimax"), folder / "minimax.safetensors")

    def run(mode):
        flags, budget, _ = MODES[mode]
        output = folder / f"{list(MODES).index(mode)}.pt"
        command = [sys.executable, vram_modes.__file__, folder, output, str(budget), *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False), output

    with ThreadPoolExecutor(len(MODES)) as pool, torch.inference_mode():
        running = pool.map(run, MODES)
        expected = vram_modes.run_cases(folder)
        return dict(zip(MODES, running, strict=True)), expected


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_every_memory_mode_gives_the_same_latents_on_the_kernels(mode, mode_results):
    (process, output), expected = mode_results[0][mode], mode_results[1]
    assert process.returncode == 0, process.stderr[-4000:]
    results, most_loaded = torch.load(output), MODES[mode][2]
    assert results["dynamic"] == mode.startswith("dynamic")
    errors = {case: models.relative_error(results[case][0], expected[case][0]) for case in vram_modes.CASES}
    assert errors == dict.fromkeys(vram_modes.CASES, 0.0)
    assert [results[case][1] for case in vram_modes.CASES] == [[]] * len(vram_modes.CASES)
    loaded = results["plain"][2]
    assert loaded > 0.95 if most_loaded is None else loaded < most_loaded
