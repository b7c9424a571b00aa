import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference import InferenceConfig
from inference.cache.kv_format import encode
from inference.ops.plan.attention import AttentionOp, QueryOnlyAttentionOp
from inference.ops.plan.heads import AttentionParams, DistanceBiases, Heads, PositionVectors
from inference.ops.plan.padding import FillPaddingOp
from inference.weights.formats import FP16, FP32
from inference.weights.precision import Precision
from inference.weights.quantized import INT8

from .exact import threads
from .steps import CACHE_FORMATS, error, int8_slots, paged_step, step_of, target

# SDPA on a GPU rounds the queries and the weights to the cache's dtype. Beside int8, the CPU rounds them to 16 bits.
TOLERANCE = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1.5e-2, torch.int8: 2e-3}


def check(
    device, dtype, heads, sequences, causal=True, window=0, alibi=False, reach=0, cap=0.0, weights=None, decoded=None,
    sinks=None,
):  # fmt: skip
    """Compare the attention op with float64.

    Each sequence is (first key, cached keys, new tokens). Slots outside it hold NaN, and must not be read. With
    `decoded`, the step uses a paged cache.
    """
    capacity = max(map(sum, sequences)) + 3
    keys, values = (torch.full((len(sequences), heads.kv, capacity, heads.size), torch.nan) for _ in range(2))
    tokens = []
    for row, (first, cached, new) in enumerate(sequences):
        end = first + cached + new
        keys[row, :, first:end].normal_()
        values[row, :, first:end].normal_()
        tokens += [(0, 0, 0, row, slot, first, slot + 1 if causal else end) for slot in range(end - new, end)]
    (stored_keys, keys), (stored_values, values) = (
        int8_slots(part) if dtype == torch.int8 else (part.to(dtype),) * 2 for part in (keys, values)
    )
    qkv = torch.randn(len(tokens) + 1, heads.qkv_width)
    slopes, scale = torch.rand(heads.queries) / 4, 1.3 * heads.size**-0.5
    biases, sink_scores = torch.randn(heads.queries, 2 * reach + 1), torch.tensor(sinks or [-torch.inf] * heads.queries)

    expected = torch.zeros(len(qkv), heads.queries, heads.size, dtype=torch.float64)
    kv_head = (torch.arange(heads.queries) + heads.group_offset) // heads.group
    for t, (*_, row, slot, first, last) in enumerate(tokens):
        visible = torch.arange(first, last)
        if window:
            visible = visible[slot - visible < window if causal else (slot - visible).abs() <= window]
        query = qkv[t, : heads.queries * heads.size].view(-1, heads.size).double()
        scores = scale * torch.einsum("hd,hkd->hk", query, keys[row, kv_head][:, visible].double())
        scores = cap * torch.tanh(scores / cap) if cap else scores
        scores += slopes[:, None].double() * (visible - slot) * alibi
        scores += biases[:, reach + (visible - slot).clamp(-reach, reach)] * bool(reach)
        shares = torch.cat([scores, sink_scores[:, None]], 1).softmax(1)[:, :-1]
        expected[t] = torch.einsum("hk,hkd->hd", shares, values[row, kv_head][:, visible].double())
    if heads.gate_size:
        expected *= qkv[:, -heads.queries * heads.gate_size :].view(len(qkv), heads.queries, -1).double().sigmoid()

    out = torch.zeros(len(qkv), heads.queries * heads.size, device=device)
    cache = stored_keys.to(device), stored_values.to(device)
    step = step_of(tokens, device, len(qkv), cache, two_sided=not causal)
    if decoded is not None:
        step, _ = paged_step(tokens, device, cache, decoded, len(qkv))
    learned = DistanceBiases.of("table", biases.to(device)) if reach else None
    params = AttentionParams(
        scale, slopes.to(device) if alibi else None, window, learned, cap, sinks and sink_scores.to(device)
    )
    precision = Precision.resolve(InferenceConfig(dtype=weights).dtype, torch.float32, torch.device("cpu"), dtype)
    AttentionOp(target(device))(step, 0, heads, qkv.to(device), precision, params, out)
    assert error(out, expected.flatten(1)) < TOLERANCE[torch.int8 if weights == "int8" else dtype]


