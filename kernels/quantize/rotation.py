"""The group Hadamard rotation, the same as ComfyUI's ConvRot."""

from __future__ import annotations

import torch
from torch import Tensor

GROUPS = (256, 64, 16)


def rotation_group(features: int) -> int:
    """The largest group that divides `features`, or 0."""
    return next((group for group in GROUPS if features % group == 0), 0)


def check_rotation(group: int, features: int) -> None:
    if group and (group < 4 or group != 4 ** (group.bit_length() // 2)):
        raise ValueError(f"A regular Hadamard rotation needs a group that is a power of 4, not {group}.")
    if group and features % group:
        raise ValueError(f"A rotation group of {group} does not divide {features} features.")


def hadamard(size: int, device: torch.device | str = "cpu") -> Tensor:
    """The regular Hadamard matrix, float32, symmetric and its own inverse: a Kronecker power of the 4x4 one."""
    check_rotation(size, size)
    seed = 0.5 - torch.eye(4, dtype=torch.float32, device=device).flip(0)
    matrix = seed
    while matrix.shape[0] < size:
        matrix = torch.kron(matrix, seed)
    return matrix


def apply_blocks(x: Tensor, block: Tensor) -> Tensor:
    """`x` times the block-diagonal matrix made of copies of `block`, in float32 even under autocast."""
    with torch.autocast(x.device.type, enabled=False):
        return (x.float().reshape(-1, block.shape[0]) @ block.float()).reshape(x.shape)


def rotate(x: Tensor, group: int) -> Tensor:
    """Rotate the last dimension in groups, in float32. Rotating twice gives `x` back; group 0 rotates nothing."""
    if not group:
        return x.float()
    check_rotation(group, x.shape[-1])
    return apply_blocks(x, hadamard(group, x.device))
