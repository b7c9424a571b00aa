"""What each family's own forward does with its less usual inputs, and what it returns."""

import pytest
import torch
import transformers

from .. import tiny
from ..hf.compare import assert_same
from .backends import TOLERANCE, on_main_backends, on_torch
from .variants import CHANGED

every_family = pytest.mark.parametrize("family", CHANGED)


def base_model_pair(family, device):
    return tiny.pair(family, device, transformers.AutoModel, **CHANGED[family])


def check(stock, engine, where=..., **inputs):
    actual, expected = (model(**inputs).last_hidden_state[where] for model in (engine, stock))
    assert tiny.relative_error(actual, expected) < TOLERANCE["fp32"]


@on_main_backends
@every_family
def test_outputs_have_the_stock_class_states_and_attentions(family, device):
    stock, engine = base_model_pair(family, device)
    batch = tiny.padded([7, 4], "right", device)
    batch["attention_mask"][0, 2] = 0
    real = batch["attention_mask"].bool()
    actual, expected = (model(**batch, output_hidden_states=True, output_attentions=True) for model in (engine, stock))
    assert type(actual) is type(expected)
    assert list(actual) == list(expected)
    for ours, theirs in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert tiny.relative_error(ours[real], theirs[real]) < TOLERANCE["fp32"]
    for ours, theirs in zip(actual.attentions, expected.attentions, strict=True):
        assert tiny.relative_error(ours.transpose(1, 2)[real], theirs.transpose(1, 2)[real]) < TOLERANCE["fp32"]
    if "pooler_output" in expected:
        assert tiny.relative_error(actual.pooler_output, expected.pooler_output) < TOLERANCE["fp32"]


@on_torch
@every_family
def test_inputs_embeds_token_types_and_positions_match_stock(family, device):
    stock, engine = base_model_pair(family, device)
    batch = tiny.padded([8, 5], "left", device)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    embeddings = engine.get_input_embeddings()(ids)
    torch.testing.assert_close(embeddings, stock.get_input_embeddings()(ids))
    check(stock, engine, input_ids=ids)
    check(stock, engine, inputs_embeds=embeddings)
    check(stock, engine, mask.bool(), inputs_embeds=embeddings, attention_mask=mask)
    check(stock, engine, input_ids=ids, token_type_ids=ids % 3)
    restarting = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 8, 0, 1]], device=device)
    check(stock, engine, input_ids=ids, position_ids=restarting)
    check(stock, engine, input_ids=ids, position_ids=restarting, use_cache=False)


@on_torch
@pytest.mark.parametrize("family", sorted(CHANGED.keys() - {"bloom", "deberta-v2"}))  # Their stock models take none.
def test_a_4d_mask_matches_stock(family, device):
    stock, engine = base_model_pair(family, device)
    hidden = (torch.rand(2, 1, 8, 8) < 0.3) & ~torch.eye(8, dtype=torch.bool)
    mask = torch.randn(hidden.shape).masked_fill(hidden, torch.finfo(torch.float32).min).to(device)
    ids, positions = tiny.padded([8, 8], "left", device)["input_ids"], torch.arange(8, device=device).repeat(2, 1)
    check(stock, engine, input_ids=ids, attention_mask=mask, position_ids=positions)


@on_torch
@pytest.mark.parametrize("masked", [False, True], ids=["no-mask", "mask"])
@pytest.mark.parametrize("family", tiny.DECODERS)
def test_default_positions_continue_from_the_cache(family, masked, device):
    stock, engine = base_model_pair(family, device)
    ids, mask = tiny.padded([9, 6], "left", device).values()
    masks = (mask[:, :5], mask) if masked else (None, None)
    cache = engine(ids[:, :5], attention_mask=masks[0], use_cache=True)[1]
    actual = engine(ids[:, 5:], attention_mask=masks[1], past_key_values=cache).last_hidden_state
    expected = stock(ids, attention_mask=masks[1]).last_hidden_state[:, 5:]
    assert tiny.relative_error(actual, expected) < TOLERANCE["fp32"]


@on_torch
@pytest.mark.parametrize("family", ["bloom", "gemma", "gpt2", "gpt_neo", "gptj", "llama", "opt"])
def test_a_config_that_is_not_causal_matches_stock(family, device):
    stock, engine = tiny.pair(family, device, transformers.AutoModel, is_causal=False)
    batch = tiny.padded([8, 5], "right", device)
    check(stock, engine, batch["attention_mask"].bool(), **batch)
    restarting = torch.arange(8, device=device)[None] % 5
    check(stock, engine, input_ids=batch["input_ids"], position_ids=restarting, use_cache=False)


@on_torch
@pytest.mark.parametrize(("family", "longest"), [("opt", 64), ("roberta", 63), ("gpt_neo", 64), ("distilbert", 64)])
def test_the_last_learned_position_works_and_the_next_is_refused(family, longest, device):
    stock, engine = tiny.pair(family, device, transformers.AutoModel)
    ids = tiny.padded([longest + 1], "left", device)["input_ids"]
    with pytest.raises(ValueError, match="max_position_embeddings"):
        engine(ids)
    check(stock, engine, input_ids=ids[:, :longest])


@on_torch
@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_tuple_outputs_without_a_pooler_match_stock(family, device):
    stock, engine = tiny.pair(family, device, transformers.AutoModelForTokenClassification)
    batch = tiny.padded([6, 6], "right") | {"output_hidden_states": True, "output_attentions": True}
    assert_same(engine(**batch, return_dict=False), stock(**batch, return_dict=False))