CASES = {
    "decode": (Heads(3, 3, 64, 1), [(0, 40, 1), (5, 0, 1), (2, 600, 1)], {}),
    "grouped decode": (Heads(6, 2, 80, 3), [(0, 17, 1), (3, 9, 2)], {"alibi": True}),
    "decode in several spans": (Heads(7, 2, 24, 5, 3), [(3, 1100, 1), (0, 9, 1), (0, 511, 2)], {"alibi": True}),
    "one KV head": (Heads(12, 1, 16, 12), [(0, 70, 1)], {}),
    "windowed decode": (Heads(2, 2, 128, 1), [(4, 300, 1), (0, 3, 1)], {"window": 270}),
    "prefill": (Heads(2, 2, 64, 1), [(0, 0, 70), (7, 0, 9)], {}),
    "prefill after a cache": (Heads(6, 2, 12, 3), [(2, 45, 23)], {"alibi": True}),
    "windowed prefill": (Heads(2, 1, 24, 2), [(0, 5, 90)], {"window": 8}),
    "encoder": (Heads(2, 2, 32, 1), [(0, 0, 33), (0, 0, 3), (4, 0, 16)], {"causal": False}),
    "two-sided window": (Heads(2, 2, 32, 1), [(0, 0, 75), (0, 0, 3), (4, 0, 16)], {"causal": False, "window": 5}),
    "relative biases": (Heads(3, 3, 16, 1), [(0, 0, 70), (2, 0, 2)], {"causal": False, "reach": 9}),
    "relative biases in decode": (Heads(4, 2, 16, 2), [(0, 90, 1), (2, 3, 2)], {"reach": 20}),
    "capped prefill": (Heads(4, 2, 24, 2), [(0, 4, 40)], {"cap": 0.8, "window": 30}),
    "capped decode": (Heads(4, 2, 24, 2), [(0, 50, 1), (3, 2, 1)], {"cap": 0.8}),
    "paged decode and drafts": (Heads(6, 2, 24, 3), [(0, 63, 1), (0, 600, 1), (0, 124, 9)], {"decoded": 11}),
    "paged window": (Heads(2, 1, 16, 2), [(0, 200, 2), (0, 130, 20)], {"decoded": 2, "window": 70, "alibi": True}),
    "paged prompts": (Heads(4, 2, 32, 2), [(0, 5, 1), (0, 0, 130), (0, 64, 1), (0, 60, 9)], {"decoded": 1}),
    "sinks and a gate for each head": (
        Heads(3, 1, 20, 3, gate_size=1),
        [(0, 600, 1), (2, 3, 1), (0, 520, 11)],
        {"sinks": [6.0, -200.0, 200.0]},
    ),
    "a gate for each channel": (Heads(2, 1, 256, 2, gate_size=256), [(0, 9, 1), (1, 0, 21)], {}),
    "heads of 576": (Heads(5, 1, 576, 5, gate_size=1), [(0, 70, 1), (0, 0, 9)], {"sinks": [2.0, 0.0, 1.0, 3.0, -1.0]}),
    "share that splits groups": (Heads(5, 2, 20, 3, 1), [(0, 3, 14), (0, 8, 1)], {}),
}


@pytest.mark.parametrize("dtype", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(case, dtype, device):
    heads, sequences, options = CASES[case]
    check(device, dtype, heads, sequences, **options)


@pytest.mark.large
@pytest.mark.parametrize("dtype", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 111, "alibi": True, "cap": 2}, {"causal": False}, {"causal": False, "window": 40, "reach": 30}],
    ids=str,
)
def test_steps_whose_tiles_share_their_keys_match_float64(options, dtype, device):
    with threads(1):
        check(device, dtype, Heads(6, 2, 23, 3), [(3, 130, 201), (0, 0, 37)], **options)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 4)),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40), st.integers(1, 20)), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {"causal": st.booleans(), "window": st.sampled_from([0, 1, 6]), "alibi": st.booleans()},
        optional={"reach": st.integers(1, 30), "cap": st.sampled_from([0.5, 50.0])},
    ),
    st.integers(1, 3),
)
@pytest.mark.parametrize(("weights", "dtype"), [("fp32", torch.float32), ("int8", torch.float32), (None, torch.int8)])
def test_any_shape_matches_float64(device, weights, dtype, shape, sequences, options, count):
    kv, size, group = shape
    with threads(count):
        check(device, dtype, Heads(kv * group, kv, size, group), sequences, **options, weights=weights)


