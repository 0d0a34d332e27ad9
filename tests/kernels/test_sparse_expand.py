import pytest
import torch

from comfyui_w8a8.kernels.sparse.expand_triton import sparse_expand
from comfyui_w8a8.ops import sparsity


@pytest.mark.parametrize(("n", "k"), [(1, 8), (3, 40), (67, 384)])
def test_the_zeros_go_back_where_they_were(n, k, kernel_device):
    keep = sparsity.top2_mask(torch.rand(n, k)) & (torch.rand(n, k) < 0.8)
    codes = (torch.randint(-128, 128, (n, k), dtype=torch.int8) * keep).to(kernel_device)
    assert torch.equal(sparse_expand(*sparsity.compress(codes)), codes)
