import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from inference import init_inference

from .. import tiny
from .compare import CACHE, DECODERS, FAMILIES, assert_same, cache_of, ids


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batch_matches_stock(family, device):
    stock, engine = tiny.pair(family, device)
    for side in "right", "left":
        batch = tiny.padded([2, 5, 9], side)
        assert_same(engine(**batch), stock(**batch), batch["attention_mask"].bool())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_batch_with_labels_matches_stock(family, device):
    stock, engine = tiny.pair(family, device, max_position_embeddings=512)
    tokens = ids(2, 512)
    assert_same(engine(tokens, labels=tokens), stock(tokens, labels=tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_stay_right_when_the_batch_grows_and_shrinks(family, device):
    stock, engine = tiny.pair(family, device, max_position_embeddings=1174)
    batches = [ids(1, 8), ids(4, 1174), ids(1, 8)]
    outputs = [engine(tokens) for tokens in batches]
    for tokens, output in zip(batches, outputs, strict=True):
        assert_same(output, stock(tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_any_2d_mask_matches_stock(family, device):
    stock, engine = tiny.pair(family, device)
    engine._runner.chunk_size = 8

    @settings(max_examples=12)
    @given(st.integers(1, 3), st.integers(1, 11), st.booleans(), st.data())
    def check(rows, length, use_cache, data):
        row = st.lists(st.booleans(), min_size=length, max_size=length)
        mask = torch.tensor(data.draw(st.lists(row | row.map(sorted), min_size=rows, max_size=rows)))
        request = {"input_ids": ids(length, rows).T, "attention_mask": mask, "use_cache": use_cache}
        assert_same(engine(**request), stock(**request | {"input_ids": request["input_ids"].contiguous()}), mask)

    check()


@pytest.mark.parametrize("family", FAMILIES)
def test_inputs_embeds_token_types_and_positions_match_stock(family, device):
    stock, engine = tiny.pair(family, device)
    tokens = ids(2, 6)
    embeddings = engine.get_input_embeddings()(tokens)
    assert torch.equal(embeddings, stock.get_input_embeddings()(tokens))
    others = {"position_ids": torch.arange(3, 9)[None]} | ({} if family == "llama" else {"token_type_ids": tokens % 2})
    for request in {"inputs_embeds": embeddings, **others}, {"input_ids": tokens.int(), **others}:
        assert_same(engine(**request), stock(**request))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_4d_mask_matches_stock(family, device):
    stock, engine = tiny.pair(family, device)
    visible = (torch.rand(2, 1, 6, 6) < 0.5) | torch.eye(6, dtype=torch.bool)
    tokens, additive = ids(2, 6), torch.where(visible, torch.randn(visible.shape), torch.finfo(torch.float32).min)
    assert_same(engine(tokens, attention_mask=additive), stock(tokens, attention_mask=additive))
    assert_same(
        engine(tokens, attention_mask=visible), stock(tokens, attention_mask=torch.where(visible, 0, -torch.inf))
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sequences_match_stock(family, device):
    stock, engine = tiny.pair(family, device)
    request = {"input_ids": ids(1, 7), "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False}
    assert_same(engine(**request), stock(**request))


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_and_attentions_match_stock(family, device):
    stock = tiny.model(family, transformers.AutoModel)
    batch = tiny.padded([3, 7], "right")
    stock(**batch, output_hidden_states=True)  # Leaves transformers' own hooks behind.
    engine = init_inference(copy.deepcopy(stock))
    for options in [
        {"output_hidden_states": True},
        {"output_hidden_states": True, "output_attentions": True},
        {"output_hidden_states": True, "output_attentions": True, "return_dict": False},
        {"output_hidden_states": [0]},
        {"output_hidden_states": [1, -1]},
    ]:
        assert_same(engine(**batch, **options), stock(**batch, **options), batch["attention_mask"].bool())


@pytest.mark.parametrize("family", DECODERS)
def test_a_cropped_cache_continues_from_its_new_end(family, device):
    stock, engine = tiny.pair(family, device)
    first, then = ids(2, 8), ids(2, 3)
    cache = cache_of(engine(first))
    cache.crop(-3)
    expected = stock(torch.cat([first[:, :5], then], 1)).logits[:, 5:]
    assert_same(engine(then, **{CACHE: cache}).logits, expected)
    assert cache.get_seq_length() == 8


def test_a_shallow_copy_of_a_cache_does_not_change_the_original():
    stock, engine = tiny.pair("llama")
    tokens = ids(2, 8)
    cache = cache_of(engine(tokens[:, :6]))
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    engine(ids(2, 1), **{CACHE: fork})
    assert_same(engine(tokens[:, 6:], **{CACHE: cache}).logits, stock(tokens).logits[:, 6:])


@pytest.mark.parametrize("family", DECODERS)
def test_cache_passes_between_stock_and_ours(family, device):
    stock, engine = tiny.pair(family, device)
    tokens, cache = ids(2, 12), transformers.DynamicCache()
    expected = stock(tokens).logits
    for model, start, mode in [(stock, 0, False), (engine, 3, True), (engine, 6, False), (stock, 9, False)]:
        with torch.inference_mode(mode):
            assert_same(model(tokens[:, start : start + 3], **{CACHE: cache}).logits, expected[:, start : start + 3])
    cache.batch_select_indices(torch.tensor([1]))
    cache.crop(-2)
    assert_same(engine(tokens[1:, 10:], **{CACHE: cache}).logits, expected[1:, 10:])


@pytest.mark.parametrize("family", DECODERS)
def test_continuing_after_right_padding_matches_stock(family, device):
    stock, engine = tiny.pair(family, device)
    batch, then = tiny.padded([2, 6], "right"), ids(2, 2)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(then)], 1)
    ours, theirs = (m(then, attention_mask=mask, **{CACHE: cache_of(m(**batch))}) for m in (engine, stock))
    assert_same(ours, theirs)


def test_static_cache_runs_the_stock_forward():
    stock, engine = tiny.pair("llama")
    tokens = ids(1, 5)
    with pytest.warns(UserWarning, match="StaticLayer"):
        output = engine(tokens, **{CACHE: transformers.StaticCache(config=stock.config, max_cache_len=8)})
    assert_same(output.logits, stock(tokens).logits)


def test_gradient_through_embeddings_is_not_cut():
    stock, engine = tiny.pair("llama")
    embeddings = torch.randn(1, 4, 48, requires_grad=True)
    with pytest.warns(UserWarning, match="gradient"):
        loss = engine(inputs_embeds=embeddings).logits.sum()
    expected = stock(inputs_embeds=embeddings).logits.sum()
    assert_same(torch.autograd.grad(loss, embeddings), torch.autograd.grad(expected, embeddings))


def test_autocast_changes_nothing(device):
    stock, engine = tiny.pair("gpt2", device)
    tokens = ids(1, 5)
    with torch.autocast("cpu", torch.bfloat16):
        output = engine(tokens)
    assert_same(output, stock(tokens))


def test_the_lm_head_takes_a_view_of_a_packed_weight(device):
    stock, engine = tiny.pair("gpt2", device)
    assert_same(*(m.lm_head(m.transformer.wte.weight[:5]) for m in (engine, stock)))


def test_a_gradient_of_the_attentions_is_refused_with_advice_that_works():
    stock, engine = tiny.pair("llama")
    tokens = ids(1, 4)
    weights = engine(tokens, output_attentions=True).attentions[0]
    for ask in weights.retain_grad, lambda: weights.register_hook(print), lambda: torch.autograd.grad(tokens, weights):
        with pytest.raises(RuntimeError, match="keeps no gradient for its attentions"):
            ask()
    assert type(copy.deepcopy(weights)) is type(weights[0]) is torch.Tensor
    assert weights.unsqueeze_(0).dim() == weights.dim() == 5

    def as_advised(model):
        output = model(inputs_embeds=model.get_input_embeddings()(tokens).requires_grad_(), output_attentions=True)
        return torch.autograd.grad(output.logits.sum(), output.attentions)

    with pytest.warns(UserWarning, match="gradient"):
        assert_same(as_advised(engine), as_advised(stock))


def test_old_name_of_the_cache_warns_as_in_stock(recwarn):
    warned = []
    for model in tiny.pair("llama", task=transformers.AutoModel):
        recwarn.clear()
        model(ids(1, 3), past_key_values=transformers.DynamicCache())
        warned.append([warning.category for warning in recwarn if "past_key_values" in str(warning.message)])
    assert warned[0] == warned[1]
