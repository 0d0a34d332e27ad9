import pytest
import torch

from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops import qk_rope as ops
from support.kernels import on


def by_complex_numbers(x, weight, eps, angles, halves=False):
    """The formula in float64, sharing nothing with the reference."""
    y = x.double()
    if weight is not None:
        y = y.reshape(*x.shape[:2], -1, weight.numel())
        y = (y / (y.square().mean(-1, keepdim=True) + eps).sqrt() * weight).reshape(x.shape)
    if angles is None:
        return y
    pairs = y.chunk(2, 3) if halves else (y[..., ::2], y[..., 1::2])
    turned = torch.complex(*pairs) * torch.exp(1j * angles.double())
    return torch.cat([turned.real, turned.imag], 3) if halves else torch.view_as_real(turned).flatten(3)


def matrices(angles):
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))


@on("qk_rope_triton", "qk_rope_cuda", "qk_rope_cuda@turing", "qk_rope_torch")
@pytest.mark.parametrize(
    ("q_heads", "k_heads", "head_dim", "norm", "table", "halves", "in_place", "dtype"),
    [
        (24, 24, 128, "head", (2, 1), False, True, torch.bfloat16),  # Flux
        (40, 0, 128, "all", (1, 1), False, False, torch.float16),  # Wan
        (5, 0, 128, "all", None, False, True, torch.float32),
        (6, 2, 96, "head", (1, 1), False, True, torch.float32),  # Lumina
        (1, 1, 16, "head", None, False, True, torch.float16),
        (16, 16, 128, "head", (1, 1), True, True, torch.bfloat16),  # Anima
        (32, 32, 64, "all", (2, 32), True, False, torch.bfloat16),  # LTX-2
        (3, 3, 40, "head", (1, 3), True, True, torch.float32),
        (9, 9, 128, None, (1, 9), False, False, torch.float16),
        (3, 0, 72, None, None, False, False, torch.bfloat16),  # a copy
    ],
)
def test_matches_the_formula_and_writes_nothing_else(
    kernel, kernel_device, q_heads, k_heads, head_dim, norm, table, halves, in_place, dtype
):
    buffer = noise(2, 7, q_heads + k_heads + 1, head_dim).to(kernel_device, dtype)
    buffer[0, 3] = 0
    target = buffer if in_place else buffer.transpose(1, 2).contiguous().transpose(1, 2)
    before, width = buffer.clone(), head_dim * (q_heads if norm == "all" else 1)
    sources, outs = (x[:, 2:].split([q_heads, k_heads, 1], 2)[: 1 + bool(k_heads)] for x in (buffer, target))
    weights = [norm and noise(width, seed=seed).to(kernel_device, dtype) for seed in (1, 2)]
    operands = list(zip(sources, weights, (1e-6, 0.5), outs, strict=False))
    angles = table and noise(table[0], 7, table[1], head_dim // 2, seed=3).to(kernel_device)
    expected = [by_complex_numbers(*operand[:3], table and angles[:, 2:], halves) for operand in operands]

    kernel(*(*operands, None)[:2], table and matrices(angles)[:, 2:], halves=halves)

    for got, wanted in zip(outs, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5)
    assert torch.equal(target[:, :2], before[:, :2]) and torch.equal(target[:, :, -1], before[:, :, -1])
    assert in_place or torch.equal(buffer, before)


def test_heads_that_are_not_adjacent(kernel_device):
    q = noise(1, 3, 5, 32).to(kernel_device).transpose(1, 2)
    weight = noise(32, seed=1).to(kernel_device)
    expected = by_complex_numbers(q, weight, 1e-6, None)
    ops.qk_rope(q, weight, 1e-6)
    torch.testing.assert_close(q, expected.float())


def test_queries_and_keys_that_start_anywhere_and_differ_in_length(kernel_device):
    q, k = (noise(1, tokens, 65).to(kernel_device)[..., 1:].unflatten(2, (2, 32)) for tokens in (5, 3))
    weight = noise(33, seed=1).to(kernel_device)[1:]
    expected = [by_complex_numbers(x, weight, 1e-6, None).float() for x in (q, k)]
    ops.qk_rope(q, weight, 1e-6, k, weight, 1e-6)
    torch.testing.assert_close([q, k], expected)


def test_rotations_of_the_wrong_length_are_refused(kernel_device):
    q, weight = torch.ones(1, 4, 2, 32, device=kernel_device), torch.ones(32, device=kernel_device)
    with pytest.raises(ValueError, match="do not fit"):
        ops.qk_rope(q, weight, 1e-6, rotations=torch.ones(1, 3, 16, 2, 2, device=kernel_device))


def test_opcheck(kernel_device):
    q, k, weight = (noise(*shape).to(kernel_device) for shape in ((1, 4, 2, 32), (1, 4, 1, 32), (32,)))
    table = matrices(noise(1, 4, 16)).to(kernel_device)
    torch.library.opcheck(ops.qk_rope_op, (q, weight, 1e-6, k, weight, 1e-6, table))


@pytest.mark.gpu
@on("qk_rope_triton", "qk_rope_cuda")
def test_offsets_past_two_to_the_31(kernel):
    buffer = torch.empty(2**31 + 2**21, dtype=torch.float16, device="cuda")
    q = buffer.as_strided((1, 2050, 2, 64), (0, 2**20, 64, 1)).copy_(noise(1, 2050, 2, 64))
    weight = noise(64, seed=1).to(q)
    expected = by_complex_numbers(q, weight, 1e-6, None)
    kernel((q, weight, 1e-6, q), None, None)
    torch.testing.assert_close(q, expected.half())
