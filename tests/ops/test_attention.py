import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference import InferenceConfig
from inference.ops.plan.attention import AttentionOp
from inference.ops.plan.heads import AttentionRules, Heads
from inference.ops.plan.rope_and_cache import RopeAndCacheOp, Rotary
from inference.weights.formats import FP16, FP32, Precision

from .exact import FLOATS, threads
from .steps import error, step_of, target

# SDPA on a GPU, and AVX512-BF16, round the queries and the weights to the cache's dtype.
TOLERANCE = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def check(device, dtype, heads, sequences, causal=True, window=0, alibi=False, weights=None):
    """Each sequence is (first key, cached keys, new tokens). Slots outside it hold NaN, and must not be read."""
    capacity = max(map(sum, sequences)) + 3
    keys, values = (torch.full((len(sequences), heads.kv, capacity, heads.size), torch.nan) for _ in range(2))
    tokens = []
    for row, (first, cached, new) in enumerate(sequences):
        end = first + cached + new
        keys[row, :, first:end].normal_()
        values[row, :, first:end].normal_()
        tokens += [(0, 0, 0, row, slot, first, slot + 1 if causal else end) for slot in range(end - new, end)]
    keys, values = keys.to(dtype), values.to(dtype)
    qkv = torch.randn(len(tokens) + 1, heads.qkv_width)
    slopes, scale = torch.rand(heads.queries) / 4, 1.3 * heads.size**-0.5

    expected = torch.zeros(len(qkv), heads.queries, heads.size, dtype=torch.float64)
    owner = (torch.arange(heads.queries) + heads.group_offset) // heads.group
    for t, (*_, row, slot, first, last) in enumerate(tokens):
        seen = torch.arange(max(first, slot - window + 1) if window else first, last)
        query = qkv[t].view(-1, heads.size)[: heads.queries].double()
        scores = scale * torch.einsum("hd,hkd->hk", query, keys[row, owner][:, seen].double())
        scores += slopes[:, None].double() * (seen - slot) * alibi
        expected[t] = torch.einsum("hk,hkd->hd", scores.softmax(1), values[row, owner][:, seen].double())

    out = torch.zeros(len(qkv), heads.queries * heads.size, device=device)
    step = step_of(tokens, device, len(qkv), (keys.to(device), values.to(device)))
    rules = AttentionRules(scale, slopes.to(device) if alibi else None, window)
    precision = Precision.resolve(InferenceConfig(dtype=weights).dtype, dtype, torch.device("cpu"))
    AttentionOp(target(device))(step, 0, heads, qkv.to(device), precision, rules, out)
    assert error(out, expected.flatten(1)) < TOLERANCE[torch.bfloat16 if weights == "int8" else dtype]


CASES = {
    "decode": (Heads(3, 3, 64, 1), [(0, 40, 1), (5, 0, 1), (2, 600, 1)], {}),
    "grouped decode": (Heads(6, 2, 80, 3), [(0, 17, 1), (3, 9, 2)], {"alibi": True}),
    "one KV head": (Heads(12, 1, 16, 12), [(0, 70, 1)], {}),
    "windowed decode": (Heads(2, 2, 128, 1), [(4, 300, 1), (0, 3, 1)], {"window": 270}),
    "prefill": (Heads(2, 2, 64, 1), [(0, 0, 70), (7, 0, 9)], {}),
    "prefill after a cache": (Heads(6, 2, 12, 3), [(2, 45, 23)], {"alibi": True}),
    "windowed prefill": (Heads(2, 1, 24, 2), [(0, 5, 90)], {"window": 8}),
    "encoder": (Heads(2, 2, 32, 1), [(0, 0, 33), (0, 0, 3), (4, 0, 16)], {"causal": False}),
    "share that splits groups": (Heads(5, 2, 20, 3, 1), [(0, 3, 14), (0, 8, 1)], {}),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(case, dtype, device):
    heads, sequences, options = CASES[case]
    check(device, dtype, heads, sequences, **options)


@pytest.mark.large
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("options", [{}, {"window": 111, "alibi": True}, {"causal": False}], ids=str)
def test_steps_long_enough_for_tiles_to_share_their_keys(options, dtype, device):
    with threads(1):
        check(device, dtype, Heads(6, 2, 23, 3), [(3, 130, 201), (0, 0, 37)], **options)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 4)),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40), st.integers(1, 20)), min_size=1, max_size=3),
    st.fixed_dictionaries({"causal": st.booleans(), "window": st.sampled_from([0, 1, 6]), "alibi": st.booleans()}),
    st.integers(1, 3),
)
@pytest.mark.parametrize("weights", ["fp32", "int8"])
def test_any_shape(device, weights, shape, sequences, options, count):
    kv, size, group = shape
    with threads(count):
        check(device, torch.float32, Heads(kv * group, kv, size, group), sequences, **options, weights=weights)


