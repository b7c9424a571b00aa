"""Gemma: Llama with zero-centred norms, and a scale inside the embedding module."""

from typing import Any

from . import llama
from .family import ModelMap, UnsupportedModel


def describe(model: Any) -> ModelMap:
    if getattr(model.config, "use_bidirectional_attention", None):
        # In transformers its effect depends on the attention implementation and on whether the batch is padded.
        raise UnsupportedModel("use_bidirectional_attention=True is not supported for gemma: set is_causal=False")
    words = model.embed_tokens
    if not hasattr(words, "embed_scale") or words.embed_scale.is_meta:
        raise UnsupportedModel("embed_tokens has no embed_scale value, so this is not a stock, loaded Gemma")
    # The stock module rounds the scale to the weights' dtype: in bf16, sqrt(3072) is 55.5.
    scale = float(words.embed_scale.to(words.weight.dtype))
    return llama.describe(model, zero_centered_norm=True, embedding_scale=scale)
