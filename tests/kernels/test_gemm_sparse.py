"""Both 2:4 kernels against the integer reference. Hopper runs both; other cards run the `mma.sp` one."""

import pytest
import torch

from comfyui_w8a8.kernels.gemm.epilogue import Epilogue
from comfyui_w8a8.kernels.gemm.ref import gemm_dense_ref
from comfyui_w8a8.kernels.runtime.device import card
from comfyui_w8a8.kernels.sparse import sparse_hopper, sparse_mma
from comfyui_w8a8.ops import sparsity
from support import kernels

TILES = [*sparse_hopper.TOKENS, (128, 2), (64, 3), (128, 4)]  # the pairs are of the `mma.sp` kernel


@pytest.fixture
def tile(request, monkeypatch):
    """A kernel with its tile, that takes the compressed weight in b's place."""
    config = request.param
    kernel = kernels.row("sparse_hopper" if isinstance(config, int) else "sparse_mma", monkeypatch)
    if isinstance(config, tuple) and config[1] * sparse_mma.stage_bytes(config[0]) > card(kernels.DEVICE).shared_memory:
        pytest.skip("this card has too little shared memory for the tile")
    torch.manual_seed(0)
    return lambda x, x_scale, values, meta, *rest: kernel(x, x_scale, values, *rest, meta, config=config)


def _tiles(configs):
    cases = [pytest.param(config, marks=pytest.mark.gpu, id=str(config)) for config in configs]
    return pytest.mark.parametrize("tile", cases, indirect=True)


every_tile, both_kernels = _tiles(TILES), _tiles([192, (128, 2)])


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda")


def pruned(n, k):
    """A random mask, under which about a third of the groups have fewer than two non-zeros."""
    return codes(n, k) * (sparsity.top2_mask(torch.rand(n, k, device="cuda")) & (torch.rand(n, k, device="cuda") < 0.8))


def ones(count):
    return torch.ones(count, device="cuda")


def fenced(m, n, dtype):
    """An output of NaNs inside a larger buffer, and a check that nothing around it was written."""
    buffer = torch.full((m + 2, n + 16), torch.nan, dtype=dtype, device="cuda")
    return buffer[1:-1, 8:-8], lambda: int(buffer.isnan().sum()) == buffer.numel() - m * n


SHAPES = [
    (1, 32, 128),
    (7, 96, 256),
    (193, 288, 384),
    (385, 544, 640),
    (1000, 1056, 1152),
    (5000, 3616, 256),
    (9000, 2080, 128),
]


@every_tile
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sums_are_exact(tile, dtype):
    for m, n, k in SHAPES:
        x, w = codes(m, k), pruned(n, k)
        out, untouched = fenced(m, n, dtype)
        tile(x, ones(m), *sparsity.compress(w), ones(1), Epilogue(), out)
        assert torch.equal(out, (x.double() @ w.double().T).float().to(dtype)), (m, n, k)
        assert untouched(), (m, n, k)


def check_epilogue(tile, dtype, m, n, k, rank=0, gates=0, residual=False, in_place=False):
    def noise(*shape):
        return torch.randn(shape, device="cuda").to(dtype)

    x, w = codes(m, k), pruned(n, k)
    x_scale, w_scale = (torch.rand(m, device="cuda") + 0.5) / 74, (torch.rand(n, device="cuda") + 0.5) / 47 / k**0.5
    out, untouched = fenced(m, n, dtype)
    epilogue = Epilogue(
        noise(n),
        noise(m, rank) if rank else None,
        noise(n, rank) / rank**0.5 if rank else None,
        noise(gates, 3 * n)[:, n : 2 * n] if gates else None,
        out.copy_(noise(m, n)) if in_place else noise(m, n) if residual else None,
    )
    expected = gemm_dense_ref(x, x_scale, w, w_scale, epilogue, torch.empty(m, n, device="cuda"))
    tile(x, x_scale, *sparsity.compress(w), w_scale, epilogue, out)
    # The product is rounded once before the gate and once after it.
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(
        out.float(), expected, rtol=eps, atol=16 * eps if gates or residual or in_place else 1e-4
    )
    assert untouched()


@both_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_scales_and_bias(tile, dtype):
    check_epilogue(tile, dtype, 411, 608, 384)


@both_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_low_rank_term(tile, dtype):
    for rank in (16, 32, 80, 256):
        check_epilogue(tile, dtype, 411, 608, 384, rank=rank)


@both_kernels
def test_gate_and_residual(tile):
    for gates in (1, 3, 900):
        check_epilogue(tile, torch.bfloat16, 900, 288, 256, gates=gates)
        check_epilogue(tile, torch.bfloat16, 900, 288, 256, gates=gates, in_place=True)
    check_epilogue(tile, torch.bfloat16, 900, 288, 256, residual=True)


@both_kernels
def test_ragged_edges_with_every_term(tile):
    for m, n, k in [(1, 32, 128), (411, 288, 896)]:
        check_epilogue(tile, torch.bfloat16, m, n, k, rank=48, gates=m, residual=True)


@every_tile
def test_every_term_over_several_waves(tile):
    check_epilogue(tile, torch.float16, 4202, 3104, 384, rank=48, gates=2, residual=True)


@both_kernels
@pytest.mark.parametrize(("n", "k"), [(32, 8192), (8192, 128)], ids=["input", "output"])
def test_offsets_past_two_to_the_31(tile, n, k):
    m = (1 << 31) // 8192 + 300
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of free VRAM")
    x, w = codes(m, k), pruned(n, k)
    out = torch.ones(m, n, dtype=torch.bfloat16, device="cuda")
    tile(x, ones(m), *sparsity.compress(w), ones(1), Epilogue(residual=out), out)
    for rows in (slice(0, 600), slice(m // 2 - 300, m // 2 + 300), slice(m - 600, m)):
        assert torch.equal(out[rows], (x[rows].double() @ w.double().T).float().bfloat16() + 1)


@kernels.on("expand_triton")
@pytest.mark.parametrize(("n", "k"), [(1, 8), (3, 40), (67, 384)])
def test_the_zeros_go_back_where_they_were(kernel, kernel_device, n, k):
    keep = sparsity.top2_mask(torch.rand(n, k)) & (torch.rand(n, k) < 0.8)
    dense = (torch.randint(-128, 128, (n, k), dtype=torch.int8) * keep).to(kernel_device)
    assert torch.equal(kernel(*sparsity.compress(dense)), dense)
