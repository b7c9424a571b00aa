import math
import random
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
import torch

from inference.ops.plan.sample import SampleOp, ScaleLogitsOp
from inference.ops.plan.sample_batch import LogitBias, SampleBatch, SampleSettings
from inference.spec import LogitsSpec

from .steps import step_with, target


def sample(logits, rows, device):
    batch = SampleBatch(len(rows), device)
    batch.load(rows)
    SampleOp(target(device))(logits.to(device, copy=True).contiguous(), batch, step_with(len(rows), device))
    return batch.results()


def pick(logits, sampling, uniforms, device):
    return [token for token, _ in sample(logits, [sampling._replace(uniform=u) for u in uniforms], device)]


def intervals(logits, sampling):
    """Return the (token, start, stop) interval of [0, 1) that selects each token, computed in Python's floats."""
    tokens = [token for token in range(len(logits)) if token not in sampling.banned_ids]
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
        SampleSettings(temperature=1.0),
        SampleSettings(temperature=0.7, top_k=5),
        SampleSettings(temperature=1.5, top_k=200, top_p=0.9),
        SampleSettings(temperature=1.0, top_p=0.8),
        SampleSettings(temperature=1.0, top_p=1e-9),
        SampleSettings(temperature=2.0, min_p=0.1),
        SampleSettings(temperature=0.9, top_k=10**6, top_p=0.95, min_p=0.01, banned_ids=(3, 7, 99999)),
    ],
    ids=lambda settings: repr(settings[1:5]),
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
    assert pick(logits, SampleSettings(banned_ids=(5,)), [0, 0], device) == [130, 999]


def test_top_k_keeps_ties_with_the_kth_logit(device):
    logits = torch.tensor([0.0, -9, 0, 0, -9]).expand(3, -1)
    assert pick(logits, SampleSettings(temperature=1.0, top_k=2), [0.1, 0.5, 0.999999], device) == [0, 2, 3]


@pytest.mark.parametrize(
    "sampling",
    [
        SampleSettings(),
        SampleSettings(temperature=1.0),
        SampleSettings(temperature=1.0, top_k=3),
        SampleSettings(temperature=1e-30, top_p=0.5),
    ],
)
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


def processed(logits, settings, biases):
    """Return the logits after penalties, biases, bans and the mask, computed in Python's floats."""
    history = settings.history.tolist()
    in_history, generated, result = set(history), Counter(history[settings.prompt_length :]), []
    for token, logit in enumerate(logits):
        if token in in_history:
            logit = logit * settings.repetition_penalty if logit < 0 else logit / settings.repetition_penalty
        if generated[token]:
            logit -= settings.presence_penalty + generated[token] * settings.frequency_penalty
        allowed = settings.mask is None or int(settings.mask[token // 32]) >> token % 32 & 1
        result.append(logit + biases.get(token, 0) if allowed and token not in settings.banned_ids else -math.inf)
    return result


def check_processing(device, vocabulary, seed):
    """Give each row its own mix of settings, and read the order of its logits by banning its best tokens in turn."""
    rng, logits, rows, expected = random.Random(seed), torch.randn(5, vocabulary) * 2, [], []

    def some_ids(count):
        return [rng.randrange(-2, vocabulary + 2) for _ in range(count)]

    for kind, row in enumerate(logits):
        likely = row.topk(12).indices.tolist()
        history = np.array([*some_ids(vocabulary), *rng.choices(likely, k=30), *some_ids(20)], np.int32)
        biases = {token: rng.uniform(-3, 3) for token in some_ids(vocabulary // 2)} | {likely[1]: -math.inf}
        penalties = {"repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": 0.3}
        options = [
            {},
            penalties | {"history": history, "prompt_length": vocabulary + 10},
            {"bias": LogitBias(biases)},
            {"mask": np.array([rng.getrandbits(32) for _ in range(-(-vocabulary // 32))], np.uint32).view(np.int32)},
        ]
        settings = SampleSettings(**(options[kind] if kind < 4 else options[1] | options[2] | options[3]))
        order = torch.tensor(processed(row.tolist(), settings, biases if settings.bias else {})).argsort(
            descending=True
        )
        rows += [settings._replace(banned_ids=(*order[:rank].tolist(), vocabulary)) for rank in range(4)]
        expected += order[:4].tolist()
    assert [token for token, _ in sample(logits.repeat_interleave(4, 0), rows, device)] == expected


@pytest.mark.parametrize("vocabulary", [40, 333])
def test_penalties_biases_bans_and_masks_follow_their_formulas(vocabulary, device):
    for seed in range(3):
        check_processing(device, vocabulary, seed)


def test_a_bias_of_minus_infinity_bans_an_infinite_logit(device):
    logits = torch.tensor([[0.0, torch.inf, 1.0]])
    assert pick(logits, SampleSettings(bias=LogitBias({1: -math.inf, 1 << 40: 5.0})), [0], device) == [2]


@pytest.mark.parametrize("vocabulary", [20, 3001])
def test_logprobs_are_those_of_the_unprocessed_logits(vocabulary, device):
    logits = (torch.randn(4, vocabulary) * 12).round() / 4 - 40  # With ties.
    logits[3, 2:] = -torch.inf
    best = logits.argmax(1).tolist()
    rows = [
        SampleSettings(num_top_logprobs=20),
        SampleSettings(),
        SampleSettings(0.7, 2.0, banned_ids=(best[2],), num_top_logprobs=0),
        SampleSettings(num_top_logprobs=4),
    ]
    samples, expected = sample(logits, rows, device), logits.double().log_softmax(1)
    assert samples[1].logprobs is None and samples[2].token_id != best[2]
    for row in 0, 2, 3:
        token, (logprob, top_ids, top_logprobs) = samples[row]
        wanted = sorted(range(vocabulary), key=lambda token: -logits[row, token])[: rows[row].num_top_logprobs]
        assert list(top_ids) == wanted
        assert [logprob, *top_logprobs] == pytest.approx(expected[row, [token, *wanted]].tolist(), abs=1e-5)
