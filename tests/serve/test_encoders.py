"""Embeddings and scores, against sentence-transformers."""

import json

import openai
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, models

from inference.cli import main

from .. import tiny
from . import running
from .running import serving

TEXTS = ["Bread is good.", "a", "So is soup, and so are many other things 😀"]


def encoder(folder, task=transformers.AutoModel, family="bert", **options):
    return running.save(folder, tiny.model(family, task, vocab_size=running.VOCABULARY, **options), chat_template=None)


def sentence_model(folder, mode, family="bert", more=()):
    body = models.Transformer(str(encoder(folder / "body", family=family)), max_seq_length=50)
    SentenceTransformer(modules=[body, models.Pooling(48, pooling_mode=mode), *more]).save(str(folder / "whole"))
    return folder / "whole"


def embed(server, texts, **options):
    return torch.tensor(
        [each.embedding for each in server.openai.embeddings.create(model="tiny", input=texts, **options).data]
    )


def assert_embeds_as(server, folder):
    expected = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True, convert_to_tensor=True)
    torch.testing.assert_close(embed(server, TEXTS), expected)


@pytest.mark.parametrize(("family", "mode"), [("bert", "cls"), ("bert", "max"), ("llama", "lasttoken")])
def test_embeddings_are_pooled_as_the_model_says(family, mode, tmp_path):
    folder = sentence_model(tmp_path, mode, family)
    if family == "llama":  # As published ones are, it is saved with its head.
        running.decoder().save_pretrained(folder)
    with serving(folder) as server:
        assert_embeds_as(server, folder)
        with pytest.raises(openai.BadRequestError, match="at most 50 tokens"):
            embed(server, "x" * 51)


def test_a_packed_folder_keeps_the_pooling_in_its_older_spelling(tmp_path):
    folder = sentence_model(tmp_path, "cls")
    old = {"word_embedding_dimension": 48, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(old))
    assert main(["pack", "--model", str(folder), "--out", str(tmp_path / "packed")]) == 0
    with serving(tmp_path / "packed") as server:
        assert_embeds_as(server, folder)


def test_a_plain_encoder_gives_the_mean(tmp_path):
    with serving(encoder(tmp_path)) as server:
        assert_embeds_as(server, tmp_path)
        one = embed(server, TEXTS[2], encoding_format="float")
        torch.testing.assert_close(embed(server, [running.tokenizer().encode(TEXTS[2])], dimensions=48), one)
        torch.testing.assert_close(embed(server, TEXTS * 200)[2::3], one.expand(200, -1))
        assert server.openai.embeddings.create(model="tiny", input=["ab", "c"]).usage.total_tokens == 3
        for texts, options in ([], {}), ([""], {}), ("a", {"dimensions": 8}), (["a"] * 2049, {}), ("x" * 65, {}):
            with pytest.raises(openai.BadRequestError):
                embed(server, texts, **options)
        with pytest.raises(openai.BadRequestError, match="not a model for /v1/completions"):
            server.complete("Hi")


def test_layers_after_the_pooling_are_refused(tmp_path):
    folder = sentence_model(tmp_path, "mean", more=[models.Dense(48, 8)])
    with pytest.raises(ValueError, match="Dense"), serving(folder):
        pass


def test_a_model_that_embeds_through_its_chat_template_is_refused(tmp_path):
    SentenceTransformer(str(running.save(tmp_path / "body", running.decoder()))).save(str(tmp_path / "whole"))
    with pytest.raises(ValueError, match="chat template"), serving(tmp_path / "whole"):
        pass


def test_rerank(tmp_path):
    folder = encoder(tmp_path, transformers.AutoModelForSequenceClassification, num_labels=1)
    expected = CrossEncoder(str(folder)).rank("Food?", TEXTS, top_k=2)
    with serving(folder) as server:
        body = {"query": "Food?", "documents": TEXTS, "top_n": 2, "return_documents": True}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        assert server.http.post("/v1/rerank", json=body | {"documents": []}).status_code == 400
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (each["corpus_id"], TEXTS[each["corpus_id"]]) for each in expected
    ]
    assert [each["relevance_score"] for each in results] == pytest.approx(
        [each["score"] for each in expected], abs=1e-5
    )
