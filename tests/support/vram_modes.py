"""Samples model files under ComfyUI's own memory flags, which only a new process can set.

python vram_modes.py MODEL_FOLDER RESULTS BUDGET_BYTES [ComfyUI flags]
"""

import contextlib
import functools
import sys
from pathlib import Path

CASES = (
    "plain",
    "lora",
    "dora",
    "plain again",
    "evicted",
    "hook",
    "small layers",
    "fused",
    "2:4 lora",
    "2:4 dora",
    "prefetched",
    "block ahead",
)


def start_comfyui(flags):
    """What ComfyUI's main.py does about memory, in the same order."""
    sys.argv = ["main.py", *flags]
    import comfy.options

    comfy.options.enable_args_parsing()
    import comfy_aimdo.control
    from comfy.cli_args import args, enables_dynamic_vram

    if enables_dynamic_vram():
        comfy_aimdo.control.init()
        comfy_aimdo.control.set_log_warning()
    if not args.disable_cuda_malloc:
        import cuda_malloc  # noqa: F401
    import comfy.model_patcher

    if enables_dynamic_vram():
        assert comfy_aimdo.control.init_devices([comfy.model_management.get_torch_device().index])
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True


def limit_vram(nbytes):
    import comfy.memory_management
    from comfy_aimdo.model_vbar import ModelVBAR

    from support.patching import replaced, vram_budget

    def capped(prioritize):
        return lambda vbar, *args: (prioritize(vbar, *args), vbar.set_watermark(nbytes))

    return replaced(ModelVBAR, "prioritize", capped) if comfy.memory_management.aimdo_enabled else vram_budget(nbytes)


def run_cases(folder):
    """For each of CASES: the latent, the layers that missed the kernels, and the share of the model that is loaded."""
    import comfy.sd
    import torch

    from support import models
    from support.patching import (
        fetching_a_block_ahead,
        kernel_calls,
        layers,
        patch,
        sample,
        sample_with_hook,
        with_lora,
    )

    def load(family):
        return comfy.sd.load_diffusion_model(f"{folder}/{family}.safetensors", {"dtype": torch.bfloat16})

    def sample_after_eviction(model, steps):
        model.partially_unload(model.offload_device, model.model_size() // 2)
        return sample(model, steps=steps)

    def sample_a_block_ahead(model, steps):
        with fetching_a_block_ahead(model):
            return sample(model, steps=steps)

    source = load("flux")
    patched, lora = patch(source, fuse_blocks=False), models.lora(source)
    pruned = patch(source, backend="sparse", fuse_blocks=False)
    dora = lora | {
        key.replace("lora_up.weight", "dora_scale"): torch.full((len(up), 1), 0.9)
        for key, up in lora.items()
        if "lora_up" in key
    }
    runs = (
        lambda: (patched, sample),
        lambda: (with_lora(patched, lora), sample),
        lambda: (with_lora(patched, dora), sample),
        lambda: (patched, sample),
        lambda: (patched, sample_after_eviction),
        lambda: (patched, lambda model, steps: sample_with_hook(model, lora)),
        lambda: (patch(source, min_features=16, overrides="* = int8_row", fuse_blocks=False), sample),
        lambda: (with_lora(patch(source), lora), sample),
        lambda: (with_lora(pruned, lora), sample),
        lambda: (with_lora(pruned, dora), sample),
        lambda: (patch(load("minimax")), functools.partial(models.sample, family="minimax")),
        lambda: (with_lora(patch(source), lora), sample_a_block_ahead),
    )
    results = {"dynamic": patched.is_dynamic()}
    for case, build in zip(CASES, runs, strict=True):
        model, run = build()
        with kernel_calls() as calls:
            latent = run(model, steps=4)
        missed = [name for name in layers(model) if not calls[name]]
        results[case] = latent, missed, model.loaded_size() / model.model_size()
    return results


def main(folder, output, budget, *flags):
    here = Path(__file__).parent  # on the path, its `server` would hide ComfyUI's
    sys.path[:] = [str(here.parent), *(entry for entry in sys.path if Path(entry) != here)]
    from support import bootstrap

    bootstrap.load_pack()
    sys.path.insert(0, str(bootstrap.find_comfyui()))
    start_comfyui(flags)
    import torch

    with torch.inference_mode(), limit_vram(int(budget)) if int(budget) else contextlib.nullcontext():
        torch.save(run_cases(folder), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
