"""`encode` and `predict` skip the library's walks over the modules and an unread pooler, but notice every change."""

import copy
import pickle

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from inference import init_inference

from .. import tiny
from .compare import assert_same

TEXTS = ["The capital of France is", "Once"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sentences")
    words = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    model = tiny.model("bert", transformers.AutoModelForSequenceClassification, vocab_size=len(words), num_labels=1)
    for part in words, model:
        part.save_pretrained(path)
    return str(path)


def run(holder):
    if isinstance(holder, CrossEncoder):
        return holder.predict([TEXTS], convert_to_tensor=True)
    return holder.encode(TEXTS, convert_to_tensor=True)


def converted_pair(holder_class, folder):
    stock = holder_class(folder, device="cpu")
    converted = init_inference(copy.deepcopy(stock)).module
    assert_same(run(converted), run(stock))
    return stock, converted


@pytest.fixture(params=[SentenceTransformer, CrossEncoder])
def pair(request, folder):
    return converted_pair(request.param, folder)


def body(holder):
    return holder[0].model.base_model


def test_a_repeated_call_walks_no_layers_and_copies_start_afresh(pair, monkeypatch):
    stock, converted = pair
    for clone in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_same(run(clone.train()), run(stock))
    for method in "train", "named_modules":
        monkeypatch.setattr(type(body(converted).encoder), method, lambda *_, **__: pytest.fail("walked"))
    run(converted)


def test_modules_leave_training_mode_as_in_stock(pair):
    stock, converted = pair
    layer = body(converted).encoder.layer[0]
    changes = converted.train, layer.output.dropout.train, lambda: layer.add_module("added", torch.nn.Dropout())
    for change in changes:
        change()
        assert_same(run(converted), run(stock))
        assert not any(module.training for module in converted.modules())


def test_a_later_change_of_a_layer_runs_the_stock_forward(pair):
    stock, converted = pair
    for holder in pair:
        body(holder).encoder.layer[0].output.LayerNorm.eps = 1.0
    with pytest.warns(UserWarning, match="eps.*stock forward"):
        assert_same(run(converted), run(stock))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tensor_on_another_device_makes_the_library_move_the_model(pair, in_place, monkeypatch):
    _, converted = pair
    layer, moves = body(converted).encoder.layer[0], []
    layer.register_buffer("added", torch.zeros(2))
    run(converted)
    monkeypatch.setattr(type(converted), "to", lambda self, device: moves.append(device))
    if in_place:
        torch.utils.swap_tensors(layer.added, torch.zeros(2, device="meta"))
    else:
        layer.added = torch.zeros(2, device="meta")
    run(converted)
    assert moves == [torch.device("cpu")]


def test_the_pooler_runs_only_if_a_hook_or_the_library_reads_it(folder, monkeypatch):
    (stock, converted), calls = converted_pair(SentenceTransformer, folder), []
    with monkeypatch.context() as patch:
        patch.setattr(type(body(converted).pooler), "forward", lambda *_: pytest.fail("pooled"))
        run(converted)
    assert body(converted)(torch.tensor([[5, 6]])).pooler_output is not None
    with body(converted).pooler.dense.register_forward_hook(lambda *_: calls.append("hook")):
        run(converted)
    assert calls == ["hook"]
    for holder in stock, converted:
        body(holder).pooler = torch.nn.Softsign()  # Its result has an axis of tokens, as the library's pooling needs.
        holder[0].modality_config = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    assert_same(run(converted), run(stock))


def test_a_pooler_may_be_removed_and_the_model_stays_fused():
    stock, engine = tiny.pair("bert", task=transformers.AutoModel)
    engine.module.pooler, tokens = None, torch.tensor([[5, 6, 7]])
    assert_same(engine(tokens).last_hidden_state, stock(tokens).last_hidden_state)
    assert engine.coverage == "fused" and engine(tokens).pooler_output is None
