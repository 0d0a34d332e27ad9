"""A sampler's inputs as one value, for the nodes that sample by themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
import latent_preview
from comfy_api.torch_helpers import torch_compile
from torch import Tensor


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
    sigmas: Tensor | None = None  # in place of steps, scheduler and denoise
    sampler: Any = None  # in place of sampler_name
    noise: Any = None  # in place of seed

    def __post_init__(self) -> None:
        if self.sigmas is not None:
            if len(self.sigmas) < 2:
                raise ValueError("W8A8: the model has to run, but sigmas holds no step. It needs two values or more.")
        elif self.steps < 1 or not 0 < self.denoise <= 1:
            raise ValueError("W8A8: the model has to run, so steps must be at least 1, and denoise above 0.")

    @property
    def step_count(self) -> int:
        return self.steps if self.sigmas is None else len(self.sigmas) - 1

    @property
    def ends_early(self) -> bool:
        """Whether noise is left at the end, as for the first of two experts."""
        return self.sigmas is not None and float(self.sigmas[-1]) > 0

    def _schedule(self, model: Any) -> Tensor:
        if self.sigmas is not None:
            return self.sigmas
        name = self.sampler_name if self.sampler is None else "euler"  # some named samplers drop a step
        stock = comfy.samplers.KSampler(model, self.steps, model.load_device, name, self.scheduler, self.denoise)
        return cast(Tensor, stock.sigmas)

    def run(self, model: Any, after_step: Callable[[], None] = lambda: None) -> Any:
        """The samples that KSampler or SamplerCustom gives, with its progress bar, previews and cancel button.

        If the schedule ends early, they are the model's last estimate of the finished result, without the noise.
        """
        latent = self.latent_image
        ratios = latent.get("downscale_ratio_spacial"), latent.get("downscale_ratio_temporal")
        start = comfy.sample.fix_empty_latent_channels(model, latent["samples"], *ratios)
        if self.noise is None:
            seed, noise = self.seed, comfy.sample.prepare_noise(start, self.seed, latent.get("batch_index"))
        else:
            seed, noise = self.noise.seed, self.noise.generate_noise(latent | {"samples": start})
        last: dict[str, Any] = {}
        show = latent_preview.prepare_callback(model, self.step_count, last)

        def callback(*state: Any) -> None:
            after_step()
            comfy.model_management.throw_exception_if_processing_interrupted()
            show(*state)

        sampler = comfy.samplers.sampler_object(self.sampler_name) if self.sampler is None else self.sampler
        samples = comfy.sample.sample_custom(
            *(model, noise, self.cfg, sampler, self._schedule(model), self.positive, self.negative, start),
            noise_mask=latent.get("noise_mask"),
            callback=callback,
            disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
            seed=seed,
        )
        if not last:
            name = self.sampler_name if self.sampler is None else "that is wired in"
            raise ValueError(
                f"W8A8: the sampler {name} made no step with this schedule, so there is nothing to measure. "
                "Give it more steps, or choose another sampler."
            )
        if not self.ends_early:
            return samples
        estimate = last["x0"]
        if samples.is_nested and not estimate.is_nested:
            estimate = type(samples)(comfy.utils.unpack_latents(estimate, [part.shape for part in samples.unbind()]))
        return model.model.process_latent_out(estimate.cpu())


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
