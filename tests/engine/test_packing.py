"""Token tables of short batches are copies of kept ones, and a mask of ones is recognized by its bytes."""

import pytest
import torch

from inference.batching.packing import Inputs, pack_batch

CPU = torch.device("cpu")


def test_a_batch_leaves_nothing_in_the_next_one_of_its_shape():
    ids, mask = torch.arange(6).view(2, 3), torch.tensor([[0, 1, 1], [1, 1, 0]])
    pack_batch(Inputs(2, 3, ids, mask, positions=ids + 1, types=ids, keep_padding=True), CPU).table["row"] = 7
    expected = [(-1, 0, slot, row, slot, 0, 3) for row in range(2) for slot in range(3)]
    assert pack_batch(Inputs(2, 3, causal=False), CPU).table.tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_padding_is_found_in_a_mask_of_any_dtype_and_layout(dtype):
    mask = torch.ones(3, 2, dtype=dtype).T
    assert pack_batch(Inputs(2, 3, mask=mask), CPU).key_mask is None
    mask[0, 2] = 0
    assert pack_batch(Inputs(2, 3, mask=mask), CPU).key_mask.tolist() == [[True, True, False], [True] * 3]
