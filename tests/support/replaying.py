"""Things that change during a sampling run, none of which a replay may freeze. Each gives a changed clone."""

import itertools
import logging
import random
import types
from unittest import mock

import comfy.hooks
import comfy.ldm.flux.math
import comfy.model_management
import comfy.sample
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras import nodes_easycache, nodes_nag, nodes_slg

from comfyui_w8a8.nodes.attention import W8A8Attention
from support import models, patching

STEPS = 8
PLAIN_KERNEL = types.SimpleNamespace(  # stands for an INT8 one, and shows in the picture
    name="plain", launch=lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v) * 1.25
)


def around_calls(model, act):
    """`act(number of the call, the model, call)` stands in for each call of the model."""
    model, count = model.clone(), itertools.count()

    def wrapper(executor, *args, **kwargs):
        return act(next(count), executor.class_obj, lambda: executor(*args, **kwargs))

    model.add_wrapper(WrappersMP.APPLY_MODEL, wrapper)
    return model


def with_patch(model, name, answer):
    """`answer(number of the call, ...)`. The count shows in the picture, so no call may be left out or made twice."""
    model, count = model.clone(), itertools.count()
    model.set_model_patch(lambda *args, **kwargs: answer(next(count), *args, **kwargs), name)
    return model


def counting_patch(model):
    return with_patch(model, "attn1_patch", lambda n, q, k, v, **_: {"v": v * (1 + n % 5 / 8)})


def patch_that_starts_late(model):
    return with_patch(model, "attn1_patch", lambda n, q, k, v, **_: {"q": q * (n % 3)} if n > 16 else {})


def patch_in_place(model):
    return with_patch(model, "attn1_output_patch", lambda n, out, _: out.mul_(1 + n % 4 / 8))


def patch_that_keeps_tensors(model):
    kept = {}

    def blend(_, out, options):
        place = options["block_type"], options["block_index"], out.shape
        last, kept[place] = kept.get(place, out), out
        return (out + last) / 2

    return with_patch(model, "attn1_output_patch", blend)


def patch_that_reads_the_schedule(model):
    return with_patch(model, "attn1_output_patch", lambda _, out, options: out * float(options["sigmas"][0]))


def attention_override(model):
    model, count = model.clone(), itertools.count()
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda attend, *a, **k: attend(*a, **k) * (1 + next(count) % 3 / 8)
    return model


def nag(model):
    return nodes_nag.NAGuidance.execute(model, 5.0, 0.5, 1.5).result[0]


def skipped_layers(model):
    return nodes_slg.SkipLayerGuidanceDiT.execute(model, 3.0, 0.0, 1.0, "", "1").result[0]


def step_cache(model):
    return nodes_easycache.EasyCacheNode.execute(model, 0.2, 0.5, 0.95, False).result[0]


def lora(model):
    return patching.with_lora(model, models.lora(model), 0.7)


def our_attention(model):
    return W8A8Attention.execute(model, exact_steps=4).result[0]


def hook_from_the_middle(model):
    def act(n, base, call):
        if n < 5:
            return call()
        with base.diffusion_model.single_blocks[0].linear2.register_forward_hook(lambda _, __, y: y * n / 4):
            return call()

    return around_calls(model, act)


def attribute_from_the_middle(model):
    def act(n, base, call):
        with mock.patch.object(base.diffusion_model.pe_embedder, "theta", 10000 if n < 5 else 10 * n):
            return call()

    return around_calls(model, act)


def function_from_the_middle(model):
    def act(n, _, call):
        if n < 5:
            return call()
        with patching.replaced(comfy.ldm.flux.model, "timestep_embedding", lambda f: lambda *a: f(*a) * n / 4):
            return call()

    return around_calls(model, act)


def decorated_function_from_the_middle(model):
    """What torch's decorator makes is torch's own code, which replay trusts."""
    stock, scale = comfy.ldm.flux.model.timestep_embedding, [1.0]
    scaled = torch.no_grad()(lambda *args: stock(*args) * scale[0])

    def act(n, _, call):
        scale[0] = n / 4
        with mock.patch.object(comfy.ldm.flux.model, "timestep_embedding", stock if n < 4 else scaled):
            return call()

    return around_calls(model, act)


def sampler_in_a_step(model):
    def act(n, base, call):
        with mock.patch.object(base, "current_patcher", base.current_patcher):  # which the end of a sampler clears
            shift = models.sample(model, "flux", steps=3).mean() if n == 5 else 0
        return call() + shift

    return around_calls(model, act)


