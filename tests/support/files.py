"""The loader and save nodes over a temporary folder, and models in the key names of other tools."""

import comfy.sd
import comfy.utils
import folder_paths
import torch

from comfyui_w8a8.nodes.loader import W8A8Loader
from comfyui_w8a8.nodes.save import W8A8Save
from support import layouts


class Folder:
    """ComfyUI's model folder and its output folder."""

    def __init__(self, root):
        self.models, self.output = root / "models", root / "output"
        self.models.mkdir()
        self.output.mkdir()

    def write(self, tensors, metadata=None, prefix=""):
        return layouts.save(self.models / f"{len(list(self.models.iterdir()))}.safetensors", tensors, metadata, prefix)

    def load(self, path, **options):
        """The model and the report."""
        return W8A8Loader.execute(path.name, **options).result

    def save(self, model, prefix="saved"):
        before = set(self.output.rglob("*.safetensors"))
        self.message = W8A8Save.execute(model, prefix).ui.as_dict()["text"][0]
        (path,) = set(self.output.rglob("*.safetensors")) - before
        return path


def folder(tmp_path, monkeypatch):
    """The body of a fixture."""
    made = Folder(tmp_path)
    paths = [str(made.models), str(made.output)], folder_paths.supported_pt_extensions
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", paths)
    monkeypatch.setattr(folder_paths, "output_directory", str(made.output))
    with torch.inference_mode():
        yield made


def stock(tensors):
    return comfy.sd.load_diffusion_model_state_dict({key: value.clone() for key, value in tensors.items()})


def flux_in_diffusers_names(state):
    """With separate q, k and v, and the halves of the last modulation swapped."""
    result = {}
    shape = {"depth": 1, "depth_single_blocks": 2, "hidden_size": 256}
    for theirs, ours in comfy.utils.flux_to_diffusers(shape).items():
        key, window, *change = (ours, None) if isinstance(ours, str) else ours
        flux2_only = any(word in theirs for word in ("linear_in", "linear_out", "qkv_mlp", "to_out.weight"))
        if key in state and not flux2_only:
            tensor = state[key] if window is None else state[key].narrow(*window)
            result[theirs] = change[0](tensor) if change else tensor
    return result