@pytest.mark.parametrize("tokens", [1, 20])
def test_large_fp16_scores_stay_finite_and_uniform(tokens, device):
    keys = torch.full((1, 1, 20, 128), 30.0, dtype=torch.float16, device=device)
    values = torch.randn(1, 1, 20, 128).half().to(device)
    step = step_of([(0, 0, 0, 0, slot, 0, 20) for slot in range(tokens)], device, cache=(keys, values))
    qkv, out = torch.full((tokens, 3 * 128), 30.0, device=device), torch.empty(tokens, 128, device=device)
    AttentionOp(target(device))(
        step, 0, Heads(1, 1, 128, 1), qkv, Precision(FP16, torch.float16), AttentionParams(1.0), out
    )
    assert error(out, values[0, 0].cpu().double().mean(0).expand(tokens, -1)) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("sink", [False, True])
@pytest.mark.parametrize("tokens", [3, 20])
def test_a_token_with_no_key_gets_zeros(tokens, sink, device):
    cache = tuple(torch.ones(1, 1, tokens, 8, device=device) for _ in range(2))
    step = step_of([(0, 0, 0, 0, slot, 2, slot + 1) for slot in range(tokens)], device, cache=cache)
    qkv, out = torch.ones(tokens, 24, device=device), torch.full((tokens, 8), torch.nan, device=device)
    params = AttentionParams(1.0, sinks=torch.tensor([-20.0], device=device) if sink else None)
    AttentionOp(target(device))(step, 0, Heads(1, 1, 8, 1), qkv, Precision(FP32, torch.float32), params, out)
    assert not out[:2].any()
    assert (out[2:] - 1).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_a_long_decode_step_gives_the_same_bits_on_any_number_of_threads(dtype, device):
    if target(device).name == "torch":
        pytest.skip("torch's own products depend on the threads")
    cache = tuple(encode(torch.randn(1, 2, 700, 16), dtype).to(device) for _ in range(2))
    step, heads = step_of([(0, 0, 0, 0, 699, 0, 700)], device, cache=cache), Heads(6, 2, 16, 3)
    qkv, outs = torch.randn(1, heads.qkv_width, device=device), torch.empty(2, 1, 96, device=device)
    for count, out in zip((1, 3), outs, strict=True):
        with threads(count):
            AttentionOp(target(device))(step, 0, heads, qkv, Precision(FP32, torch.float32), AttentionParams(0.3), out)
    assert torch.equal(*outs)


@pytest.mark.parametrize("tokens", [1, 70])
def test_rounded_products_keep_sinks_zeros_and_nans(tokens, device):
    """The first value is tiny and takes nearly all the weight, the next is zero, and one head has a NaN."""
    keys, values, heads = torch.randn(1, 2, 70, 32), torch.randn(1, 2, 70, 32), Heads(2, 2, 32, 1)
    qkv = torch.randn(tokens, heads.qkv_width) + 1
    keys[:, :, 0], keys[:, :, 1], values[:, :, 1], values[0, 1, 9, 3] = 2, 0, 0, torch.nan
    values[:, :, 0] *= 1e-3
    step = step_of([(0, 0, 0, 0, t, 0, 70) for t in range(tokens)], device, cache=(keys.to(device), values.to(device)))
    out, precision = torch.empty(tokens, 64, device=device), Precision(INT8, torch.float32)
    AttentionOp(target(device))(step, 0, heads, qkv.to(device), precision, AttentionParams(0.25), out)
    expected = (qkv[:, :32].double() @ keys[0, 0].double().T / 4).softmax(1) @ values[0, 0].double()
    assert max(map(error, out[:, :32], expected)) < TOLERANCE[torch.int8] and out[:, 35].isnan().all()


