"""Bidirectional sliding-window attention."""

import pytest
import transformers

from .. import tiny
from ..hf.compare import assert_same
from .backends import TOLERANCE, on_main_backends, on_torch
from .test_families import check_scoring

MODELS = {
    "mistral": {"is_causal": False, "sliding_window": 2},
    "gemma3_text": {"use_bidirectional_attention": True, "sliding_window": 6},
    "modernbert": {"local_attention": 5, "num_hidden_layers": 3, "global_attn_every_n_layers": 2},
}


@on_main_backends
@pytest.mark.parametrize("family", MODELS)
def test_padded_batches_match_stock(family, device):
    stock, engine = tiny.pair(family, device, **MODELS[family])
    assert engine.coverage == "fused"
    check_scoring(stock, engine, device, TOLERANCE["fp32"])


@on_torch
@pytest.mark.parametrize("family", [*MODELS, "mpnet"])
def test_a_mask_with_a_hole_gives_stocks_states_and_attention_weights(family, device):
    stock, engine = tiny.pair(family, device, transformers.AutoModel, **MODELS.get(family, {}))
    batch = tiny.padded([12, 12], "right") | {"output_attentions": True}
    batch["attention_mask"][0, 4] = 0
    ours, theirs = engine(**batch), stock(**batch)
    assert_same((ours[0], ours.attentions), (theirs[0], theirs.attentions))


@on_torch
def test_is_causal_can_change_with_each_call(device):
    stock, engine = tiny.pair("mistral", device)
    for causal in False, True, False:
        batch = tiny.padded([12], "left") | {"is_causal": causal}
        assert_same(engine(**batch).logits, stock(**batch).logits)


@on_torch
@pytest.mark.parametrize(("family", "causal"), [("modernbert", True), ("stablelm", False)])
def test_a_flag_that_depends_on_the_implementation_is_left_to_stock(family, causal, device):
    (stock, engine), tokens = tiny.pair(family, device), tiny.padded([12], "left")["input_ids"]
    for model in stock, engine:
        model.set_attn_implementation("sdpa")
    with pytest.warns(UserWarning, match=f"is_causal={causal}"):
        assert_same(engine(tokens, is_causal=causal).logits, stock(tokens, is_causal=causal).logits)
