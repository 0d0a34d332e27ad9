"""What stands in for a text encoder and a VAE in the demo model. Neither has weights."""

import torch
import torch.nn.functional as F

SUBJECTS = ("house", "sailboat", "tree", "face")
PROMPT_WIDTH = 16


def embed(subjects: torch.Tensor) -> torch.Tensor:
    """Indices into SUBJECTS [B] -> one-hot rows [B, PROMPT_WIDTH], used as the text token and the pooled vector."""
    return F.one_hot(subjects, PROMPT_WIDTH).float()


def to_latent(pictures: torch.Tensor) -> torch.Tensor:
    """RGB in -1..1 [B, 3, H, W] -> [B, 16, H/2, W/2]: each 2x2 block of pixels, then four channels of zeros."""
    return F.pad(F.pixel_unshuffle(pictures, 2), (0, 0, 0, 0, 0, 4))


def to_pictures(latent: torch.Tensor) -> torch.Tensor:
    """The inverse of `to_latent`."""
    return F.pixel_shuffle(latent[:, :12], 2)
