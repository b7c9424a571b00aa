import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from inference.batching.step import Step
from inference.cache.recurrent import RecurrentState, StateLinks
from inference.ops.plan.conv import Filters, ShortConvOp
from inference.runtime.abi import TOKEN

from .steps import target

OFFSET = 5


def exact(inputs, weights, before, is_padding):
    """Return one sequence's outputs in float64, and its gated inputs appended to those of the state `before`."""
    input_gate, output_gate, x = inputs.double().masked_fill(is_padding[:, None], 0).chunk(3, 1)
    gated, taps = torch.cat([before.double(), input_gate * x]), len(weights)
    sums = [(gated[t + 1 : t + 1 + taps] * weights.double()).sum(0) for t in range(len(inputs))]
    return torch.stack(sums) * output_gate, gated


def run(device, inputs, weights, links, **options):
    step, out = (
        Step(len(inputs), 0, device, recurrent=True),
        torch.full((len(inputs), weights.shape[1]), 7.0, device=device),
    )
    step.load(np.zeros(len(links.table), TOKEN), links=links)
    ShortConvOp(target(device))(
        step, inputs.to(device), Filters(weights.to(device), **options or {"gated": True}), OFFSET, out
    )
    return out.cpu()


@pytest.mark.parametrize(("taps", "width"), [(1, 8), (3, 37), (4, 600)])
def test_sequences_in_any_order_match_the_formula(taps, width, device):
    rng, lengths = random.Random(taps), [1, 1, 2, 9, 5]
    count = sum(lengths)
    inputs, weights, links = torch.randn(count + 1, 3 * width), torch.randn(taps, width), StateLinks(count)
    links.table["is_padding"] = is_padding = torch.rand(count) < 0.2
    order, sequences = rng.sample(range(count), count), []
    for index, (start, stop) in enumerate(pairwise(np.cumsum([0, *lengths]).tolist())):
        before = torch.randn(OFFSET + taps * width + 3) * (index % 2)
        after = {n: RecurrentState(torch.full_like(before, 7).to(device)) for n in {1, stop - start}}
        links.add_sequence(order[start:stop], RecurrentState(before.to(device)) if index % 2 else None, after)
        sequences.append((order[start:stop], before[OFFSET:-3].view(taps, width), after))

    out = run(device, inputs, weights, links)
    assert (out[count:] == 7).all()
    for tokens, before, after in sequences:
        expected, gated = exact(inputs[tokens], weights, before, is_padding[tokens])
        torch.testing.assert_close(out[tokens].double(), expected, rtol=1e-5, atol=1e-5)
        for n, state in after.items():
            memory = state.memory.cpu()
            assert torch.equal(memory[OFFSET:-3], gated[n : n + taps].float().flatten())
            assert (memory[:OFFSET] == 7).all() and (memory[-3:] == 7).all()


def test_an_ungated_convolution_with_a_bias_and_silu_matches_torch_in_float64(device):
    inputs, weights, bias, links = torch.randn(6, 50), torch.randn(4, 37), torch.randn(37), StateLinks(6)
    links.add_sequence(range(6), None, {})
    x, filters = inputs[:, :37].T.double(), weights.T[:, None].double()
    expected = torch.nn.functional.silu(torch.conv1d(x, filters, bias.double(), padding=3, groups=37))[:, :6].T
    out = run(device, inputs, weights, links, bias=bias.to(device), silu=True)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)


def test_one_token_at_a_time_gives_the_same_bits_as_one_chunk(device):
    inputs, weights, links = torch.randn(6, 3 * 70), torch.randn(3, 70), StateLinks(6)
    links.add_sequence(range(6), None, {})
    expected, state = run(device, inputs, weights, links), None
    for row, wanted in zip(inputs, expected, strict=True):
        links, before, state = StateLinks(1), state, RecurrentState(torch.empty(OFFSET + 3 * 70, device=device))
        links.add_sequence([0], before, {1: state})
        assert torch.equal(run(device, row[None], weights, links)[0], wanted)
