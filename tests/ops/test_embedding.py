import pytest
import torch

from inference.ops.plan.embedding import EmbeddingOp
from inference.ops.plan.linear import LinearOp

from .steps import FORMATS, error, step_of
from .test_linear import packed


@pytest.mark.parametrize("width", [7, 64, 150])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_sums_word_position_and_type(dtype, width, device):
    words, positions, types = torch.randn(70, width) + 2, torch.randn(9, width), torch.randn(2, width)
    words = words.to(dtype).float() if dtype.is_floating_point else words
    tokens = [(0, 0, 8), (69, 1, 0), (33, 0, 4), (-1, 1, 2), (31, 0, 0)]
    out = torch.randn(6, width)
    expected = out.double()
    for t, (word, kind, position) in enumerate(tokens):
        expected[t] = (expected[t] if word < 0 else 1.5 * words[word].double()) + positions[position] + types[kind]

    out = out.to(device)
    step = step_of([(*token, 0, 0, 0, 0) for token in tokens], device, capacity=6)
    table = packed(words, None, dtype, device, conditioned=True)
    EmbeddingOp()(step, out, table, positions.to(device), types.to(device), scale=1.5)
    assert error(out, expected) < (5e-3 if dtype == torch.int8 else 2e-7)


def test_without_a_word_table_it_adds_to_the_buffer(device):
    out, positions = torch.ones(1, 20, device=device), torch.randn(3, 20, device=device)
    EmbeddingOp()(step_of([(5, 0, 2, 0, 0, 0, 0)], device), out, None, positions)
    assert torch.equal(out[0], positions[2] + 1)


def test_special_rows_survive_int8(device):
    """A padding token's zeros, a row far smaller than the mean, and one that is the mean."""
    words = torch.randn(40, 70) + 2
    words[3], words[5] = 0, 1e-3 * torch.randn(70)
    words[7] = (words.sum(0) - words[7]) / 39
    table, out = packed(words, None, torch.int8, device, conditioned=True), torch.empty(3, 70, device=device)
    EmbeddingOp()(step_of([(word, 0, 0, 0, 0, 0, 0) for word in (3, 5, 7)], device), out, table)
    for rows in out, table.unpack(torch.float32)[[3, 5, 7]]:
        assert (
            not rows[0].any() and error(rows[1], words[5].double()) < 0.01 and error(rows[2], words[7].double()) < 1e-6
        )
    for count in 1, 20:
        x, logits = torch.randn(count, 70) + 1, torch.empty(count, 40, device=device)
        LinearOp()(x.to(device), table, logits)
        assert not logits[:, 3].any() and error(logits[:, 7], x.double() @ words[7].double()) < 1e-5
        assert logits[:, 5].abs().max() < 0.1
