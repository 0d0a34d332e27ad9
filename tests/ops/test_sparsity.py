import itertools

import pytest
import torch

from comfyui_w8a8.ops import sparsity


def test_mask_keeps_the_two_largest_and_breaks_ties_towards_the_left():
    groups = list(itertools.product(range(-2, 3), repeat=4))
    mask = sparsity.magnitude_mask(torch.tensor(groups, dtype=torch.float32))
    expected = [sorted(sorted(range(4), key=lambda i: -abs(group[i]))[:2]) for group in groups]
    assert [row.nonzero().flatten().tolist() for row in mask] == expected


def test_the_most_negative_int8_counts_as_large():
    mask = sparsity.magnitude_mask(torch.tensor([[1, 2, -128, 3]], dtype=torch.int8))
    assert mask.tolist() == [[False, False, True, True]]


def test_stored_bytes_follow_the_documented_layout():
    values, meta = sparsity.compress(torch.tensor([[5, 0, 0, 6, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 9, 0]], dtype=torch.int8))
    assert values.tolist() == [[5, 6, 7, 8, 0, 0, 0, 9]]
    assert meta.tolist() == [[0b1001_1100, 0b1000_0100]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bfloat16, torch.float32])
def test_round_trip_with_full_short_and_empty_groups(dtype, monkeypatch):
    monkeypatch.setattr("comfyui_w8a8.kernels.runtime.memory.CHUNK_ELEMENTS", 5 * 64)
    keep = sparsity.top2_mask(torch.rand(33, 64)) & (torch.rand(33, 64) < 0.7)
    matrix = (torch.randint(1, 100, (33, 64)) * keep).to(dtype)
    values, meta = sparsity.compress(matrix)
    assert sparsity.is_valid_meta(meta)
    assert torch.equal(sparsity.expand(values, meta), matrix)
    assert torch.equal(sparsity.expand(values[7:20], meta[7:20]), matrix[7:20])


def test_int8_storage_is_five_eighths_of_dense():
    values, meta = sparsity.compress(torch.zeros(32, 128, dtype=torch.int8))
    assert values.nbytes + meta.nbytes == 32 * 128 * 5 // 8


def test_an_explicit_mask_decides_what_is_kept():
    matrix = torch.randint(0, 16, (8, 32), dtype=torch.uint8)
    mask = sparsity.top2_mask(torch.rand(8, 32))
    assert torch.equal(sparsity.expand(*sparsity.compress(matrix, mask)), matrix * mask)


def test_one_overfull_group_is_noticed():
    weight = torch.randn(16, 32)
    weight *= sparsity.magnitude_mask(weight)
    assert sparsity.is_two_four(weight)
    weight[15, 28:31] = 1
    assert not sparsity.is_two_four(weight)
    with pytest.raises(ValueError, match="not 2:4"):
        sparsity.compress(weight)


def test_only_ascending_nibbles_are_valid():
    valid = {n for n in range(16) if sparsity.is_valid_meta(torch.tensor([[n << 4 | 0b0100]], dtype=torch.uint8))}
    assert valid == {0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110}


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="multiple of 8"):
        sparsity.compress(torch.zeros(4, 12))
    with pytest.raises(ValueError, match="a quarter as wide"):
        sparsity.expand(torch.zeros(4, 16), torch.zeros(4, 2, dtype=torch.uint8))
    assert sparsity.shape_obstacle(3072, 640) is None
    assert "not 320" in sparsity.shape_obstacle(3072, 320)
    assert "not 200" in sparsity.shape_obstacle(200, 640)