@pytest.mark.parametrize("tokens", [1, 20])
def test_large_fp16_scores_stay_finite_and_uniform(tokens, device):
    keys = torch.full((1, 1, 20, 128), 30.0, dtype=torch.float16, device=device)
    values = torch.randn(1, 1, 20, 128).half().to(device)
    step = step_of([(0, 0, 0, 0, slot, 0, 20) for slot in range(tokens)], device, cache=(keys, values))
    qkv, out = torch.full((tokens, 3 * 128), 30.0, device=device), torch.empty(tokens, 128, device=device)
    AttentionOp(target(device))(
        step, 0, Heads(1, 1, 128, 1), qkv, Precision(FP16, torch.float16), AttentionRules(1.0), out
    )
    assert error(out, values[0, 0].cpu().double().mean(0).expand(tokens, -1)) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("tokens", [3, 20])
def test_a_token_with_no_key_gets_zeros(tokens, device):
    cache = tuple(torch.ones(1, 1, tokens, 8, device=device) for _ in range(2))
    step = step_of([(0, 0, 0, 0, slot, 2, slot + 1) for slot in range(tokens)], device, cache=cache)
    qkv, out = torch.ones(tokens, 24, device=device), torch.full((tokens, 8), torch.nan, device=device)
    AttentionOp(target(device))(
        step, 0, Heads(1, 1, 8, 1), qkv, Precision(FP32, torch.float32), AttentionRules(1.0), out
    )
    assert not out[:2].any()
    assert (out[2:] - 1).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("size", "rotary_dim", "interleaved", "normed"),
    [(64, 64, False, False), (22, 0, False, False), (40, 10, False, True), (48, 36, True, False), (16, 0, False, True)],
)
def test_rope_rotates_and_fills_the_cache(size, rotary_dim, interleaved, normed, dtype, device):
    heads, places = Heads(4, 2, size, 2), [(0, 3), (0, 4), (1, 0)]
    qkv, gains, angles = torch.randn(3, 8, size), torch.randn(2, size), torch.randn(3, rotary_dim // 2)
    expected = qkv.double()
    if normed:
        expected[:, :6] /= (expected[:, :6].square().mean(2, keepdim=True) + 1e-6).sqrt()
        expected[:, :6] *= gains.repeat_interleave(torch.tensor([4, 2]), 0)
    channels = torch.arange(rotary_dim)
    real, imaginary = (channels[0::2], channels[1::2]) if interleaved else channels.view(2, rotary_dim // 2)
    pairs = torch.complex(expected[:, :6, real], expected[:, :6, imaginary]) * torch.exp(1j * angles[:, None].double())
    expected[:, :6, real], expected[:, :6, imaginary] = pairs.real, pairs.imag
    wanted = torch.zeros(2, 2, 2, 5, size, dtype=torch.float64)
    for t, (row, slot) in enumerate(places):
        wanted[:, row, :, slot] = expected[t, 4:].view(2, 2, size)

    cache = torch.zeros(wanted.shape, dtype=dtype, device=device)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    step = step_of(
        [(0, 0, 0, *place, 0, 0) for place in places],
        device,
        cache=tuple(cache),
        cos_sin=cos_sin if rotary_dim else None,
    )
    qkv = qkv.flatten(1).to(device)
    rotary = Rotary(0 if rotary_dim else None, interleaved, tuple(gains.to(device)) if normed else (), 1e-6)
    RopeAndCacheOp(target(device))(step, 0, heads, qkv, dtype, rotary)
    assert error(qkv[:, : 4 * size], expected[:, :4].flatten(1)) < 3e-7
    assert error(cache, wanted) < max(torch.finfo(dtype).eps / 2, 3e-7)
