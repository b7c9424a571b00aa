"""The config's `draft_model`, as users meet it: by name or converted, in the commands, the server and a pickle."""

import gc
import json
import pickle
import weakref

import pytest
import torch
import transformers

from inference import InferenceConfig, from_pretrained, init_inference
from inference.engine.draft_costs import DraftCosts
from inference.engine.draft_passes import DraftPasses

from .. import tiny
from ..cli import saved
from ..cli.conftest import cli  # noqa: F401
from ..multimodal import models
from ..serve.running import serving
from .compare import assert_same, ids


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Make drafts cheap, since a tiny model's times say nothing, and collect the draft model's calls."""
    calls, guess = [], DraftPasses.guess
    monkeypatch.setattr(DraftCosts, "step_cost", lambda costs, rows: 1 + 0.02 * rows)
    monkeypatch.setattr(DraftCosts, "pass_cost", lambda costs, rows: 0.02)
    monkeypatch.setattr(DraftPasses, "guess", lambda *args: calls.append(len(args[1])) or guess(*args))
    return calls


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafts")
    saved.save(root / "model", "llama", chat_template=saved.CHAT_TEMPLATE)
    from_pretrained(root / "model", dtype="int8", calibrate=False).save_packed(root / "packed")
    return root


@pytest.mark.parametrize(("name", "dtype"), [("model", "int4"), ("packed", "int8")])
def test_a_named_draft_model_is_int4_unless_it_is_packed(name, dtype, folders, passes, tmp_path):
    engine, prompt = from_pretrained(folders / "model", draft_model=folders / name), ids(2, 5)
    assert engine._runner.draft_model.runner.model.store.precision.weights.name == dtype
    stock = transformers.AutoModelForCausalLM.from_pretrained(folders / "model")
    assert_same(engine.generate(prompt, max_new_tokens=20), stock.generate(prompt, max_new_tokens=20))
    assert 2 in passes and "drafts with a draft model" in repr(engine)
    engine.save_packed(tmp_path / "again")
    assert from_pretrained(tmp_path / "again")._runner.draft_model is None
    assert json.loads(engine.inference_config.model_dump_json())["draft_model"] == str(folders / name)


def test_a_pickle_carries_the_draft_model(passes):
    stock, draft = tiny.pair("llama")
    engine, prompt = pickle.loads(pickle.dumps(init_inference(tiny.model("llama"), draft_model=draft))), ids(1, 5)
    assert_same(engine.generate(prompt, max_new_tokens=9), stock.generate(prompt, max_new_tokens=9))
    assert passes and engine._runner.draft_model.runner is engine.inference_config.draft_model._runner


def test_an_assistant_takes_the_draft_models_place_for_one_call_and_is_not_kept(passes):
    engine, assistant = init_inference(tiny.model("llama"), draft_model=tiny.pair("gpt2")[1]), tiny.pair("llama")[1]
    engine.generate(ids(1, 5), max_new_tokens=9, assistant_model=assistant)
    assert passes and "sampler" not in vars(engine._runner.draft_model.runner)
    runner = weakref.ref(assistant._runner)
    del assistant
    gc.collect()
    assert runner() is None


def test_without_speculation_the_draft_model_is_not_loaded():
    assert (
        init_inference(tiny.model("llama"), draft_model="/no/such/model", speculate=False)._runner.draft_model is None
    )


def test_a_vocabulary_may_be_padded_differently(passes):
    sizes = [{"vocab_size": size, "eos_token_id": None} for size in (1000, 1008)]
    for own, other in sizes, sizes[::-1]:
        engine = init_inference(tiny.model("llama", **own), draft_model=tiny.pair("llama", **other)[1])
        request = {"input_ids": torch.tensor([[5, own["vocab_size"] - 1]]), "max_new_tokens": 20}
        assert_same(engine.generate(**request), tiny.model("llama", **own).generate(**request))
    assert passes


def test_the_draft_model_reads_only_the_text_of_a_prompt_with_images(monkeypatch):
    stock, request = models.model("smolvlm"), models.with_images("smolvlm") | {"max_new_tokens": 12}
    draft, contexts, guess = (
        tiny.pair("llama", vocab_size=stock.config.text_config.vocab_size)[1],
        [],
        DraftPasses.guess,
    )
    monkeypatch.setattr(DraftPasses, "guess", lambda *args: contexts.append(args[1][0].context) or guess(*args))
    expected = stock.generate(**request)
    assert torch.equal(init_inference(stock, draft_model=draft).generate(**request), expected)
    text = [token for token in expected[0].tolist() if token not in (models.IMAGE, 0)]  # 0 is padding.
    assert len(text) < expected.shape[1] and contexts[0].tokens == text[: len(contexts[0].tokens)]


def test_what_cannot_draft_is_refused_and_the_model_is_left_as_it_was(folders, tmp_path):
    tiny.model("llama", vocab_size=90).save_pretrained(tmp_path / "smaller")
    saved.save(tmp_path / "bert", "bert")
    saved.save(tmp_path / "shuffled", "llama")
    tokenizer = json.loads((path := tmp_path / "shuffled" / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(zip(vocabulary, reversed(vocabulary.values()), strict=True))
    path.write_text(json.dumps(tokenizer))
    model = transformers.AutoModelForCausalLM.from_pretrained(folders / "model")
    for draft, message in [
        (tmp_path / "smaller", r"smaller' cannot be used: .* vocabulary of \d+ tokens, and has 90"),
        (tmp_path / "shuffled", r"vocabulary, and \d+ of its tokens differ"),
        (tmp_path / "bert", "must be a decoder"),
        (tmp_path / "missing", "missing' cannot be used"),
        (tiny.pair("llama", vocab_size=90)[1], "vocabulary"),
        (tiny.model("llama"), "convert it with init_inference"),
    ]:
        with pytest.raises(ValueError, match=message):
            init_inference(model, draft_model=draft)
    assert "generate" not in vars(model)
    with pytest.raises(ValueError, match="needs a decoder"):
        init_inference(tiny.model("bert"), draft_model=folders / "packed")
    with pytest.raises(ValueError, match="a model's id, a path or a converted model"):
        InferenceConfig(draft_model=" ")


def test_the_commands_draft(cli, folders, passes, tmp_path):  # noqa: F811
    options = "--model", folders / "model", "--draft-model", folders / "packed", "--max-new-tokens", 8
    expected = saved.stock_text(folders / "model", "Q:Why? A:", 8)
    assert cli("generate", *options, "--prompt", "Why?").out.startswith(expected) and passes
    passes.clear()
    (tmp_path / "in.txt").write_text("Why?\nHow?\n")
    assert cli("generate", *options, "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl").status == 0
    assert expected in json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0]).values() and passes


def test_the_server_drafts(folders, passes):
    with serving(folders / "model", draft_model=folders / "packed") as server:
        assert server.complete("A", max_tokens=20).choices[0].text == saved.stock_text(folders / "model", "A", 20)
    assert passes
