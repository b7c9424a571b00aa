import math
from itertools import accumulate

import pytest
import torch

from inference.ops.plan.sample import SampleOp, Sampling, ScaleLogitsOp
from inference.spec import LogitsSpec

from .steps import step_with, target


def pick(logits, sampling, uniform, device):
    out = torch.empty(len(logits), dtype=torch.int64, device=device)
    settings = torch.tensor([sampling.record(each) for each in uniform], dtype=torch.float64, device=device)
    SampleOp(target(device))(logits.to(device, copy=True).contiguous(), settings, out, step_with(len(logits), device))
    return out.tolist()


def intervals(logits, sampling):
    """The (token, start, stop) parts of [0, 1), in Python's floats."""
    tokens = [token for token in range(len(logits)) if token not in sampling.banned]
    if sampling.top_k or sampling.top_p < 1 or sampling.min_p:
        tokens.sort(key=lambda token: -logits[token])
    if 0 < sampling.top_k < len(tokens):
        tokens = [token for token in tokens if logits[token] >= logits[tokens[sampling.top_k - 1]]]
    largest = max(logits[token] for token in tokens)
    weights = [math.exp((logits[token] - largest) / sampling.temperature) for token in tokens]
    nucleus = sampling.top_p * sum(weights)
    before = accumulate(weights, initial=0)
    kept = [(t, w) for t, w, b in zip(tokens, weights, before, strict=False) if b < nucleus and w >= sampling.min_p]
    total = sum(w for _, w in kept)
    stops = accumulate(w / total for _, w in kept)
    return [(token, stop - w / total, stop) for (token, w), stop in zip(kept, stops, strict=True)]


@pytest.mark.parametrize("vocabulary", [1, 50, 3001])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0),
        Sampling(0.7, top_k=5),
        Sampling(1.5, top_k=200, top_p=0.9),
        Sampling(1.0, top_p=0.8),
        Sampling(1.0, top_p=1e-9),
        Sampling(2.0, min_p=0.1),
        Sampling(0.9, top_k=10**6, top_p=0.95, min_p=0.01, banned=(3, 7, 99999)),
    ],
    ids=repr,
)
def test_each_uniform_number_picks_the_token_whose_share_holds_it(sampling, vocabulary, device):
    logits = torch.randn(vocabulary) * 3 - 40
    wide = [part for part in intervals(logits.tolist(), sampling) if part[2] - part[1] > 1e-4]
    probes = [*wide[:3], wide[len(wide) // 2], *wide[-2:]]
    uniform = [start + share * (stop - start) for _, start, stop in probes for share in (0.1, 0.9)]
    expected = [token for token, *_ in probes for _ in range(2)]
    assert pick(logits.expand(len(uniform), -1), sampling, uniform, device) == expected


def test_greedy_takes_the_first_largest_that_is_not_banned(device):
    logits = torch.randn(2, 1000)
    logits[0, [999, 400, 130]] = 9
    logits[1, [5, 999]] = torch.tensor([9.0, 8.0])
    assert pick(logits, Sampling(banned=(5,)), [0, 0], device) == [130, 999]


def test_ties_with_the_kth_logit_stay(device):
    logits = torch.tensor([0.0, -9, 0, 0, -9]).expand(3, -1)
    assert pick(logits, Sampling(1.0, top_k=2), [0.1, 0.5, 0.999999], device) == [0, 2, 3]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0), Sampling(1.0, top_k=3), Sampling(1e-30, top_p=0.5)])
def test_rows_without_a_distribution_give_minus_one(sampling, device):
    logits = torch.full((4, 300), -torch.inf)
    logits[1:, 7] = 1
    logits[1, 200], logits[2, 200] = torch.nan, torch.inf
    assert pick(logits, sampling, [0.999999999] * 4, device) == [-1, -1, -1, 7]


@pytest.mark.parametrize(("scale", "cap"), [(0.25, 0.0), (1.0, 30.0), (3.0, 0.5)])
def test_logits_are_scaled_and_capped_on_the_steps_rows(scale, cap, device):
    row = torch.cat([torch.logspace(-6, 4, 300), -torch.logspace(-6, 4, 33), torch.tensor([0, torch.inf, torch.nan])])
    expected = cap * torch.tanh(scale * row.double() / cap) if cap else scale * row.double()
    for step, changed in (step_with(2, device, capacity=3), 2), (None, 3):
        ScaleLogitsOp(target(device))(logits := row.repeat(3, 1).to(device), LogitsSpec(scale, cap), step)
        wanted = torch.stack([expected] * changed + [row.double()] * (3 - changed))
        torch.testing.assert_close(logits.cpu().double(), wanted, rtol=1e-6, atol=0, equal_nan=True)
