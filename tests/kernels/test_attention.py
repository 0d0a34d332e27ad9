"""The attention kernels against their reference, and against exact attention on inputs that break other 8-bit kernels.

Without a GPU the Triton kernels run in the interpreter and the CUDA ones in the emulator. Heads are independent, so
each head of a call is often a case of its own.
"""

import math

import pytest
import torch

from comfyui_w8a8.kernels.attention import attention_hopper, layout, prepare_cuda
from comfyui_w8a8.kernels.attention.ref import attention_ref
from comfyui_w8a8.kernels.attention.table import ATTENTION, Attention
from comfyui_w8a8.kernels.runtime import memory
from comfyui_w8a8.kernels.runtime.table import noise
from comfyui_w8a8.ops.select import NoKernelError, select
from support import kernels
from support.emulator import emulate
from support.kernels import DEVICE

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ON_CPU = DEVICE.type == "cpu"
CUDA = "attention_mma", "attention_hopper"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaNs in the interpreter


@pytest.fixture(params=["attention_triton", *CUDA])
def kernel(request, monkeypatch):
    if ON_CPU and request.param in CUDA:
        emulate(monkeypatch, "sm_90")
        return kernels.Row(request.param)
    return kernels.row(request.param, monkeypatch)


def gaussian(heads, queries=24, keys=200, head_dim=64, batch=1, kv_heads=None):
    shapes = (heads, queries), (kv_heads or heads, keys), (kv_heads or heads, keys)
    return [noise(batch, *shape, head_dim, seed=seed, device=DEVICE) for seed, shape in enumerate(shapes)]


def exact(q, k, v, mask, scale):
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = q.double() @ k.mT * scale
    if mask is not None:
        logits += (mask.double().log() if mask.dtype is torch.bool else mask.double())[:, None, None]
    return logits.softmax(3) @ v


def error(y, expected):
    """The relative L2 distance of the worst head."""
    distance = (y.double() - expected).flatten(2).norm(dim=2) / expected.double().flatten(2).norm(dim=2).clamp(1e-300)
    return float(distance.max())


def run(kernel, q, k, v, mask=None, scale=None, dtype=BF16, config=None, half_pv=False, limit=0.02):
    """Checks the result against the reference and, within `limit`, against exact attention."""
    operands = q.to(dtype), k.to(dtype), v.to(dtype), mask, scale or q.shape[3] ** -0.5
    y = kernel(*operands, config=config, half_pv=half_pv)
    assert y.shape == q.shape and y.dtype is dtype and y.transpose(1, 2).is_contiguous()
    expected = attention_ref(*operands, half_pv, tile=layout.BLOCK if "hopper" in kernel.name else layout.TILE)
    assert torch.equal(y.isnan(), expected.isnan())
    assert error(y.nan_to_num(), expected.nan_to_num()) < (0.007 if dtype is BF16 else 0.004)
    if limit:
        assert error(y, exact(*operands)) < limit
    return y


@pytest.mark.parametrize("head_dim", [64, 128])
def test_every_tile_with_ragged_lengths(kernel, head_dim):
    """The keys go round each ring, and their logits rise and fall, so that the sums are rescaled on the way."""
    q, k, v = gaussian(1, *((70, 150) if ON_CPU and "triton" in kernel.name else (390, 710)), head_dim)
    q[..., 0] = 4
    k[..., 0] += 24 * torch.linspace(0, math.pi, k.shape[2], device=DEVICE).sin()
    for config in kernel.configs(q.to(BF16), k, v, None, 1.0):
        run(kernel, q, k, v, config=config)


def test_values_beyond_float16_under_flat_attention(kernel):
    q, k, v = gaussian(2)
    run(kernel, q / 100, k, (v + 1) * torch.tensor([1e3, 1e6], device=DEVICE)[:, None, None])


def test_the_rounding_of_values_leaves_no_bias(kernel):
    """Flat attention gives their mean, in which the errors of 200 roundings would be 1%."""
    q, k, v = gaussian(1, batch=2)
    run(kernel, 0 * q, k, v, torch.arange(200, device=DEVICE)[None] % 9 > 0, limit=0.005)


