"""Padded positions hold stock's values wherever something can read them."""

import copy

import pytest
import torch
import transformers

from inference import init_inference
from inference.engine.runner import Runner

from .. import tiny
from .compare import assert_same
from .test_generate import in_loop

BATCH = tiny.padded([2, 5, 9], "right")
REAL = BATCH["attention_mask"].bool()


def record_skipping(monkeypatch):
    """Return a list that records, for each forward pass, whether it skipped its padding."""
    passes, run = [], Runner.forward
    monkeypatch.setattr(
        Runner,
        "forward",
        lambda self, batch, *args, **kwargs: passes.append(batch.skips_padding) or run(self, batch, *args, **kwargs),
    )
    return passes


@pytest.mark.parametrize("task", [transformers.AutoModel, None], ids=["bare", "language model"])
@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_padded_positions_match_stock(family, task, device):
    """ColBERT reads an encoder's outputs at masked expansion tokens."""
    stock, engine = tiny.pair(family, device, task)
    request = BATCH | {"input_ids": BATCH["input_ids"].masked_fill(~REAL, 7), "output_hidden_states": True}
    assert_same(engine(**request), stock(**request))


@pytest.mark.parametrize("holes", [False, True])
def test_always_skipping_leaves_zeros(holes, device):
    stock = tiny.model("bert", transformers.AutoModel)
    engine, real = init_inference(copy.deepcopy(stock), skip_padding=True), REAL.clone()
    real[2, 3] = not holes
    ours, theirs = (model(BATCH["input_ids"], real, output_hidden_states=True) for model in (engine, stock))
    assert_same(ours, theirs, real)
    assert not any(states[~real].any() for states in ours.hidden_states)


def _identity_head(model):
    model.classifier = torch.nn.Identity().eval()


def _hook(model):
    model.classifier.register_forward_pre_hook(lambda module, args: (args[0].flip(1),))


@pytest.mark.parametrize(
    ("before", "after", "options", "asked", "skips"),
    [
        (None, None, {}, {}, True),
        (None, None, {}, {"labels": torch.tensor([0, 1, 1])}, True),
        (None, None, {"skip_padding": False}, {}, False),
        (None, None, {}, {"output_hidden_states": True}, False),
        (_identity_head, None, {}, {}, False),
        (None, _identity_head, {}, {}, False),
        (None, _hook, {}, {}, False),
    ],
)
def test_a_classifier_skips_padding_only_while_nothing_reads_it(before, after, options, asked, skips, monkeypatch):
    stock = tiny.model("roberta", transformers.AutoModelForSequenceClassification)
    if before:
        before(stock)
    model = init_inference(copy.deepcopy(stock), **options).module
    for target in (stock, model) if after else ():
        after(target)
    passes = record_skipping(monkeypatch)
    assert_same(model(**BATCH, **asked), stock(**BATCH, **asked))
    assert passes == [skips]


def test_the_stock_generate_loop_also_skips_padding(monkeypatch):
    stock, engine = tiny.pair("llama")
    request, passes = tiny.padded([2, 5], "left") | {"max_new_tokens": 3}, record_skipping(monkeypatch)
    with in_loop("stock", engine.module):
        assert_same(engine.generate(**request), stock.generate(**request))
    assert passes[0]
