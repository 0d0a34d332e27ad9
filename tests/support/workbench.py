"""A server stocked with tiny models, and the sampling graph that most workflow tests need."""

import itertools
import shutil
from pathlib import Path

import safetensors.torch

from . import models
from .graph import Graph
from .server import Server

STAND_IN_NODES = Path(__file__).with_name("stand_in_nodes.py")
_SERIALS = itertools.count()


def stock(server: Server):
    """Gives a server the stand-in nodes and a model file for each family. Call it before the server starts."""
    shutil.copy(STAND_IN_NODES, server.custom_nodes)
    files = {
        ("diffusion_models", "flux"): models.state_dict("flux"),
        ("diffusion_models", "flux2"): models.state_dict("flux2"),
        ("diffusion_models", "wan"): models.state_dict("wan"),
        ("diffusion_models", "flux_for_clip"): models.state_dict("flux", context_in_dim=256, vec_in_dim=256),
        ("loras", "style"): models.lora(models.load("flux"), strength=0.5),
    }
    for (kind, name), tensors in files.items():
        safetensors.torch.save_file(tensors, server.model_path(kind, f"{name}.safetensors"))
    return server


class Workbench(Graph):
    """One workflow. `sample` adds a branch, and `latents` runs them all."""

    def __init__(self, server):
        super().__init__(server.json("/object_info"))
        self.server = server
        self.result = None

    @property
    def our_definitions(self):
        return {name: node for name, node in self.definitions.items() if node["category"] == "W8A8"}

    def load(self, name="flux"):
        return self.add("UNETLoader", unet_name=f"{name}.safetensors")

    def sampling(self, conditioning=None, **changes):
        """The inputs that KSampler, W8A8Calibrate and W8A8Compare have in common."""
        positive = conditioning or self.add("StandInText", text="a house")
        latent = self.add("EmptySD3LatentImage", width=128, height=128)
        return dict(positive=positive, negative=positive, latent_image=latent, steps=2, cfg=1.0) | changes

    def sample(self, model, **changes):
        """A branch that really samples, even if the server has seen the same settings before."""
        inputs = self.sampling(**changes)
        inputs["latent_image"] = self.add("Uncached", latent=inputs["latent_image"], serial=next(_SERIALS))
        return self.add("SaveLatent", samples=self.add("KSampler", model=model, **inputs))

    def run(self):
        self.result = self.server.run(self.nodes)

    def latents(self, *branches):
        self.run()
        files = [self.server.download(self.result.outputs[link[0]]["latents"][0]) for link in branches]
        return [safetensors.torch.load(file)["latent_tensor"] for file in files]

    def text(self, link):
        """What a node showed in the last run."""
        return "\n".join(self.result.outputs[link[0]]["text"])
