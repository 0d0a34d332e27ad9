"""Loads, samples and saves model files under ComfyUI's own memory flags, which only a new process can set.

python file_modes.py MODEL_FOLDER OUTPUT_FOLDER [ComfyUI flags]
"""

import sys
from pathlib import Path


def run_files(folder, output):
    """By file: the latent with a LoRA, and whether dynamic VRAM can read every layer's codes from the disk."""
    from comfyui_w8a8.nodes.host.files.loading import Options, load_model
    from comfyui_w8a8.nodes.host.files.saving import save_patcher
    from support import models
    from support.patching import layers, sample, with_lora

    def from_disk(model):
        storages = [layer.quant.codes.untyped_storage() for layer in layers(model).values()]
        return all(hasattr(storage, "_comfy_tensor_file_slice") for storage in storages)

    results, options = {}, Options.of(exclude="single_blocks.1")
    for path in sorted(folder.iterdir()):
        model, _ = load_model(path, options)
        on_disk = from_disk(model)
        model = with_lora(model, models.lora(model))
        save_patcher(model, output / f"{path.stem}-before.safetensors")
        latent = sample(model)
        saved, _ = save_patcher(model, output / f"{path.stem}-after.safetensors")
        reloaded = sample(load_model(saved.path, Options())[0])
        results[path.stem] = {"latent": latent, "again": sample(model), "reloaded": reloaded, "on_disk": on_disk}
        if path.stem == "float":
            starts = (load_model(path, options, cache=True) for _ in range(2))
            results["cache"] = [
                (report.notes[-1], from_disk(cached), sample(with_lora(cached, models.lora(cached))))
                for cached, report in starts
            ]
    return results


def main(folder, output, *flags):
    here = Path(__file__).parent  # on the path, its `server` would hide ComfyUI's
    sys.path[:] = [str(here.parent), *(entry for entry in sys.path if Path(entry) != here)]
    from support import bootstrap, vram_modes

    sys.path.insert(0, str(bootstrap.find_comfyui()))
    vram_modes.start_comfyui(flags)
    bootstrap.load_pack()
    import torch

    with torch.inference_mode():
        torch.save(run_files(Path(folder), Path(output)), Path(output, "results.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
