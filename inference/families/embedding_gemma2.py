"""EmbeddingGemma 2's text model: Gemma 4's stack as an encoder, with per-layer embeddings that have no table, and a
projection of the result."""

from dataclasses import replace
from typing import Any

from . import gemma4
from .family import Family, linear

MODEL_TYPES = ("embedding_gemma2_text",)


def describe(model: Any) -> Family:
    stack = gemma4.stack(model, gemma4.layer_inputs(model, "ple."), causal=False, inputs_block="ple_block.")
    stack = replace(stack, project_out=linear("embedding_projection"))
    return Family(stack, output="BaseModelOutput", packed_sequences=False)
