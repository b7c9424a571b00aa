import json
import math
import os

import pytest
import torch
import transformers

from inference import from_pretrained
from inference.engine.sampler import Sampler
from inference.evaluate import lambada, texts
from inference.hf.conversion.origin import Origin
from inference.ops.plan.sample_batch import Sample
from scripts import accuracy as matrix
from tests import tiny
from tests.cli import saved

SMALL = ("--samples", 2, "--length", 16)


def by_name(report):
    return {f"{row['backend']} {row['dtype']}": row for row in report["results"]}


def inject_fault(monkeypatch, name, change):
    """Inject a fault: build our engines, but not the reference model, from a changed weight."""
    real = Origin.weights

    def faulty(origin, entries):
        change(origin.model.get_parameter(name))
        return real(origin, entries)

    monkeypatch.setattr(Origin, "weights", faulty)


def test_decoder_figures_match_their_formulas(cli, gpt2):
    result = cli("accuracy", "--model", gpt2, *SMALL, "--dtype", "fp32", "bf16", "--json")
    rows = by_name(result.json())
    assert result.status == 0 and "DS_KI_FALLBACK" not in os.environ
    assert list(rows) == ["stock fp32", "native fp32", "fallback fp32", "stock bf16", "native bf16", "fallback bf16"]
    for name, backend in {"native fp32": "cpu", "fallback fp32": "torch"}.items():
        assert f"backend={backend}" in rows[name]["engine"]
        assert abs(rows[name]["kl"]) < 1e-9 and rows[name]["top1"] == rows[name]["greedy_match"] == 1

    ids = saved.tokenizer()(texts.BUILT_IN_TEXT.read_text()[:32], return_tensors="pt").input_ids.view(2, 16)
    exact = transformers.AutoModelForCausalLM.from_pretrained(gpt2)(ids, labels=ids)
    rounded = transformers.AutoModelForCausalLM.from_pretrained(gpt2, dtype=torch.bfloat16)
    logits = torch.cat([rounded(row[None]).logits for row in ids]).double()
    p, q = (torch.distributions.Categorical(logits=values) for values in (exact.logits.double(), logits))
    assert rows["stock fp32"]["perplexity"] == pytest.approx(exact.loss.exp().item(), rel=1e-5)
    assert rows["stock bf16"]["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3)
    assert rows["stock bf16"]["top1"] == (logits.argmax(-1) == exact.logits.argmax(-1)).double().mean().item()


@pytest.mark.parametrize("family", ["gpt_neo", "opt", "bloom", "cohere"])
def test_lambada_in_batches_matches_one_passage_at_a_time(cli, tmp_path, monkeypatch, family):
    monkeypatch.setattr(lambada, "_BATCH_TOKENS", 70)
    model, tokenizer = tiny.model(family), saved.tokenizer()
    texts = ["A b", "Some longer words", "x y z", "The end of it all", "ab cd", "long " * 20 + "end", "not scored"]

    def last_word(text):
        ids = tokenizer(text, return_tensors="pt").input_ids[:, 0 if family == "bloom" else -65 :]
        n = len(text) - text.rindex(" ")
        return model(ids[:, :-1]).logits[0, -n:].double().log_softmax(-1), ids[0, -n:]

    scored = [last_word(text) for text in texts[:6]]
    negative_log_likelihood = -sum(scores.gather(1, target[:, None]).sum().item() for scores, target in scored)
    path = tmp_path / "passages.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = ("--lambada", path, "--limit", 6, "--backends", "native", "--json")
    report = cli("accuracy", "--model", saved.save(tmp_path / "model", family), *SMALL, *options).json()
    stock, native = report["results"]
    assert report["lambada_passages"] == 6 and "lambada_accuracy" not in stock
    assert native["lambada_perplexity"] == pytest.approx(math.exp(negative_log_likelihood / 6), rel=1e-4)


def test_a_lambada_passage_needs_every_target_token():
    model, tokenizer = tiny.model("gpt2"), saved.tokenizer()
    first, second = saved.tokenizer().batch_decode(
        model.generate(torch.tensor([[20, 30]]), max_new_tokens=2)[0, 2:, None]
    )
    context, wrong = tokenizer.decode([20, 30]), "a" if second != "a" else "b"
    pairs = [(context, first + second), (context, first + wrong), (context, first), (context, first + wrong + first)]
    assert lambada.Lambada(tokenizer, pairs, 64).score(model, "")["lambada_accuracy"] == 0.5


def test_encoder_cosine_matches_unpadded_passages(cli, bert, tmp_path):
    texts = ["One", "A second, longer passage", "Third"]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    report = cli("accuracy", "--model", bert, "--text", tmp_path / "a.txt", "--dtype", "fp32", "fp16", "--json").json()

    def pooled(dtype):
        model = transformers.AutoModel.from_pretrained(bert, dtype=dtype)
        inputs = [saved.tokenizer()(text, return_tensors="pt").input_ids for text in texts]
        return torch.cat([model(ids)[0].double().mean(1) for ids in inputs])

    lowest = torch.cosine_similarity(pooled(torch.float32), pooled(torch.float16)).min().item()
    rows = by_name(report)
    assert report["passed"] and report["sample"] == "3 passages"
    assert 1 - rows["stock fp16"]["cosine"] == pytest.approx(1 - lowest, rel=0.5)
    assert rows["native fp32"]["cosine"] > 1 - 1e-10 and rows["native fp32"]["label_agreement"] == 1


@pytest.mark.parametrize("task", ["MaskedLM", "TokenClassification", "QuestionAnswering", "MultipleChoice", None])
def test_accuracy_passes_for_every_encoder_head(cli, tmp_path, task):
    saved.save(tmp_path, "roberta", getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel"))
    report = cli("accuracy", "--model", tmp_path, "--samples", 2, "--backends", "native", "--json").json()
    labels = None if task in ("MultipleChoice", None) else 1
    assert report["passed"] and report["results"][1].get("label_agreement") == labels


def test_a_fault_fails_and_the_layers_option_locates_it(cli, gpt2, monkeypatch, tmp_path):
    inject_fault(monkeypatch, "transformer.h.1.mlp.c_proj.weight", lambda weight: weight.mul_(1.1))
    arguments = ("accuracy", "--model", gpt2, *SMALL, "--backends", "native")
    result = cli(*arguments, "--layers", "--plot", tmp_path / "layers.png")
    assert result.status == 1 and str(gpt2) in result.out
    assert "FAIL: native fp32: the mean KL divergence" in result.out and "error enters at layer 1" in result.out
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
    assert cli(*arguments, "--max-kl", 1).status == 0


def test_a_fault_in_an_encoder_fails(cli, bert, monkeypatch):
    inject_fault(monkeypatch, "bert.encoder.layer.0.output.dense.weight", torch.Tensor.neg_)
    result = cli("accuracy", "--model", bert, "--backends", "native")
    assert result.status == 1 and "the lowest pooled cosine" in result.out


def test_nan_fails_and_is_still_json(cli, gpt2, monkeypatch):
    inject_fault(monkeypatch, "transformer.ln_f.bias", lambda bias: bias.fill_(math.nan))
    result = cli("accuracy", "--model", gpt2, *SMALL, "--backends", "native", "--layers", "--json")
    assert result.status == 1 and result.json()["results"][1]["kl"] is None


def test_a_fault_in_decoding_alone_fails(cli, gpt2, monkeypatch):
    real = Sampler.results
    monkeypatch.setattr(
        Sampler, "results", lambda self: [Sample((token + 1) % tiny.VOCABULARY) for token, _ in real(self)]
    )
    result = cli("accuracy", "--model", gpt2, *SMALL, "--backends", "native")
    assert result.status == 1 and "greedy decoding chose" in result.out


def test_the_fallback_flag_leaves_native_out(cli, gpt2, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "True")
    assert list(by_name(cli("accuracy", "--model", gpt2, *SMALL, "--json").json())) == ["stock fp32", "fallback fp32"]
    assert "DS_KI_FALLBACK" in cli("accuracy", "--model", gpt2, "--backends", "native").error()


def test_progress_shows_on_a_terminal(cli, gpt2, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = cli("accuracy", "--model", gpt2, *SMALL, "--backends", "native", "--json")
    assert "native fp32" in result.err and result.json()["passed"]


def test_the_matrix_script_reports_every_model_and_dtype(cli, chat, bert):
    result = cli("--models", chat, bert, "--backends", "native", *SMALL, entry=matrix.main)
    assert result.status == 0 and result.out.count("### ") == 2
    assert all(result.out.count(f"| native | {dtype} |") == 2 for dtype in ("fp32", "fp16", "bf16", "int8"))


@pytest.mark.parametrize(("kind", "measure"), [("chat", "kl"), ("bert", "cosine")])
def test_per_module_errors_sum_to_the_measured_error(cli, request, kind, measure):
    options = (
        "--dtype",
        "int8",
        "--backends",
        "native",
        "--layers",
        "--samples",
        4 if kind == "chat" else 16,
        "--length",
        60,
        "--json",
    )
    row = cli("accuracy", "--model", request.getfixturevalue(kind), *options).json()["results"][1]
    measured = row["kl"] if measure == "kl" else 1 - row["cosine"]
    assert 0.4 < sum(row["module_errors"].values()) / measured < 1.6


def test_the_layers_option_suggests_the_right_keep_precision_pattern(cli, tmp_path):
    model = tiny.model("llama", num_hidden_layers=12)
    model.model.layers[7].self_attn.o_proj.weight[:, ::12] *= 200  # Large columns that meet small inputs.
    model.model.layers[7].self_attn.v_proj.weight[::12] /= 200
    model.save_pretrained(tmp_path), saved.tokenizer().save_pretrained(tmp_path)
    request = ("accuracy", "--model", tmp_path, *SMALL, "--dtype", "int8", "--backends", "native", "--max-kl", 9)
    request += ("--no-calibrate",)  # Calibration would balance those columns.
    text = cli(*request, "--layers").out
    assert "the most error enters at layer 7" in text
    patterns = json.loads(text.partition("keep_precision=")[2])
    before, after = (
        cli(*request, "--json", *more).json()["results"][1] for more in ([], ["--keep-precision", *patterns])
    )
    assert patterns[0] == "model.layers.7.self_attn.o_proj" and after["kl"] < before["kl"] / 2


def test_a_reranker_is_judged_on_its_scores(cli, tmp_path, monkeypatch):
    model = tiny.model("bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    model.save_pretrained(tmp_path), saved.tokenizer().save_pretrained(tmp_path)
    request = ("accuracy", "--model", tmp_path, "--backends", "native", "--json")
    row = cli(*request, "--layers").json()["results"][1]
    assert row["score_error"] < 1e-4 and row["order_agreement"] == 1 and row["verdict"] == "pass"
    inject_fault(monkeypatch, "bert.pooler.dense.weight", torch.Tensor.neg_)  # The hidden states stay right.
    row = cli(*request).json()["results"][1]
    assert row["cosine"] > 1 - 1e-9 and row["order_agreement"] < 0.5 and "a score is off" in row["failure"]
    assert cli(*request, "--max-score-error", 99).status == cli(*request, "--min-cosine", 0.9).status == 0


def test_an_int8_cache_is_scored_and_judged_as_int8(cli, gpt2):
    row = cli("accuracy", "--model", gpt2, *SMALL, "--kv-dtype", "int8", "--json").json()["results"][1]
    assert row["kl"] > 1e-6 and row["verdict"] == "pass"


@pytest.mark.parametrize(("family", "mode"), [("bert", "cls"), ("gpt2", "lasttoken")])
def test_an_embedder_is_judged_by_its_own_vectors_on_varied_text(family, mode, cli, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    body = Transformer(str(saved.save(tmp_path / "body", family, transformers.AutoModel)))
    stock, folder = SentenceTransformer(modules=[body, Pooling(48, mode), Dense(48, 8)]), tmp_path / "whole"
    stock.save(str(folder), create_model_card=False)
    if family == "gpt2":  # As many published decoder embedders are, it is saved with its LM head.
        tiny.model(family).save_pretrained(folder)
    report = cli("accuracy", "--model", folder, "--dtype", "int4", "--backends", "native", "--layers", "--json").json()

    passages = texts.passages(texts.BUILT_IN_TEXT) + texts.passages(texts.ENCODER_TEXT)
    engine = from_pretrained(folder, model_class=SentenceTransformer, dtype="int4")
    lowest = stock.similarity_pairwise(stock.encode(passages), engine.encode(passages)).min().item()
    row = by_name(report)["native int4"]
    assert 1 - row["cosine"] == pytest.approx(1 - lowest, rel=0.01) and row["threshold"] == 0.99
    assert report["passed"] == (lowest >= 0.99)