def test_offsets_channel_gains_and_outlier_channels(kernel):
    q, k, v = gaussian(5)
    q[0, 0], k[0, 0] = q[0, 0] + 0.5, k[0, 0] + 30
    q[0, 1, :, :2], k[0, 1, :, :2] = 4 * q[0, 1, :, :1].sign(), 1e4  # all logits are near 1e4 or -1e4
    for head, gain in ((2, 16), (3, 1 / 16)):
        q[0, head, :, :8] *= gain
        k[0, head, :, :8] /= gain
    k[0, 4, :, 5::32] = 4 * k[0, 4, :, 5::32] + 100
    run(kernel, q, k, v)


def test_channels_whose_values_the_sample_misses(kernel):
    q, k, v = gaussian(3, keys=600)
    seen = layout.sampled_tokens(600, DEVICE)
    k[0, 0, seen, :8], k[0, 1, seen, :8] = 0, k[0, 1, seen, :8] / 1e4
    k[0, 2, seen] = 0
    run(kernel, q, k, v)


def test_huge_logits_pick_one_value(kernel):
    _, k, v = gaussian(3)
    q = k[:, :, 3::8] * torch.tensor([1e3, 1e6, 1e12], device=DEVICE)[:, None, None]
    assert error(run(kernel, q, k, v), v[:, :, 3::8]) < 0.01


def test_zero_tiny_and_constant_tensors(kernel):
    q, k, v = gaussian(5)
    q[0, 0], k[0, 1], v[0, 2], k[0, 3] = 0, 0, 0, k[0, 3, 0].clone()
    q[0, 4], k[0, 4], v[0, 4] = q[0, 4] * 1e-38, k[0, 4] * 1e-20, v[0, 4] * 1e-20
    assert not run(kernel, q, k, v + v[:, :, :1])[0, 2].any()


def test_a_nan_shows_where_exact_attention_shows_it(kernel):
    q, k, v = gaussian(3)
    q[0, 0, 3, 5] = k[0, 1, 150, 7] = v[0, 2, 9, 11] = math.nan
    assert torch.equal(run(kernel, q, k, v, limit=None).isnan(), exact(q, k, v, None, 0.125).isnan())


@pytest.mark.parametrize("additive", [False, True])
def test_dropped_keys_count_for_nothing(kernel, additive):
    q, k, v = gaussian(1, keys=300, batch=2)
    keep = torch.ones(2, 300, dtype=torch.bool, device=DEVICE)
    keep[0, 5:256] = keep[1, :128] = keep[1, 200:] = False  # whole tiles at the start, in the middle and at the end
    dropped = torch.tensor([-1e4, torch.finfo(BF16).min, -math.inf] * 100, device=DEVICE)
    mask = torch.where(keep, noise(2, 300, device=DEVICE), dropped).to(BF16) if additive else keep
    expected = exact(q.to(BF16), k.to(BF16), v.to(BF16), mask, 0.125)
    k[:, 0][~keep], v[:, 0][~keep] = 1e30, math.nan
    assert error(run(kernel, q, k, v, mask, limit=None), expected) < 0.02


def test_one_mask_serves_the_batch_and_no_key_gives_zeros(kernel):
    q, k, v = gaussian(1, keys=77, batch=2)
    keep = (noise(77, 2, device=DEVICE) > 0).T[:1]
    run(kernel, q, k, v, keep)
    y = run(kernel, q, k, v, torch.cat([keep, keep & False]), limit=None)
    assert y[0].all() and not y[1].any()


@pytest.fixture
def spoiled_memory(monkeypatch):
    def spoiled(shape, dtype, device):
        return lambda: torch.full(shape, math.nan if dtype.is_floating_point else 127, dtype=dtype, device=device)

    for module in (layout, prepare_cuda, attention_hopper):
        monkeypatch.setattr(module, "allocator", spoiled)


@pytest.mark.parametrize("keys", [1, 4, 77, 127, 129, 257])
def test_short_keys_in_memory_that_is_full_of_nans(kernel, keys, spoiled_memory):
    def among_nans(x):
        around = torch.full((1, 1, x.shape[2] + 256, 80), math.nan, dtype=BF16, device=DEVICE)
        return around[:, :, 128:-128, 8:72].copy_(x)

    run(kernel, *map(among_nans, gaussian(1, keys % 100, keys)))


