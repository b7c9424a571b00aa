"""`accuracy` on quantized checkpoints, alone and against their originals."""

import shutil

import pytest
import torch
import transformers

from inference import from_pretrained
from inference.evaluate import texts
from inference.hf.checkpoint import Checkpoint
from tests.cli import saved
from tests.loading.quantized.checkpoints import SIZES, compressed, quantize

SMALL = ("--samples", 2, "--length", 16)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return the folders of an original and of its 4-bit copy, and the KL divergence of the copy's weights."""
    original = saved.save(tmp_path_factory.mktemp("models") / "original", "llama", **SIZES)
    shutil.copytree(original, copy := original.with_name("copy"))
    stocks = (
        transformers.AutoModelForCausalLM.from_pretrained(original),
        quantize(copy, *compressed("pack-quantized", num_bits=4, group_size=32)),
    )
    ids = saved.tokenizer()(texts.BUILT_IN_TEXT.read_text()[:32], return_tensors="pt").input_ids.view(2, 16)
    p, q = (torch.distributions.Categorical(logits=stock(ids).logits.double()) for stock in stocks)
    return original, copy, torch.distributions.kl_divergence(p, q).mean().item()


def test_a_download_and_our_formats_are_scored_against_the_original(cli, models):
    original, copy, divergence = models
    options = "--original", original, "--dtype", "int8", "--calibrate", "--backends", "stock", "native"
    report = cli("accuracy", "--model", copy, *options, *SMALL, "--json").json()
    assert [(row["weights"], row["backend"], row["dtype"]) for row in report["results"]] == [
        ("original", "stock", "fp32"),
        ("model", "stock", "compressed-tensors"),
        ("model", "native", "compressed-tensors"),
        ("original", "native", "int8"),
    ]
    _, dequantized, download, ours = report["results"]
    assert dequantized["kl"] == pytest.approx(divergence, rel=1e-3)
    assert download["kl"] == pytest.approx(divergence, rel=0.1) and ours["kl"] < divergence / 10
    assert f"{round(download['megabytes'] * 1e6):,} bytes" in download["engine"]
    assert report["passed"] and "verdict" not in download and ours["verdict"] == "pass"


def test_only_the_users_threshold_fails_a_download(cli, models):
    original, copy, divergence = models
    options = "--original", original, "--backends", "native", "--max-kl", divergence / 2
    result = cli("accuracy", "--model", copy, *options, *SMALL)
    assert result.status == 1 and "FAIL: native compressed-tensors (--model): the mean KL" in result.out


@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_without_an_original_the_reference_is_the_dequantized_model(cli, models, packed, tmp_path):
    _, copy, divergence = models
    if packed:
        from_pretrained(copy).save_packed(tmp_path)
        copy = tmp_path
        saved.tokenizer().save_pretrained(copy)
    report = cli("accuracy", "--model", copy, *SMALL, "--layers", "--json").json()
    _, native, fallback = report["results"]
    assert report["passed"] and native["dtype"] == report["quantization"] is not None
    assert fallback["kl"] < native["kl"] < divergence / 20 and native["threshold"] == 0.02
    assert "suggestion" not in native


@pytest.mark.slow
def test_a_packed_folder_is_scored_against_its_original(cli, models, tmp_path):
    original, *_ = models
    from_pretrained(original, dtype="int4").save_packed(tmp_path)
    options = "--original", original, "--dtype", "int4", "--backends", "stock", "native", "--layers"
    _, unpacked, folder, fresh = cli("accuracy", "--model", tmp_path, *options, *SMALL, "--json").json()["results"]
    assert folder["kl"] == fresh["kl"] == pytest.approx(unpacked["kl"], rel=0.1)


def test_padding_of_the_vocabulary_is_left_out_of_the_scores(cli, models, tmp_path):
    cut, *_ = models
    padded = transformers.AutoModelForCausalLM.from_pretrained(cut).requires_grad_(False)
    padded.resize_token_embeddings(padded.config.vocab_size + 30, mean_resizing=False)
    padded.lm_head.weight[-30:] = 10 * padded.lm_head.weight[:30]  # These would win if they counted.
    padded.save_pretrained(tmp_path)
    saved.tokenizer().save_pretrained(tmp_path)
    options = "--original", tmp_path, "--backends", "native", "--json"
    stock, ours = cli("accuracy", "--model", cut, *options, *SMALL).json()["results"]
    assert ours["kl"] < 1e-6 and ours["top1"] == ours["greedy_match"] == 1
    assert ours["perplexity"] == pytest.approx(stock["perplexity"], rel=1e-4)


def other_tokens(folder):
    tokenizer = saved.tokenizer()
    saved.save(folder, "llama", **SIZES)
    tokenizer.add_tokens([f"<extra {index}>" for index in range(10)])
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (
            lambda folder: saved.save(folder, "llama", **SIZES, num_hidden_layers=1),
            "layers.1.self_attn.q_proj.weight is missing",
        ),
        (lambda folder: saved.save(folder, "llama", **SIZES, vocab_size=90), "embed_tokens.weight is [90, 64]"),
        (lambda folder: saved.save(folder, "bert"), "its kind is encoder, not decoder"),
        (other_tokens, "10 of the 111 tokens of its vocabulary"),
    ],
)
def test_another_model_is_refused_as_the_original(cli, models, save, cause, tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("The weights were read"))
    error = cli("accuracy", "--model", models[1], "--original", tmp_path).error()
    assert "is not the original of" in error and cause in error
