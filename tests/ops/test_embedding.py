import pytest
import torch

from inference.ops.plan.embedding import EmbeddingOp
from inference.ops.plan.linear import LinearOp

from .steps import CACHE_FORMATS, error, step_of, target
from .test_linear import packed


@pytest.mark.parametrize("width", [7, 64, 150])
@pytest.mark.parametrize(
    ("dtype", "split"), [*((dtype, False) for dtype in CACHE_FORMATS), (torch.int8, True)], ids=str
)
def test_sums_token_position_and_type(dtype, split, width, device):
    embeddings, positions, types = torch.randn(70, width) + 2, torch.randn(9, width), torch.randn(2, width)
    embeddings = embeddings.to(dtype).float() if dtype.is_floating_point else embeddings
    tokens = [(0, 0, 8), (69, 1, 0), (33, 0, 4), (-1, 1, 2), (31, 0, 0)]
    out = torch.randn(6, width)
    expected = out.double()
    for t, (token_id, kind, position) in enumerate(tokens):
        expected[t] = (
            (expected[t] if token_id < 0 else 1.5 * embeddings[token_id].double()) + positions[position] + types[kind]
        )

    out = out.to(device)
    step = step_of([(*token, 0, 0, 0, 0) for token in tokens], device, capacity=6)
    table = packed(embeddings, None, dtype, device, split, mean_centered=True)
    EmbeddingOp(target(device))(step, out, table, positions.to(device), types.to(device), scale=1.5)
    assert error(out, expected) < (5e-3 if dtype == torch.int8 else 2e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("shard", [range(35), range(35, 70)], ids=str)
def test_a_shard_gives_zeros_for_the_other_rows(shard, dtype, device):
    embeddings, ids, initial = torch.randn(70, 20) + 2, [0, 34, 35, 69, -1], torch.randn(5, 20)
    initial[:4] = torch.nan
    expected = embeddings[ids].double() * torch.tensor([token_id in shard for token_id in ids])[:, None]
    expected[4] = 0 if shard.start else initial[4]
    table, out = (
        packed(embeddings[shard.start : shard.stop], None, dtype, device, mean_centered=True),
        initial.to(device),
    )
    step = step_of([(token_id, 0, 0, 0, 0, 0, 0) for token_id in ids], device)
    EmbeddingOp(target(device))(step, out, table, first_id=shard.start)
    assert torch.equal(out.cpu() == 0, expected == 0) and error(out, expected) < (5e-3 if dtype == torch.int8 else 2e-7)


def test_without_token_embeddings_positions_are_added_to_the_buffer(device):
    out, positions = torch.ones(1, 20, device=device), torch.randn(3, 20, device=device)
    EmbeddingOp(target(device))(step_of([(5, 0, 2, 0, 0, 0, 0)], device), out, None, positions)
    assert torch.equal(out[0], positions[2] + 1)


def test_special_rows_survive_int8(device):
    """The special rows are a padding token's zeros, a row far smaller than the mean, and a row equal to the mean."""
    embeddings = torch.randn(40, 70) + 2
    embeddings[3], embeddings[5] = 0, 1e-3 * torch.randn(70)
    embeddings[7] = (embeddings.sum(0) - embeddings[7]) / 39
    table, out = packed(embeddings, None, torch.int8, device, mean_centered=True), torch.empty(3, 70, device=device)
    EmbeddingOp(target(device))(step_of([(token_id, 0, 0, 0, 0, 0, 0) for token_id in (3, 5, 7)], device), out, table)
    for rows in out, table.unpack(torch.float32)[[3, 5, 7]]:
        assert (
            not rows[0].any()
            and error(rows[1], embeddings[5].double()) < 0.01
            and error(rows[2], embeddings[7].double()) < 1e-6
        )
    for count in 1, 20:
        x, logits = torch.randn(count, 70) + 1, torch.empty(count, 40, device=device)
        LinearOp(target(device))(x.to(device), table, logits)
        assert not logits[:, 3].any() and error(logits[:, 7], x.double() @ embeddings[7].double()) < 1e-5
        assert logits[:, 5].abs().max() < 0.1