@pytest.mark.parametrize("kernel", ["attention_hopper"], indirect=True)
@pytest.mark.parametrize(("rounds", "keys"), [(1, 330), (2, 600)])
def test_a_job_that_two_blocks_share_has_the_same_bits(kernel, rounds, keys, spoiled_memory):
    one = [x.to(BF16) for x in gaussian(1, keys=keys, head_dim=128)]
    jobs = kernels.devices.card(DEVICE).processors * (4 * rounds + 1) // 4 + 1
    y = kernel(*(x.expand(jobs, -1, -1, -1) for x in one), None, 128**-0.5)
    assert torch.equal(y, run(kernel, *one).expand_as(y))


@pytest.mark.parametrize(("head_dim", "dtype"), [(40, BF16), (80, BF16), (160, F32), (256, F32)])
def test_head_dims(kernel, head_dim, dtype):
    q, k, v = gaussian(1, keys=77, head_dim=head_dim)
    if "hopper" in kernel.name and head_dim > 128:
        assert not kernel.configs(q, k, v, None, 1.0)
    else:
        run(kernel, q, k, v, dtype=dtype)


def test_the_largest_possible_scores(kernel):
    """Channel 0 alone rotates into codes that are all 127 or -127."""
    q, k, v = gaussian(1, keys=64, head_dim=128 if "hopper" in kernel.name else 256)
    q[..., 1:], k[..., 1:] = 0, 0
    run(kernel, q, k.sign(), v, scale=1.0, dtype=F32 if q.shape[3] == 256 else BF16)


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(2, 4, 2), (1, 8, 1)])
def test_grouped_heads_in_views_of_one_projection(kernel, batch, heads, kv_heads):
    both = noise(batch, 50, heads + 2 * kv_heads, 64, dtype=BF16, device=DEVICE).transpose(1, 2)
    q, k, v = both.split([heads, kv_heads, kv_heads], 1)
    q[:, -1, :, :8] *= 16  # balancing must see the last head of a group too
    k[..., :8] /= 16
    run(kernel, q, k, v)


def test_any_strides_and_a_negative_scale(kernel):
    q, k, v = (x.to(BF16) for x in gaussian(1, keys=50, batch=2))
    off_16_bytes = torch.cat([q, q], 3)[..., 1:65]
    run(kernel, off_16_bytes, k[:1].expand(2, -1, -1, -1), v.mT.contiguous().mT, scale=-0.1)


def test_half_pv_keeps_what_an_attention_sink_leaves(kernel):
    q, k, v = gaussian(1, keys=330, head_dim=128)
    if "hopper" in kernel.name:
        assert not kernel.configs(q, k, v, None, 1.0, half_pv=True)
        return
    q[..., 0], k[..., 0], v = 8, 0, v * 1e4
    k[:, :, 100], v[:, :, 100] = 0, 0
    k[:, :, 100, 0] = 16  # it takes 99% of the weight
    assert error(attention_ref(q, k, v, None, 128**-0.5), exact(q, k, v, None, 128**-0.5)) > 0.5
    run(kernel, q, k, v, dtype=F16, half_pv=True, limit=0.05)


@pytest.mark.parametrize("kernel", ["attention_mma"], indirect=True)
def test_sums_keep_their_precision_over_many_tiles(kernel):
    """This kernel's sums carry a large offset, which must come off every few tiles."""
    q, k, v = gaussian(1, 16, 4096)
    v[:, :, 0] = 200  # the other values get codes of 0, 1 and 2
    operands = q.to(BF16), k.to(BF16), v.to(BF16), None, 0.125
    assert error(kernel(*operands), attention_ref(*operands)) < 0.008


@pytest.mark.skipif(not ON_CPU, reason="it needs the emulator, to run another card's code")
def test_the_code_of_older_cards(monkeypatch):
    """Turing has its own MMAs and copies, and rounds probabilities as the A100 does."""
    emulate(monkeypatch, "sm_75")
    run(kernels.Row("attention_mma"), *gaussian(1), dtype=F16)


