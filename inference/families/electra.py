"""ELECTRA: BERT with no pooler, and embeddings that may be narrower."""

from dataclasses import replace
from typing import Any

from . import bert
from .family import Family, linear

MODEL_TYPES = ("electra",)


def describe(model: Any) -> Family:
    stack = bert.describe(model).stack
    if hasattr(model, "embeddings_project"):
        embedding = replace(stack.embedding, project=linear("embeddings_project"), width=model.config.embedding_size)
        stack = replace(stack, embedding=embedding)
    return Family(stack, "BaseModelOutputWithPastAndCrossAttentions")
