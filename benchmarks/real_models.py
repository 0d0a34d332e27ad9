"""Two small trained encoders with fixed inputs, for measuring quantization error on real weights.

Needs `transformers` and, for its photographs, `scikit-image`. The weights come from the Hugging Face hub on first use.
"""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

Batch = dict[str, torch.Tensor]

T5 = "google/flan-t5-base"
DINO = "facebook/dinov2-small"

_SUBJECTS = (
    "an old fisherman mending a torn green net",
    "a red fox asleep on a pile of birch logs",
    "two children flying a kite shaped like a carp",
    "a rusty delivery robot carrying a basket of lemons",
    "a ballet dancer tying her shoes",
    "a glass teapot with a tiny forest growing inside",
    "a 1967 convertible with the words 'Route 9' painted on its door",
    "a snow leopard and her three cubs",
    "a bowl of ramen with a soft egg and spring onions",
    "an astronaut reading a newspaper",
    "a ruined cathedral overgrown with wisteria",
    "a street musician playing a dented saxophone",
)
_PLACES = (
    "on a foggy pier at dawn",
    "in a crowded night market lit by paper lanterns",
    "beside a frozen lake under the northern lights",
    "in a sunlit greenhouse full of ferns",
    "on the roof of a skyscraper during a thunderstorm",
    "in the middle of a salt desert at noon",
)
_STYLES = (
    "35mm photograph, shallow depth of field, fine grain",
    "loose watercolor on rough paper with ink outlines",
    "isometric 3D render, soft studio lighting, pastel colors",
    "oil painting with thick brush strokes and deep shadows",
    "wide cinematic shot, the camera slowly pans left, muted teal and orange",
    "woodblock print, flat colors, bold black lines",
)
_CALIBRATION_PHOTOS = ("rocket", "hubble_deep_field", "camera", "brick", "retina", "coins")
_HELD_OUT_PHOTOS = ("astronaut", "coffee", "chelsea", "immunohistochemistry")


@dataclass
class RealModel:
    """A float32 encoder on the CPU, with inputs to calibrate on and unrelated ones to measure on."""

    name: str
    module: nn.Module
    calibration: Batch
    held_out: Batch

    def fresh(self) -> nn.Module:
        """A copy to quantize. It shares the float tensors, so replace its layers and never write into them."""
        return copy.deepcopy(self.module, {id(p): p for p in self.module.parameters()})

    def run(self, module: nn.Module, batch: Batch) -> torch.Tensor:
        """The last hidden state of `module` as [tokens, width] in float32, without padding."""
        with torch.no_grad():
            hidden = module(**batch).last_hidden_state.float()
        return hidden[batch["attention_mask"].bool()] if "attention_mask" in batch else hidden.flatten(0, 1)

    @cached_property
    def reference(self) -> torch.Tensor:
        """The float model's output on the held-out inputs."""
        return self.run(self.module, self.held_out)

    def sqnr(self, module: nn.Module) -> float:
        """Signal-to-noise ratio of `module` against the float model on the held-out inputs, in dB."""
        noise = self.run(module, self.held_out) - self.reference
        return float(20 * torch.log10(self.reference.norm() / noise.norm()))


def prompts(count: int, subjects: tuple[str, ...] = _SUBJECTS) -> list[str]:
    parts = random.Random(0).sample(list(itertools.product(subjects, _PLACES, _STYLES)), count)
    return [f"{subject} {place}, {style}" for subject, place, style in parts]


def load_t5(held_out: int = 16, calibration: int = 48) -> RealModel:
    """The flan-t5-base encoder (84 linears) on image prompts of about 40 tokens; the two sets share no subject."""
    from transformers import AutoTokenizer, T5EncoderModel

    tokenizer = AutoTokenizer.from_pretrained(T5)

    def batch(subjects: tuple[str, ...], count: int) -> Batch:
        tokens = tokenizer(prompts(count, subjects), padding=True, return_tensors="pt")
        return {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"]}

    module = T5EncoderModel.from_pretrained(T5).float().eval().requires_grad_(False)
    return RealModel(T5, module, batch(_SUBJECTS[:8], calibration), batch(_SUBJECTS[8:], held_out))


def load_dino(held_out: int = 8, calibration: int = 18, side: int = 224) -> RealModel:
    """dinov2-small (72 linears) on crops of photographs, 257 tokens at 224x224; the two sets share no photograph."""
    from transformers import AutoModel

    module = AutoModel.from_pretrained(DINO).float().eval().requires_grad_(False)
    sets = _crops(_CALIBRATION_PHOTOS, calibration, side), _crops(_HELD_OUT_PHOTOS, held_out, side)
    return RealModel(DINO, module, *sets)


def _crops(photos: tuple[str, ...], count: int, size: int) -> Batch:
    from skimage import data

    rng = random.Random(0)
    crops = []
    for name in itertools.islice(itertools.cycle(photos), count):
        photo = torch.from_numpy(getattr(data, name)())
        height, width = photo.shape[:2]
        photo = photo.reshape(height, width, -1).permute(2, 0, 1).expand(3, -1, -1)
        side = int(min(height, width) * rng.uniform(0.6, 1.0))
        top, left = rng.randint(0, height - side), rng.randint(0, width - side)
        crop = photo[None, :, top : top + side, left : left + side] / 255
        crops.append(nn.functional.interpolate(crop, size=size, mode="bilinear", antialias=True))
    # ImageNet statistics, which the model was trained with.
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return {"pixel_values": (torch.cat(crops) - mean) / std}


LOADERS: dict[str, Callable[..., RealModel]] = {"t5": load_t5, "dino": load_dino}
