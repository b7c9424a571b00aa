import pytest
import torch

from inference.ops.plan.latent_attention import LatentHeadsOp, RegroupHeadsOp
from inference.ops.plan.norm import Norm

from .exact import norm64, threads
from .steps import step_with, target

# Tokens, heads, rotated channels, and the size of the latent.
SIZES = pytest.mark.parametrize(("count", "heads", "rotary", "latent"), [(0, 2, 2, 3), (1, 4, 64, 512), (5, 7, 70, 37)])


@SIZES
def test_heads_are_sorted_by_head_and_back(device, count, heads, rotary, latent):
    op, step, rows = RegroupHeadsOp(target(device)), step_with(count, device, count + 1), count + 1
    x = torch.randn(rows, heads, rotary + latent)
    by_head, merged = torch.zeros(rows * heads, latent, device=device), torch.zeros(rows, heads * latent, device=device)
    offsets = torch.full((heads + 1,), -1, dtype=torch.int32, device=device)
    with threads(2):
        op.split(step, x.flatten(1).to(device), rotary, by_head, offsets)
        op.merge(step, by_head, merged)
    expected = x[:count, :, rotary:]
    assert offsets.tolist() == [head * count for head in range(heads + 1)]
    assert torch.equal(by_head.cpu(), torch.cat([*expected.unbind(1), torch.zeros(heads, latent)]))
    assert torch.equal(merged.cpu(), torch.cat([expected.flatten(1), torch.zeros(1, heads * latent)]))


@SIZES
@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_and_the_key_match_float64(device, interleaved, count, heads, rotary, latent):
    rows, gain = count + 1, torch.randn(latent)
    queries, absorbed = torch.randn(rows, heads, 5 + rotary), torch.randn(rows * heads, latent)
    compressed = torch.randn(rows, latent + rotary)
    order = [*range(0, rotary, 2), *range(1, rotary, 2)] if interleaved else list(range(rotary))
    expected = torch.zeros(rows, heads + 1, rotary + latent, dtype=torch.float64)
    for t in range(count):
        for head in range(heads):
            expected[t, head] = torch.cat([queries[t, head, 5:][order], absorbed[head * count + t]])
        normed = norm64(compressed[t, :latent], gain, None, 0.1, centred=False)
        expected[t, heads] = torch.cat([compressed[t, latent:][order], normed])

    inputs = (part.to(device) for part in (queries.flatten(1), absorbed, compressed))
    norm, qkv = Norm("rms_norm", gain.to(device), None, 0.1), torch.zeros(expected.flatten(1).shape, device=device)
    with threads(2):
        LatentHeadsOp(target(device))(step_with(count, device, rows), *inputs, norm, interleaved, qkv)
    torch.testing.assert_close(qkv.cpu().double(), expected.flatten(1), rtol=1e-5, atol=2e-6)