def test_a_card_without_triton_gets_a_cuda_kernel_that_passes_the_self_check(monkeypatch):
    if ON_CPU:
        emulate(monkeypatch, "sm_90")
        monkeypatch.setattr("comfyui_w8a8.kernels.runtime.nvrtc.obstacle", lambda: None)
    elif not kernels.devices.card(DEVICE).sm:
        pytest.skip("needs an NVIDIA card")
    kernels.forget_choices(monkeypatch)
    monkeypatch.setenv("W8A8_DISABLE", "triton")
    problem = Attention(1, 24, 24, 4608, 4608, 64, BF16)
    name, _, warnings = select(ATTENTION, problem, DEVICE)
    assert name in CUDA and not warnings
    for unfit in ({"head_dim": 512}, {"head_dim": 36}, {"kv_heads": 5}, {"keys": 0}, {"dtype": torch.float64}):
        with pytest.raises(NoKernelError):
            select(ATTENTION, problem._replace(**unfit), DEVICE)


def test_the_reference_works_in_chunks_and_meets_the_error_of_its_recipe(monkeypatch):
    q, k, v = (x.to(BF16).float() for x in gaussian(1, 64, 32760, 128))  # bfloat16's grid biases the rounding of v
    expected, whole = exact(q, k, v, None, 128**-0.5), attention_ref(q, k, v, None, 128**-0.5)
    assert error(whole, expected) < 0.016
    assert error(attention_ref(q, k, v, None, 128**-0.5, half_pv=True), expected) < 0.012
    monkeypatch.setattr(memory, "CHUNK_ELEMENTS", 1)
    assert error(attention_ref(q, k, v, None, 128**-0.5), whole) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("half_pv", [False, True])
def test_a_full_card_gives_the_same_bits_each_time(kernel, head_dim, masked, half_pv):
    q, k, v = (x.to(BF16) for x in gaussian(12, 4100, 4100, head_dim))
    mask = torch.arange(4100, device=DEVICE)[None] % 1000 < 700 if masked else None
    for config in kernel.configs(q, k, v, mask, 1.0, half_pv=half_pv):
        y = run(kernel, q, k, v, mask, config=config, half_pv=half_pv)
        for _ in range(5):
            assert torch.equal(kernel(q, k, v, mask, head_dim**-0.5, config=config, half_pv=half_pv), y)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [200_000, 300_001])
def test_very_many_keys(kernel, keys):
    q, k, v = gaussian(2, keys=keys, head_dim=128)
    v[0, 1] = v[0, 1, 0].clone()
    assert error(run(kernel, q, k, v)[:, 1:], v[:, 1:, :24].to(BF16)) < 1e-3


def needs_memory(gibibytes):
    torch.cuda.empty_cache()
    if not ON_CPU and torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free memory")


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_inputs_at_offsets_past_32_bits(kernel, axis):
    needs_memory(10)
    operands = gaussian(3, 3, 3, batch=3)
    strides = [9 * 64, 3 * 64, 64, 1]
    strides[axis] = 2**31 - 1024  # it fits 32 bits, and its double does not
    room = torch.empty(2**32 + 8192, dtype=BF16, device=DEVICE)
    run(kernel, *(room.as_strided(x.shape, strides, 2048 * i).copy_(x) for i, x in enumerate(operands)))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(8192, 77), (24, 8192)])
def test_codes_and_outputs_at_offsets_past_32_bits(kernel, queries, keys):
    needs_memory(16)
    one = [x.to(BF16) for x in gaussian(2, queries, keys, 128)]
    y = kernel(*(x.expand(2100, -1, -1, -1) for x in one), None, 128**-0.5)
    assert all(torch.equal(part, y[:1].expand_as(part)) for part in y.split(100))
    assert error(y[-1:], exact(*one, None, 128**-0.5)) < 0.02


@pytest.mark.gpu
def test_on_a_side_stream_and_in_a_cuda_graph(kernel):
    problem = Attention(1, 4, 4, 1000, 1000, 128, BF16, masked=True)
    q, *rest = ATTENTION.example(problem, DEVICE)
    launch = ATTENTION.build(kernel.kernel, kernel.configs(q, *rest)[0], problem, DEVICE)
    expected, late, graph = launch(q, *rest), torch.zeros_like(q), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would read the zeros
        y = launch(late.copy_(q), *rest)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)
    late.zero_()
    with torch.cuda.graph(graph):
        y = launch(late, *rest)
    late.copy_(q)
    graph.replay()
    assert torch.equal(y, expected)
