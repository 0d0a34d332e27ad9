"""KSampler's inputs as one value, for the nodes that sample by themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.utils
import latent_preview
from comfy_api.torch_helpers import torch_compile


@dataclass(frozen=True)
class Sampling:
    positive: Any
    negative: Any
    latent_image: dict[str, Any]
    seed: int = 0
    steps: int = 20
    cfg: float = 1.0
    sampler_name: str = "euler"
    scheduler: str = "simple"
    denoise: float = 1.0

    def __post_init__(self) -> None:
        if self.steps < 1 or not 0 < self.denoise <= 1:
            raise ValueError("W8A8: the model has to run, so steps must be at least 1, and denoise above 0.")

    def run(self, model: Any, after_step: Callable[[], None] = lambda: None) -> Any:
        """The samples that KSampler gives, with its progress bar, previews and cancel button."""
        latent = self.latent_image
        ratios = latent.get("downscale_ratio_spacial"), latent.get("downscale_ratio_temporal")
        start = comfy.sample.fix_empty_latent_channels(model, latent["samples"], *ratios)
        noise = comfy.sample.prepare_noise(start, self.seed, latent.get("batch_index"))
        show = latent_preview.prepare_callback(model, self.steps)

        def callback(*state: Any) -> None:
            after_step()
            comfy.model_management.throw_exception_if_processing_interrupted()
            show(*state)

        return comfy.sample.sample(
            model,
            noise,
            *(self.steps, self.cfg, self.sampler_name, self.scheduler, self.positive, self.negative, start),
            denoise=self.denoise,
            noise_mask=latent.get("noise_mask"),
            callback=callback,
            disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
            seed=self.seed,
        )


def observable(model: Any) -> Any:
    """A clone whose layers all run, eagerly, at every step.

    A compiled model would compile again for every hook on a layer, and a step cache skips the layers.
    """
    clone = model.clone()
    for kind, key in product(clone.wrappers, (torch_compile.COMPILE_KEY, "easycache", "lazycache")):
        clone.remove_wrappers_with_key(kind, key)
    # Other packs compile by putting a wrapper in place of the network, or of each block.
    for name, patch in model.object_patches.items():
        clone.object_patches[name] = getattr(patch, "_orig_mod", patch)
    return clone
