"""Qwen2: Llama with a sliding window in chosen layers. Qwen3 adds an RMSNorm on each query and key head."""

from typing import Any

from . import llama, mistral
from .family import ModelMap, UnsupportedModel

_LAYER_TYPES = {"full_attention", "sliding_attention"}


def describe_qwen2(model: Any) -> ModelMap:
    config = model.config
    if unknown := set(config.layer_types) - _LAYER_TYPES:
        raise UnsupportedModel(f"layer_types has {sorted(unknown)}; only {sorted(_LAYER_TYPES)} are supported")
    local = tuple(i for i, kind in enumerate(config.layer_types) if kind == "sliding_attention")
    return llama.describe(model, **(mistral.window(config) | {"local_layers": local} if local else {}))


def describe_qwen3(model: Any) -> ModelMap:
    return llama.with_paths(describe_qwen2(model), query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
