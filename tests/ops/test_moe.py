"""The routing, the grouped products and the weighted sum, against each token's own experts in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from inference.ops.plan.linear import LinearOp
from inference.ops.plan.moe import CombineOp, Experts, GroupedLinearOp, RouteOp, Routing, RoutingRule
from inference.ops.plan.norm import Norm
from inference.runtime.plan import GRAPH_ROWS
from inference.spec.mlp import ClampedSwiglu
from inference.weights.layout import PANEL

from .exact import norm64, threads
from .steps import FORMATS, error, step_with, target
from .test_linear import TOLERANCE, held, packed


def route(device, logits, experts, active, normalize, spare=2, **rule):
    """Route the tokens in a step with capacity for `spare` more. Return the step, the padded logits and the routing."""
    step, padded = step_with(len(logits), device, len(logits) + spare), F.pad(logits, (0, 0, 0, spare)).to(device)
    memory = torch.full((len(padded), Routing.row_size(experts, active)), torch.nan, device=device)
    routing = Routing.within(memory, experts, active)
    RouteOp(target(device))(step, padded, routing, RoutingRule(normalize, **rule))
    return step, padded, routing


def stacked(matrices, dtype, device, biases=None):
    """Pack `[1, or 2 if gated, experts, outputs, inputs]` as `Experts`. Also return the matrices to compare with."""
    halves, count, outputs, _ = matrices.shape
    rows = F.pad(matrices, (0, 0, 0, -outputs % PANEL)).flatten(0, 2)
    biases = None if biases is None else F.pad(biases, (0, -outputs % PANEL)).flatten()
    weight = packed(rows, biases, dtype, device, gated=halves == 2)
    matrices = held(rows, weight).unflatten(0, (halves, count, -1))[:, :, :outputs]
    return Experts(weight, count, outputs, LinearOp(target(device))), matrices


def check(device, dtype, logits, active, width=40, inner=20, normalize=False, shared=False, biased=False, swiglu=None):
    """Compare the mixture of experts with float64. The last column of `logits` gates the shared expert."""
    tokens, experts = len(logits), logits.shape[1] - 1
    x, residual, common = torch.randn(3, tokens + 2, width)
    up, down = torch.randn(2, experts, inner, width) / math.sqrt(width), torch.randn(1, experts, width, inner)
    up, down = (matrices.to(dtype).float() if dtype.is_floating_point else matrices for matrices in (up, down))
    up_bias, down_bias = (torch.randn(part.shape[:3]) if biased else None for part in (up, down))
    packed_up, up = stacked(up, dtype, device, up_bias)
    packed_down, down = stacked(down, dtype, device, down_bias)
    gain = torch.randn(width)

    weights, chosen = logits[:, :-1].double().softmax(1).topk(active)
    weights = weights / weights.sum(1, keepdim=True) if normalize else weights
    products = torch.einsum("htaiw,tw->htai", up[:, chosen].double(), norm64(x[:tokens], gain, centred=False))
    gates, values = products + up_bias[:, chosen] if biased else products
    if swiglu:
        gates, values = gates.clamp(max=swiglu.limit), values.clamp(-swiglu.limit, swiglu.limit) + 1
    gated = gates * (gates * (swiglu.alpha if swiglu else 1)).sigmoid() * values
    expected = torch.einsum("ta,tawi,tai->tw", weights, down[0, chosen].double(), gated)
    if biased:
        expected += torch.einsum("ta,taw->tw", weights, down_bias[0, chosen].double())
    expected += logits[:, -1:].double().sigmoid() * common[:tokens] * shared

    step, logits, routing = route(device, logits, experts, active, normalize)
    middle, results = (torch.full((len(x) * active, size), torch.nan, device=device) for size in (inner, width))
    grouped, norm = GroupedLinearOp(target(device)), Norm("rms_norm", gain.to(device), None, 1e-5)
    grouped(x.to(device), packed_up, routing, middle, from_tokens=True, norm=norm, activation=swiglu or "silu")
    grouped(middle, packed_down, routing, results, from_tokens=False)
    out = residual.to(device, copy=True)
    CombineOp(target(device))(step, results, routing, (common.to(device), logits) if shared else None, out, out)
    assert torch.equal(out[tokens:].cpu(), residual[tokens:])
    # There are two products. A handful of outputs may be small by chance, so they count as at least of unit size.
    difference = out[:tokens].cpu() - (expected + residual[:tokens])
    assert difference.norm() <= 2 * TOLERANCE[dtype] * max(expected.norm(), math.sqrt(expected.numel() + 8))


CASES = {
    "one token": (1, [0] * 8, 3, {}),
    "normalized": (5, [0] * 6, 2, {"normalize": True}),
    "top-1": (7, [0] * 4, 1, {"inner": 32}),
    "every expert": (3, [0] * 3, 3, {}),
    "experts with no tokens": (9, [-50, 0, -50, -50, 0, 0, -50], 2, {}),
    "all tokens on one": (27, [0, 0, 50, 0], 1, {"width": 70, "inner": 50}),
    "a shared expert": (4, [0] * 5, 2, {"shared": True}),
    "biases and a clamp": (5, [0] * 4, 2, {"biased": True, "swiglu": ClampedSwiglu(1.3, 0.8)}),
    "more experts than a warp": (3, [0] * 70, 8, {"width": 16, "inner": 8}),
    "no tokens": (0, [0] * 3, 2, {}),
    "more tokens than a graph": (GRAPH_ROWS + 3, [0] * 3, 2, {"width": 16, "inner": 8}),
}


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(case, dtype, device):
    tokens, biases, active, options = CASES[case]
    check(device, dtype, torch.randn(tokens, len(biases) + 1) + torch.tensor([*biases, 0]), active, **options)


@pytest.mark.large
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("tokens", [1, 40])
def test_threads_share_the_experts(tokens, dtype, device):
    with threads(3):
        check(device, dtype, torch.randn(tokens, 6), 2, width=520, inner=200)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [FORMATS[0], FORMATS[-1]], ids=str)
def test_a_tokens_result_depends_on_neither_the_threads_nor_the_other_tokens(dtype, device):
    """The first expert has enough rows for several groups and bands, and they are long enough for several slices."""
    if device.type != "cpu" or target(device).on_torch("linear"):
        pytest.skip("only the CPU kernels promise this")
    x, logits = torch.randn(270, 4200), torch.randn(270, 7) + torch.tensor([9, 0, 0, -50, -2, -2, 0])
    experts = stacked(torch.randn(2, 7, 150, 4200) / 64, dtype, device, torch.randn(2, 7, 150))[0]

    def products(tokens, count):
        routing = route(device, logits[tokens], 7, 2, False, spare=0)[2]
        out = torch.full((len(routing.sources), 150), torch.nan)
        with threads(count):
            GroupedLinearOp(target(device))(x[tokens], experts, routing, out, from_tokens=True, activation="silu")
        return out[routing.places]

    together = products(slice(None), 3)
    assert torch.equal(together, torch.cat([products(slice(t, t + 1), 1) for t in range(len(x))]))
    assert torch.equal(together[5:9], products(slice(5, 9), 5))


@given(
    st.sampled_from(FORMATS),
    st.tuples(st.integers(1, 12), st.integers(1, 3), st.integers(0, 4)),
    st.fixed_dictionaries({"width": st.integers(8, 80), "inner": st.integers(8, 70), "shared": st.booleans()}),
    st.integers(1, 3),
)
def test_any_shape_matches_float64(device, dtype, counts, options, count):
    tokens, active, others = counts
    with threads(count):
        check(device, dtype, torch.randn(tokens, active + others + 1), active, **options)


def test_the_weights_are_exact_and_ties_go_to_the_first(device):
    logits = torch.tensor([[1.0, 3, 3, -2, 3], [-torch.inf, 0, -200, -torch.inf, 0], [1e4, 0, 9999, 0, 0]])
    routing = route(device, logits, 5, 2, False)[2]
    assert routing.chosen[:3].tolist() == [[1, 2], [1, 4], [0, 2]]
    assert routing.offsets.tolist() == [0, 1, 3, 5, 5, 6]
    assert error(routing.weights[:3], logits.double().softmax(1).topk(2).values) < 2e-7


@pytest.mark.parametrize(
    ("experts", "groups", "active_groups", "active", "normalize"),
    [(5, 1, 1, 2, False), (12, 4, 2, 5, True), (70, 2, 1, 34, True), (64, 32, 3, 6, False)],
)
def test_sigmoid_routing_matches_float64(experts, groups, active_groups, active, normalize, device):
    logits, (bias, scales) = torch.randn(5, experts) * 2, torch.randn(2, experts)
    rule = {"groups": groups, "active_groups": active_groups, "epsilon": 0.25, "scale": 2.5}
    rule |= {"selection_bias": bias.to(device), "expert_scales": scales.to(device)}
    routing = route(device, logits.clone(), experts, active, normalize, sigmoid=True, **rule)[2]
    for token, scores in enumerate(logits.double().sigmoid()):
        keys = (scores + bias).tolist()
        ranked = [sorted(run.tolist(), key=lambda e: -keys[e]) for run in torch.arange(experts).chunk(groups)]
        kept = sorted(ranked, key=lambda run: -keys[run[0]] - keys[run[1]])[:active_groups]
        chosen = sorted((expert for run in kept for expert in run), key=lambda e: -keys[e])[:active]
        assert routing.chosen[token].tolist() == chosen
        weights = 2.5 * scores[chosen] * scales[chosen] / (scores[chosen].sum() + 0.25 if normalize else 1)
        assert error(routing.weights[token], weights) < 1e-6


@pytest.mark.parametrize(
    ("value", "rule"),
    [(torch.nan, {}), (torch.inf, {}), (torch.nan, {"sigmoid": True, "groups": 3, "active_groups": 2})],
)
def test_a_token_that_is_not_finite_still_takes_real_experts(value, rule, device):
    logits = torch.randn(3, 6)
    logits[1, 2:4] = value
    routing = route(device, logits, 6, 4, True, **rule)[2]
    assert all(len(set(row) & set(range(6))) == 4 for row in routing.chosen[:3].tolist())
    assert sorted(routing.places[:3].flatten().tolist()) == list(range(12))
    assert routing.weights[:3].isnan().any(1).tolist() == [False, True, False]


def test_a_routing_for_other_experts_is_refused(device):
    routing, x = route(device, torch.randn(1, 4), 4, 1, False, spare=0)[2], torch.ones(1, 8, device=device)
    experts = stacked(torch.ones(1, 3, 8, 8), torch.float32, device)[0]
    with pytest.raises(ValueError, match="routing is for 4 experts"):
        GroupedLinearOp(target(device))(x, experts, routing, x.clone(), from_tokens=True)
