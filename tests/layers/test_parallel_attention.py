"""`TensorParallelAttention` on one rank. tests/distributed runs it on several."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inference import InferenceConfig
from inference.layers import TensorParallelAttention

from ..families.backends import on_torch
from ..tiny import relative_error
from .reference import SETTINGS, TOLERANCE, attention, case


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", SETTINGS)
def test_matches_float64(name, dtype, device):
    config, weights = case(name, device, dtype=dtype)
    x, residual = torch.randn(2, 7, 2, 48, device=device).to(config.activation_dtype).transpose(1, 2)
    before = x.clone()
    result = TensorParallelAttention(config, *weights)(x, residual=residual)
    assert result.dtype == x.dtype
    assert relative_error(result, attention(config, weights, x) + residual) < TOLERANCE[dtype]
    assert torch.equal(x, before)


@settings(max_examples=10)
@given(
    name=st.sampled_from(["plain", "grouped-rope", "window"]),
    steps=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    seed=st.integers(0, 99),
)
def test_any_mask_and_any_split_into_cached_steps_match_float64(name, steps, seed, device):
    config, weights = case(name, device)
    block = TensorParallelAttention(config, *weights)
    torch.manual_seed(seed)
    x = torch.randn(3, sum(steps), 48, device=device)
    kept = torch.rand(x.shape[:2]) < 0.7 if seed % 2 else torch.arange(sum(steps)) >= torch.randint(5, (3, 1))
    mask, cache = kept.to(device), block.new_cache()
    parts = [block(part, mask[:, : cache.length + part.shape[1]], cache=cache) for part in x.split(steps, 1)]
    assert cache.length == sum(steps)
    assert relative_error(torch.cat(parts, 1), attention(config, weights, x, mask)) < TOLERANCE["fp32"]


@on_torch
@pytest.mark.parametrize("name", ["alibi", "encoder"])
def test_more_tokens_than_a_chunk_match_float64(name, device):
    config, weights = case(name, device)
    x, residual = torch.randn(2, 2, 530, 48, device=device)
    result = copy.deepcopy(TensorParallelAttention(config, *weights))(x, residual=residual)
    assert relative_error(result, attention(config, weights, x) + residual) < TOLERANCE["fp32"]


@on_torch
def test_the_layer_index_chooses_the_window(device):
    config, weights = case("window", device, local_layers=(1,))
    x = torch.randn(1, 7, 48, device=device)
    for layer, expected in enumerate([config.model_copy(update={"local_attention": False}), config]):
        result = TensorParallelAttention(config, *weights, layer=layer)(x)
        assert relative_error(result, attention(expected, weights, x)) < TOLERANCE["fp32"]


@on_torch
def test_bad_input_is_named_and_leaves_the_cache_alone(device):
    config, weights = case("plain", device)
    with pytest.raises(ValueError, match="hidden_size and heads"):
        TensorParallelAttention(InferenceConfig(), *weights)
    with pytest.raises(ValueError, match=r"QKV weight has shape \[48, 144\]"):
        TensorParallelAttention(config, weights[0].T, weights[1])
    with pytest.raises(TypeError, match="out_weight"):
        TensorParallelAttention(config, weights[0], weights[1].char())

    block, x = TensorParallelAttention(config, *weights), torch.randn(2, 5, 48, device=device)
    cache = block.new_cache()
    block(x[:, :3], cache=cache)
    for named, arguments in [
        ("hidden_states has shape", {"hidden_states": x[0]}),
        ("residual has shape", {"residual": x[:1]}),
        ("attention_mask has shape", {"attention_mask": torch.ones(2, 5)}),
        ("attention_mask has 3 heads", {"attention_mask": torch.zeros(2, 3, 5, 8)}),
        ("The cache holds", {"hidden_states": x[:1]}),
        ("new_cache", {"cache": []}),
        ("gradient", {"hidden_states": x.clone().requires_grad_()}),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=named):
            block(**{"hidden_states": x, "cache": cache} | arguments)
    assert block(x[:, :0], cache=cache).shape == (2, 0, 48)
    assert relative_error(block(x[:, 3:], cache=cache), attention(config, weights, x)[:, 3:]) < TOLERANCE["fp32"]