def patch_that_unloads(model):
    def answer(n, out, _):
        if n == 16:
            model.partially_unload(model.offload_device, 0)
        return out * (1 + n % 4 / 8)

    return with_patch(model, "attn1_output_patch", answer)


def weight_from_the_middle(model):
    def act(n, base, call):
        scale = next(base.diffusion_model.single_blocks[1].norm.parameters())
        original = scale.data
        scale.data = original if n < 5 else original * 2
        try:
            return call()
        finally:
            scale.data = original

    return around_calls(model, act)


def eviction(model):
    """Only dynamic VRAM loads them again by itself; otherwise they stream from then on."""

    def act(n, base, call):
        if n == 5:
            base.current_patcher.partially_unload(model.offload_device, model.model_size() // 2)
        return call()

    return around_calls(model, act)


def silent_eviction(model):
    """As when another model needs the room: dynamic VRAM tells nobody."""

    def act(n, base, call):
        for pages in getattr(base, "dynamic_vbars", {}).values() if n == 5 else ():
            pages.free_memory(1 << 40)
            pages.prioritize()
        return call()

    return around_calls(model, act)


def _arguments(model, edit):
    model, count, earlier = model.clone(), itertools.count(), model.model_options.get("model_function_wrapper")

    def wrapper(apply_model, call):
        call = call | {"c": edit(next(count), dict(call["c"]), call["input"])}
        return earlier(apply_model, call) if earlier else apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)
    return model


def new_shapes(model):
    return _arguments(model, lambda n, c, _: c | {"c_crossattn": c["c_crossattn"][:, : 8 if n < 5 else 6]})


def control_net(model):
    def edit(n, c, x):
        residual = torch.full((len(x), 64, 1), n / 8, dtype=torch.bfloat16, device=x.device)
        return c | {"control": {"input": [residual], "output": [residual, None]} if n < 6 else None}

    return _arguments(model, edit)


def option_from_the_middle(model):
    def edit(n, c, _):
        return c | {"transformer_options": c["transformer_options"] | {"rope_options": {"scale_x": 1.0 + (n >= 5)}}}

    return _arguments(model, edit)


CHANGES = (
    *(counting_patch, patch_that_starts_late, patch_in_place, patch_that_keeps_tensors, patch_that_reads_the_schedule),
    *(attention_override, nag, skipped_layers, step_cache, lora, our_attention, hook_from_the_middle),
    *(attribute_from_the_middle, function_from_the_middle, weight_from_the_middle, eviction, silent_eviction),
    *(new_shapes, control_net, option_from_the_middle, decorated_function_from_the_middle, patch_that_unloads),
)


@torch.inference_mode()
def sample(model, family="flux", steps=STEPS, cfg=1.0, hooked=False):
    """The latent, and what the node says of replay. `hooked` adds a LoRA whose strength changes late in the run."""
    positive, negative = models.conditioning(family), models.conditioning(family, seed=1)
    if hooked:
        hooks, keyframes = comfy.hooks.create_hook_lora(models.lora(model), 1.0, 0.0), comfy.hooks.HookKeyframeGroup()
        keyframes.add(comfy.hooks.HookKeyframe(1.0, 0.0))
        keyframes.add(comfy.hooks.HookKeyframe(0.3, 0.7))
        hooks.set_keyframes_on_hooks(keyframes)
        positive = comfy.hooks.set_hooks_for_conditioning(positive, hooks)
    latent, lines = models.latent(family)["samples"], []
    log, listener = logging.getLogger("comfyui_w8a8"), logging.Handler()
    listener.emit = lambda record: lines.append(record.getMessage().removeprefix("W8A8: "))
    with mock.patch.object(log, "handlers", [listener]), mock.patch.object(log, "isEnabledFor", lambda n: n > 10):
        start = comfy.sample.prepare_noise(latent, 0)
        result = comfy.sample.sample(
            model, start, steps, cfg, "euler", "simple", positive, negative, latent, disable_pbar=True, seed=0
        )
    return torch.cat([x.flatten() for x in result.unbind()]).cpu(), [line for line in lines if "replayed" in line]


def mixture(seed, pair, changes=None):
    """Samples a model with replay and one without, under some of the changes. Gives their names and both results."""
    chance = random.Random(seed)
    changes = changes or chance.sample(CHANGES, chance.randint(1, 3))
    settings = {"cfg": chance.choice((1.0, 2.0)), "hooked": chance.random() < 0.2}
    results = []
    for model in pair:
        for change in changes:
            model = change(model)
        results.append(sample(model, **settings))
    return [change.__name__ for change in changes] + [settings], *results
