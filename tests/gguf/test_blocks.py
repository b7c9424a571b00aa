import gguf
import numpy as np
import pytest
import torch

from inference.hf.loading.gguf.blocks import BLOCK_TYPES
from inference.hf.loading.gguf.tensors import FileTensor


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("blocks", [1, 3])
def test_random_bytes_unpack_as_the_gguf_library_dequantizes_them(name, blocks):
    kind = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (200, blocks * block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.quants.dequantize(data, kind))
    finite = expected.isfinite().all(1)  # Random scales may be NaN.
    data, expected = torch.from_numpy(data)[finite], expected[finite]
    assert len(data) > 100
    before = data.clone()

    matrix = FileTensor(name, (len(data), blocks * block_size), data).lazy(torch.float32).matrix
    values = torch.cat([matrix[0:1], matrix[1 : len(data)]])
    if matrix.scheme.has_offsets:  # Centering the levels changes the order of the sums.
        assert ((values - expected).abs() <= 1e-6 * expected.abs().amax(1, keepdim=True)).all()
    else:
        assert torch.equal(values, expected)
    assert matrix.groups(slice(0, len(data))).codes.max() == 2**matrix.scheme.bits - 1
    assert torch.equal(data, before)


def test_interleaved_rows_can_be_read_from_any_row():
    values = torch.randn(10, 4)
    even, odd = (FileTensor("F32", (5, 4), values[first::2].contiguous().view(torch.uint8)) for first in (0, 1))
    lazy = even.interleave(odd).lazy(torch.float32)
    for rows in slice(0, 10), slice(1, 4), slice(3, 9), slice(4, 5):
        assert torch.equal(lazy[rows], values[rows])
