"""The server and sentence-transformers on multimodal checkpoints."""

import openai
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from inference import from_pretrained, init_inference

from ..serve import running
from ..serve.test_encoders import TEXTS, embed, pack, stock_vectors
from . import models
from .models import IMAGE, quick


@quick(["gemma4", "qwen3_5"], "gemma4")
def test_a_decoder_is_served_on_the_scheduler(kind, tmp_path):
    stock = models.model(kind, vocab_size=running.VOCABULARY, vocab_size_per_layer_input=running.VOCABULARY)
    with running.serving(running.save(tmp_path, stock)) as server:
        assert server.complete("Hi", max_tokens=5).choices[0].text == running.stock_text(stock, "Hi", 5)
        assert server.served.engine._runner.decode_steps and server.chat("Hi", max_tokens=2).usage.completion_tokens
        if kind == "gemma4":
            with pytest.raises(openai.BadRequestError, match="a placeholder for an image"):
                server.complete([5, IMAGE])


def test_an_embedder_matches_sentence_transformers(tmp_path, monkeypatch):
    # The model's own processor needs torchvision.
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", transformers.AutoTokenizer.from_pretrained)
    body = running.save(tmp_path / "body", models.model("embedding_gemma2", vocab_size=running.VOCABULARY))
    folder = tmp_path / "whole"
    modules = [Transformer(str(body), max_seq_length=60), Pooling(24, "mean"), Normalize()]
    SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)
    expected, packed = stock_vectors(folder), pack(folder, tmp_path / "packed")
    converted = init_inference(SentenceTransformer(str(folder), local_files_only=True))
    for engine in converted, from_pretrained(packed, model_class=SentenceTransformer):
        assert engine.coverage == "fused"
        torch.testing.assert_close(engine.encode(TEXTS, convert_to_tensor=True), expected)
    with running.serving(folder) as server:
        torch.testing.assert_close(embed(server, TEXTS), expected)
