import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from inference.batching.step import Step
from inference.cache.recurrent import RecurrentState, StateLinks
from inference.ops.plan.scan import GatedNormOp, ScanOp, ScanWeights
from inference.runtime.abi import TOKEN
from inference.spec import ScanShape

from .steps import target

OFFSET = 5
SHAPES = {
    "delta, odd sizes": ScanShape(True, 4, 2, 13, 7),
    "delta, two blocks of rows": ScanShape(True, 1, 1, 40, 37),
    "mamba": ScanShape(False, 6, 2, 16, 5),
}


def columns(rows, widths):
    return dict(zip(widths, rows.double().split(list(widths.values()), 1), strict=True))


def exact(shape, qkv, projected, weights, state, is_padding):
    """Return one sequence's outputs and its state after each token, by the recurrence in float64."""
    x = columns(qkv, shape.convolved_parts)
    x |= columns(projected[:, shape.channels :].masked_fill(is_padding[:, None], 0), shape.gate_parts)
    outputs, states, state = [], [], state.double()
    for t in range(len(qkv)):
        q, k = (x[name][t].view(shape.key_heads, -1) for name in ("queries", "keys"))
        q, k = (part.repeat_interleave(shape.heads // shape.key_heads, 0) for part in (q, k))
        v, dt = x["values"][t].view(shape.heads, -1), F.softplus(x["time_steps"][t] + weights.time_step_biases)
        state = state * (-dt * weights.decay_rates).exp()[:, None, None]
        if shape.delta_rule:
            q, k = (part / (part.square().sum(1, keepdim=True) + 1e-6).sqrt() for part in (q, k))
            q, u = (
                q / shape.key_size**0.5,
                x["betas"][t].sigmoid()[:, None] * (v - torch.einsum("hvk,hk->hv", state, k)),
            )
        else:
            u = dt[:, None] * v * ~is_padding[t]
        states.append(state := state + u[:, :, None] * k[:, None])
        skipped = 0 if weights.skips is None else weights.skips[:, None] * v
        outputs.append((torch.einsum("hvk,hk->hv", state, q) + skipped).flatten())
    return torch.stack(outputs), states


def random_inputs(shape, count, decay_rates=None):
    rates = torch.rand(shape.heads) if decay_rates is None else torch.tensor(decay_rates)
    weights = ScanWeights(rates, torch.randn(shape.heads), None if shape.delta_rule else torch.randn(shape.heads))
    return torch.randn(count, shape.channels), torch.randn(count, shape.projected_width), weights


def step_of(links, capacity, device):
    step = Step(capacity, 0, device, recurrent=True)
    step.load(np.zeros(len(links.table), TOKEN), links=links)
    return step


def run(device, shape, qkv, projected, weights, links):
    out = torch.full((len(qkv), shape.inner_width), 7.0, device=device)
    weights = ScanWeights(*(None if vector is None else vector.to(device) for vector in vars(weights).values()))
    step = step_of(links, len(qkv), device)
    ScanOp(target(device))(step, shape, qkv.to(device), projected.to(device), weights, OFFSET, out)
    return out.cpu()


def assert_close(actual, expected):
    """The error is relative to the size of a head's values, since each is a sum whose terms may cancel."""
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5 * float(expected.square().mean().sqrt()))


@pytest.mark.parametrize("name", SHAPES)
def test_sequences_in_any_order_match_the_recurrence(name, device):
    shape, lengths = SHAPES[name], [1, 1, 2, 9, 5]
    count, size = sum(lengths), shape.inner_width * shape.key_size
    (qkv, projected, weights), links = random_inputs(shape, count + 1), StateLinks(count)
    links.table["is_padding"] = is_padding = torch.rand(count) < 0.2
    order, sequences = random.Random(0).sample(range(count), count), []
    for index, (start, stop) in enumerate(pairwise(np.cumsum([0, *lengths]).tolist())):
        before = torch.randn(OFFSET + size + 3) * (index % 2)
        after = {n: RecurrentState(torch.full_like(before, 7).to(device)) for n in {1, stop - start}}
        links.add_sequence(order[start:stop], RecurrentState(before.to(device)) if index % 2 else None, after)
        sequences.append((order[start:stop], before[OFFSET:-3].view(shape.heads, shape.value_size, -1), after))

    out = run(device, shape, qkv, projected, weights, links)
    assert (out[count:] == 7).all()
    for tokens, before, after in sequences:
        expected, states = exact(shape, qkv[tokens], projected[tokens], weights, before, is_padding[tokens])
        assert_close(out[tokens], expected)
        for n, state in after.items():
            memory = state.memory.cpu()
            assert_close(memory[OFFSET:-3], states[n - 1].flatten())
            assert (memory[:OFFSET] == 7).all() and (memory[-3:] == 7).all()


@pytest.mark.parametrize("delta_rule", [True, False])
@pytest.mark.parametrize("count", [150, pytest.param(20_000, marks=[pytest.mark.slow, pytest.mark.large])])
def test_decays_near_zero_and_near_one_do_not_drift(count, delta_rule, device):
    shape = ScanShape(delta_rule, 4, 1, 8, 4)
    (qkv, projected, weights), links = random_inputs(shape, count, [1e4, 60.0, 1e-4, 1e-12]), StateLinks(count)
    projected[::7] *= 40  # Time steps near zero, and ones whose exponential overflows.
    links.add_sequence(range(count), None, {})
    out = run(device, shape, qkv, projected, weights, links)
    expected, _ = exact(shape, qkv, projected, weights, torch.zeros(4, 4, 8), torch.zeros(count, dtype=torch.bool))
    errors = (out - expected)[-100:].view(100, 4, 4).norm(dim=(0, 2)) / expected[-100:].view(100, 4, 4).norm(dim=(0, 2))
    assert out.isfinite().all() and errors.max() < 2e-5


@pytest.mark.parametrize("name", SHAPES)
def test_the_kernels_give_the_same_bits_token_by_token_as_in_one_chunk(name, device, request):
    if request.node.callspec.params["device"] == "torch":
        pytest.skip("the torch path multiplies a chunk's tokens as matrices")
    shape = SHAPES[name]
    (qkv, projected, weights), links, state = random_inputs(shape, 4), StateLinks(4), None
    links.add_sequence(range(4), None, {})
    for t, wanted in enumerate(run(device, shape, qkv, projected, weights, links)):
        links, before = StateLinks(1), state
        state = RecurrentState(torch.empty(OFFSET + shape.inner_width * shape.key_size, device=device))
        links.add_sequence([0], before, {1: state})
        assert torch.equal(run(device, shape, qkv[t : t + 1], projected[t : t + 1], weights, links)[0], wanted)


@pytest.mark.parametrize("name", SHAPES)
def test_the_gated_norm_matches_the_formula(name, device):
    shape, links = SHAPES[name], StateLinks(3)
    links.table["is_padding"] = 0, 1, 0
    x, projected = torch.randn(4, shape.inner_width), 3 * torch.randn(4, shape.projected_width)
    gain = torch.randn(shape.inner_width).view(shape.heads if shape.delta_rule else shape.key_heads, -1)
    out = x.to(device, copy=True)
    GatedNormOp(target(device))(step_of(links, 4, device), shape, out, projected.to(device), gain.to(device), 0.1)

    gates = F.silu(columns(projected[:, shape.channels :], shape.gate_parts)["gates"])
    grouped = (x.double() if shape.delta_rule else x * gates).view(4, *gain.shape)
    expected = (grouped / (grouped.square().mean(2, keepdim=True) + 0.1).sqrt() * gain).flatten(1)
    expected = expected * gates if shape.delta_rule else expected
    expected[1], expected[3] = 0, x[3]
    assert_close(out.cpu(), expected)
