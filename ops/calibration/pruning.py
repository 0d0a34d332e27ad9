"""Second-order 2:4 pruning with a low-rank correction.

The problem is SparseGPT's (Frantar and Alistarh, 2023) with one more term: find a 2:4 matrix S and a rank-r matrix L
that minimise trace(E H E^T), where E = W - S - L. One pass over the columns fixes each mask before the later ones and L
are known. ADMM lets mask, values and L settle together, and is made of whole-matrix products.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.runtime.memory import row_chunks
from ...kernels.runtime.table import noise
from ..sparsity import magnitude_mask

# The pull towards the 2:4 iterate, beside a Hessian with a unit diagonal. While it is weak the mask moves freely.
_PENALTIES = (0.04, 0.1, 0.25, 0.6, 1.5)
_STEPS = 5


def _product_dtype(device: torch.device) -> torch.dtype:
    # Pruning leaves an error near -15 dB, so bfloat16 products change nothing but the time.
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


def _filter(h: Tensor, penalty: float, dtype: torch.dtype) -> Tensor:
    """H (H + penalty I)^-1, as I - penalty (H + penalty I)^-1."""
    h.diagonal().add_(penalty)
    factor = torch.linalg.cholesky(h)
    h.diagonal().sub_(penalty)
    result = torch.cholesky_inverse(factor).mul_(-penalty)
    result.diagonal().add_(1)
    return result.to(dtype)


def _start_basis(weight: Tensor, rank: int) -> Tensor:
    return torch.linalg.qr(weight @ noise(weight.shape[1], rank).to(weight.device)).Q


def prune(weight: Tensor, h: Tensor, rank: int) -> Tensor:
    """The 2:4 part S of float32 [N, K], for a correction of `rank` that `low_rank` then finds."""
    size = h.diagonal().sqrt()
    h.div_(size).div_(size[:, None])
    weight = weight * size
    dtype = _product_dtype(weight.device)
    sparse, dual = weight * magnitude_mask(weight), torch.zeros_like(weight)
    basis = _start_basis(weight, rank)
    for penalty, previous in zip(_PENALTIES, (_PENALTIES[0], *_PENALTIES), strict=False):
        keep = _filter(h, penalty, dtype)
        dual *= previous / penalty
        for _ in range(_STEPS):
            # Free of the mask, the best S for a given L is `sparse - dual + (gap - L) keep`. Putting that back in
            # leaves for L the top eigenvectors of `gap keep gap^T`, followed here by one subspace iteration a step.
            gap = (weight - sparse).add_(dual)
            move = (gap.to(dtype) @ keep).float()
            if rank:
                basis = torch.linalg.qr(move @ (gap.T @ basis)).Q
                move.addmm_(basis, basis.T @ move, alpha=-1)
            del gap
            dual = move.add_(sparse)
            for rows in row_chunks(*weight.shape):
                sparse[rows] = dual[rows] * magnitude_mask(dual[rows])
            dual -= sparse
        del keep
    h.mul_(size).mul_(size[:, None])
    return sparse.div_(size)


def low_rank(gap: Tensor, h: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """(down [r, K], up [N, r]) whose product is closest to float32 `gap` [N, K] under H."""
    weighted = gap @ h
    basis = _start_basis(weighted, min(rank + 16, *gap.shape))
    for _ in range(4):
        basis = torch.linalg.qr(weighted @ (gap.T @ basis)).Q
    # Eigenvalues come in rising order.
    basis = basis @ torch.linalg.eigh((basis.T @ weighted) @ (gap.T @ basis)).eigenvectors[:, -rank:]
    down = basis.T @ gap
    # An orthonormal basis would put the norm of a whole output row into r numbers, which can overflow float16.
    spread = len(gap) ** 0.5
    return down / spread, basis * spread
