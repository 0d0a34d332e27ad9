"""Short ways to do what a graph does with the patch node, and to see what ran."""

import collections
import contextlib
import functools
import itertools
from unittest import mock

import comfy.hooks
import comfy.model_management
import comfy.model_patcher
import comfy.sample
import comfy.sd
import torch

from comfyui_w8a8.nodes.host import residency
from comfyui_w8a8.nodes.host.fused.taping import verify
from comfyui_w8a8.nodes.host.layer import quantized_layers
from comfyui_w8a8.nodes.patch import W8A8Patch
from comfyui_w8a8.ops.eager import EagerRunner
from support import models


def patch(model, **options):
    return W8A8Patch.execute(model, **options).result[0]


def patch_report(model, **options):
    return W8A8Patch.execute(model, **options).result


@functools.cache
def _flux_weights(dtype, seed):
    return models.state_dict("flux", dtype, seed)


def flux(dtype=torch.bfloat16, seed=0):
    """A fresh tiny Flux."""
    weights = {key: value.clone() for key, value in _flux_weights(dtype, seed).items()}
    return comfy.sd.load_diffusion_model_state_dict(weights, model_options={"dtype": dtype})


def sample(model, **settings):
    return models.sample(model, "flux", **settings)


def sample_with_hook(model, lora):
    """The hook is on the positive prompt alone, and drops to a third of its strength halfway."""
    hooks = comfy.hooks.create_hook_lora(lora, 1.0, 0.0)
    keyframes = comfy.hooks.HookKeyframeGroup()
    keyframes.add(comfy.hooks.HookKeyframe(1.0, 0.0))
    keyframes.add(comfy.hooks.HookKeyframe(0.3, 0.4))
    hooks.set_keyframes_on_hooks(keyframes)
    positive = comfy.hooks.set_hooks_for_conditioning(models.conditioning("flux"), hooks)
    latent = models.latent("flux")["samples"]
    start, negative = comfy.sample.prepare_noise(latent, 0), models.conditioning("flux", seed=1)
    return comfy.sample.sample(model, start, 4, 1.5, "euler", "simple", positive, negative, latent, disable_pbar=True)


def with_lora(model, lora, strength=1.0):
    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def layers(model):
    return quantized_layers(model.model)


def gain(change, true_change):
    """How much of `true_change` there is in `change`: 1 for all of it, 0 for none."""
    change, true_change = change.double().flatten(), true_change.double().flatten()
    return float(change @ true_change / (true_change @ true_change))


def replaced(owner, name, wrap):
    """Puts `wrap(original)` in place of an attribute."""
    return mock.patch.object(owner, name, wrap(getattr(owner, name)))


@contextlib.contextmanager
def kernel_calls():
    """Counts the calls that reach a quantized kernel, by layer name and by `(name, fused activation)`.

    Those that fusion repeats to check itself are left out, since it does that only once in a process.
    """
    calls = collections.Counter()

    def counting(run):
        def counted(runner, feed, *args, **kwargs):
            calls.update((runner.name, (runner.name, feed.prologue.act)))
            return run(runner, feed, *args, **kwargs)

        return counted

    def counting_plain(run_plain):
        def counted(runner, *args):
            before = calls[runner.name]
            y = run_plain(runner, *args)
            if calls[runner.name] == before:  # it took the short way, past `run`
                calls.update((runner.name, (runner.name, None)))
            return y

        return counted

    def uncounted(peeked):
        def peek(x):
            before, value = calls.copy(), peeked(x)
            calls.subtract(calls - before)
            return value

        return peek

    with (
        replaced(EagerRunner, "run", counting),
        replaced(EagerRunner, "run_plain", counting_plain),
        replaced(verify, "peeked", uncounted),
    ):
        yield calls


@contextlib.contextmanager
def fetching_a_block_ahead(model):
    """Each block of a Flux starts the copies of the next one."""
    network = model.model.diffusion_model

    def fetch(block, *_):
        residency.prefetch(quantized_layers(block).values(), model.load_device, 1 << 28)

    with contextlib.ExitStack() as hooks:
        for block, following in itertools.pairwise([*network.double_blocks, *network.single_blocks]):
            hooks.enter_context(block.register_forward_pre_hook(functools.partial(fetch, following)))
        yield


def _place_by_hand(patcher, device, *_, **__):
    """Loads as packs do that choose each module's device themselves: key by key, and never through `load`."""
    if patcher.model.current_weight_patches_uuid != patcher.patches_uuid:
        patcher.unpatch_model(patcher.offload_device)
        patcher.model.to(device)
        for key in list(patcher.patches):
            patcher.patch_weight_to_device(key, device_to=device)
    patcher.patch_model(load_weights=False)
    patcher.model.current_weight_patches_uuid, patcher.model.device = patcher.patches_uuid, device


@contextlib.contextmanager
def loading_by_hand(instead_of):
    """Replaces the patcher's `partially_load`, or `model_use_more_vram`, which calls it."""
    owner, place = comfy.model_patcher.ModelPatcher, _place_by_hand
    if instead_of == "model_use_more_vram":
        owner, place = comfy.model_management.LoadedModel, lambda own, *_, **__: _place_by_hand(own.model, own.device)
    comfy.model_management.unload_all_models()
    with replaced(owner, instead_of, lambda _: place):
        yield
    comfy.model_management.unload_all_models()  # or ComfyUI would patch the float weights a second time


@contextlib.contextmanager
def vram_budget(nbytes):
    """Has ComfyUI keep at most `nbytes` of each model on the load device, even if that is the CPU."""

    def limited(load):
        return lambda loaded, _=0, **kwargs: load(loaded, max(nbytes - loaded.model_loaded_memory(), 0.1), **kwargs)

    comfy.model_management.unload_all_models()
    with replaced(comfy.model_management.LoadedModel, "model_load", limited):
        yield