@pytest.mark.parametrize("dtype", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize("decodes", [False, True], ids=["prompt", "decoded"])
def test_a_tokens_bits_do_not_depend_on_its_step(decodes, dtype, device):
    if target(device).name != "cpu":
        pytest.skip("only the CPU kernels promise this")
    heads, cache = Heads(6, 2, 32, 3), tuple(encode(torch.randn(1, 2, 150, 32), dtype) for _ in range(2))
    qkv, outs = torch.randn(150, heads.qkv_width), torch.empty(4, 150, 192)
    for size, out in zip((150, 1, 7, 64), outs, strict=True):
        for slots in torch.arange(150).split(size):
            tokens, rows = [(0, 0, 0, 0, slot, 0, slot + 1) for slot in slots.tolist()], slice(slots[0], slots[-1] + 1)
            step, _ = paged_step(tokens, device, cache, decodes * len(tokens))
            with threads(2):
                AttentionOp(target(device))(
                    step, 0, heads, qkv[rows], Precision(INT8, torch.float32), AttentionParams(0.3), out[rows]
                )
    assert [int((out != outs[0]).any(1).sum()) for out in outs] == [0] * 4


# Each sequence is (padding before, tokens, padding after).
@pytest.mark.parametrize("weights", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("size", "sequences"),
    [
        (20, [(0, 1, 0), (0, 3, 2), (4, 70, 1), (0, 0, 3)]),
        (72, [(2, 9, 0), (0, 12, 1)]),  # Too wide for the CUDA kernels.
        pytest.param(64, [(0, 330, 0), (40, 100, 30)], marks=pytest.mark.large),
    ],
)
def test_disentangled_attention_matches_float64(size, sequences, weights, device):
    heads, buckets = Heads(2, 2, size, 1), [11, 11, 11, 10, 10, 9, 7, 6, 5, 4, 3, 2, 2, 1, 1, 1, 0]
    positions, cache = torch.randn(2, 2, 12, size), torch.full((2, len(sequences), 2, 330, size), torch.nan)
    tokens, inputs, expected = [], [], []
    for row, (before, count, after) in enumerate(sequences):
        slots, real = torch.arange(before + count + after), slice(before, before + count)
        tokens += [(0, 0, 0, row, slot, real.start, real.stop) for slot in slots.tolist()]
        inputs.append(torch.randn(len(slots), 3, 2, size))
        cache[:, row, :, : len(slots)] = inputs[-1][:, 1:].permute(1, 2, 0, 3)
        queries, keys, values = inputs[-1].double().unbind(1)
        by_pair = positions[:, :, torch.tensor(buckets)[(slots - slots[:, None]).clamp(-8, 8) + 8]].double()
        scores = torch.einsum("qhd,khd->hqk", queries, keys) + torch.einsum("qhd,hqkd->hqk", queries, by_pair[0])
        scores += torch.einsum("khd,hqkd->hqk", keys, by_pair[1])
        expected.append(values.mean(0).repeat(len(slots), 1, 1))
        expected[-1][real] = torch.einsum("hqk,khd->qhd", (0.1 * scores[:, real, real]).softmax(2), values[real])

    qkv, out = torch.cat(inputs).flatten(1).to(device), torch.zeros(len(tokens), 2 * size, device=device)
    step = step_of(tokens, device, cache=tuple(cache.to(device)), two_sided=True)
    params = AttentionParams(0.1, positions=PositionVectors.of(*positions.to(device), buckets))
    with threads(1):
        precision = Precision(INT8 if weights == "int8" else FP32, torch.float32)
        AttentionOp(target(device))(step, 0, heads, qkv, precision, params, out)
    with threads(2):
        FillPaddingOp(target(device))(step, out, qkv[:, 4 * size :])
    assert error(out, torch.cat(expected).flatten(1)) < TOLERANCE[torch.int8 if weights == "int8" else torch.float32]


def cross_attend(device, heads, cache, tokens, queries, decoded):
    step = step_of(tokens, device, cache=cache) if decoded is None else paged_step(tokens, device, cache, decoded)[0]
    out, precision = torch.zeros_like(queries, device=device), Precision(FP32, torch.float32, cache[0].dtype)
    QueryOnlyAttentionOp(target(device))(step, 0, heads, queries.to(device), precision, AttentionParams(0.3), out)
    return out


# Each input is (first key, keys, sequences that read them, tokens of each). Then come the decoded tokens, if paged.
CROSS = {
    "beams": (Heads(3, 3, 20, 1), [(0, 70, 5, 1), (0, 9, 1, 1), (0, 64, 2, 1)], 8),
    "beams in several spans": (Heads(2, 2, 16, 1), [(0, 520, 3, 1), (0, 600, 2, 2)], 7),
    "beams beside a prompt": (Heads(2, 2, 32, 1), [(0, 30, 2, 1), (0, 130, 2, 11)], 2),
    "a padded forward": (Heads(3, 3, 16, 1), [(4, 9, 1, 20), (0, 13, 1, 2), (0, 1, 1, 20)], None),
    "grouped heads": (Heads(4, 2, 16, 2), [(0, 40, 3, 1)], 3),
}


@pytest.mark.parametrize("dtype", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize("case", CROSS)
def test_cross_attention_matches_float64(case, dtype, device):
    heads, inputs, decoded = CROSS[case]
    parts = torch.full((2, len(inputs), heads.kv, max(a + b for a, b, *_ in inputs), heads.size), torch.nan)
    tokens = []
    for row, (first, count, sequences, num_tokens) in enumerate(inputs):
        parts[:, row, :, first : first + count].normal_()
        tokens += [(0, 0, 0, row, slot, first, first + count) for slot in range(num_tokens)] * sequences
    stored, (keys, values) = int8_slots(parts) if dtype == torch.int8 else (parts.to(dtype),) * 2
    queries, kv_head = torch.randn(len(tokens), heads.queries, heads.size), torch.arange(heads.queries) // heads.group
    expected = []
    for query, (*_, row, _, first, last) in zip(queries.double(), tokens, strict=True):
        scores = 0.3 * torch.einsum("hd,hkd->hk", query, keys[row, kv_head, first:last].double())
        expected.append(torch.einsum("hk,hkd->hd", scores.softmax(1), values[row, kv_head, first:last].double()))
    out = cross_attend(device, heads, tuple(stored.to(device)), tokens, queries.flatten(1), decoded)
    assert error(out, torch.stack(expected).flatten(1)) < TOLERANCE[dtype]


def test_a_beams_bits_do_not_depend_on_the_beams_beside_it(device):
    if target(device).name != "cpu":
        pytest.skip("only the CPU kernels promise this")
    heads, cache, queries = Heads(4, 4, 24, 1), tuple(torch.randn(2, 1, 4, 600, 24).bfloat16()), torch.randn(7, 96)

    def attend(part):
        return cross_attend(device, heads, cache, [(0, 0, 0, 0, 3, 0, 600)] * len(part), part, len(part))

    assert all(torch.equal(torch.cat([*map(attend, queries.split(size))]), attend(queries)) for size in (1, 2))


@pytest.mark.parametrize("weights", [FP32, INT8], ids=["exact", "rounded"])
@pytest.mark.parametrize("heads", [Heads(3, 3, 40, 1, 0), Heads(4, 2, 64, 2, 0)], ids=["plain", "grouped"])
def test_attention_with_no_cache_matches_float64_and_ignores_its_step(heads, weights, device):
    op = AttentionOp(target(device))
    if not op.has_cpu_kernel(torch.device(device)):
        pytest.skip("only the CPU kernel reads keys and values in place")
    lengths = [1, 16, 17, 70, 5, 261]
    qkv = torch.randn(sum(lengths), heads.qkv_width, generator=torch.Generator().manual_seed(0))

    def attend(rows, lengths):
        tokens = []
        for length in lengths:
            first = len(tokens)
            tokens += [(0, 0, 0, 0, slot, first, first + length) for slot in range(first, first + length)]
        step, out = step_of(tokens, device, two_sided=True), torch.empty(len(rows), heads.queries * heads.size)
        op(step, None, heads, rows, Precision(weights, torch.float32), AttentionParams(heads.size**-0.5), out)
        return out

    with threads(3):
        together = attend(qkv, lengths)
    for rows, out in zip(qkv.split(lengths), together.split(lengths), strict=True):
        parts = rows.double().unflatten(1, (-1, heads.size)).transpose(0, 1).split([heads.queries, heads.kv, heads.kv])
        expected = torch.nn.functional.scaled_dot_product_attention(*parts, enable_gqa=True).transpose(0, 1).flatten(1)
        assert error(out, expected) < TOLERANCE[torch.float32 if weights is FP32 else torch.int8]
        assert torch.equal(out, attend(rows, [len(rows)]))
