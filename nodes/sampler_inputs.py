"""The sampler's sockets and widgets, for the nodes that sample by themselves."""

from __future__ import annotations

import comfy.samplers
from comfy_api.latest import io

from .host.sampling import Sampling


def sampler_inputs() -> list[io.Input]:
    """The fields of `Sampling` that KSampler has, named and ordered as there."""
    names = comfy.samplers.KSampler
    return [
        io.Conditioning.Input("positive", tooltip="A prompt like those that you will use."),
        io.Conditioning.Input("negative", tooltip="The negative prompt."),
        io.Latent.Input("latent_image", tooltip="The latent to start from, at the size that you will use."),
        io.Int.Input(
            "seed",
            default=Sampling.seed,
            min=0,
            max=2**64 - 1,
            control_after_generate=io.ControlAfterGenerate.fixed,
            tooltip="Seeds the noise. A new seed makes this node, and all that follows it, run again.",
        ),
        io.Int.Input("steps", default=Sampling.steps, min=1, max=10000, tooltip="The number of sampling steps."),
        io.Float.Input(
            "cfg", default=Sampling.cfg, min=0.0, max=100.0, step=0.1, tooltip="Guidance, as you set it on KSampler."
        ),
        io.Combo.Input(
            "sampler_name", options=names.SAMPLERS, default=Sampling.sampler_name, tooltip="As on KSampler."
        ),
        io.Combo.Input("scheduler", options=names.SCHEDULERS, default=Sampling.scheduler, tooltip="As on KSampler."),
        io.Float.Input(
            "denoise",
            default=Sampling.denoise,
            min=0.01,
            max=1.0,
            step=0.01,
            optional=True,
            tooltip="Below 1, part of the latent is kept, as in image to image.",
        ),
    ]


def custom_sampler_inputs() -> list[io.Input]:
    """The other fields, named as on SamplerCustomAdvanced."""
    return [
        io.Sigmas.Input("sigmas", optional=True, tooltip="A schedule. Replaces steps, scheduler and denoise."),
        io.Sampler.Input("sampler", optional=True, tooltip="Replaces sampler_name."),
        io.Noise.Input("noise", optional=True, tooltip="Replaces seed."),
    ]
