"""The nodes that the demo adds to its scratch ComfyUI, where this file becomes a pack's __init__.py."""

from typing import Any

import comfy.latent_formats
import comfy.sd
import torch
import torch.nn.functional as F
from comfy_api.latest import ComfyExtension, io

from . import codec

ONE_OF_EACH = "one of each"


class DemoPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        subject = io.Combo.Input("subject", [ONE_OF_EACH, *codec.SUBJECTS])
        return io.Schema("DemoPrompt", "Demo prompt", inputs=[subject], outputs=[io.Conditioning.Output()])

    @classmethod
    def execute(cls, subject: str) -> io.NodeOutput:
        chosen = [index for index, name in enumerate(codec.SUBJECTS) if subject in (name, ONE_OF_EACH)]
        prompt = codec.embed(torch.tensor(chosen))
        return io.NodeOutput([[prompt[:, None], {"pooled_output": prompt}]])


class DemoVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("DemoVAE", "Demo VAE", outputs=[io.Vae.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, dtype=torch.float32)
        vae.first_stage_model.decode = _decode
        return io.NodeOutput(vae)


class DemoModelSize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("DemoModelSize", inputs=[io.Model.Input("model")], is_output_node=True)

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        return io.NodeOutput(ui={"bytes": [model.model_size()]})


def _decode(latent: torch.Tensor) -> torch.Tensor:
    """Enlarged to the 8 pixels a latent cell that ComfyUI's nodes assume for Flux."""
    pictures = codec.to_pictures(comfy.latent_formats.Flux().process_in(latent))
    return F.interpolate(pictures, scale_factor=4, mode="bicubic")


class DemoExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [DemoPrompt, DemoVAE, DemoModelSize]


async def comfy_entrypoint() -> DemoExtension:
    return DemoExtension()
