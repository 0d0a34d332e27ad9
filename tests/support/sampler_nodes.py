"""Inputs for the nodes that sample by themselves."""

from support import models


def sampler_settings(family="flux", **changes):
    """What `models.sample` uses."""
    prompts = {"positive": models.conditioning(family), "negative": models.conditioning(family, seed=1)}
    return prompts | {"latent_image": models.latent(family), "steps": 2} | changes
