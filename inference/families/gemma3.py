"""Gemma 3's text model: Gemma 2 with QK norms instead of the score cap, and a rotary embedding per layer type."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec
from . import gemma, gemma2, llama, qwen2, rope
from .family import Family, UnsupportedModel

MODEL_TYPES = ("gemma3_text",)


def describe(model: Any) -> Family:
    ropes, causal = rope.by_layer_type(model.rotary_emb, model.config), not model.config.use_bidirectional_attention
    return gemma2.with_attention(model, _attention, ropes=ropes, causal=causal, always_caches=True)


def _attention(model: Any, layer: int) -> AttentionSpec:
    config, spec = model.config, qwen2.attention(model, layer)
    if spec.window and config.use_bidirectional_attention:
        # Releases differ on whether the config counts the token itself. The module always does.
        spec = replace(spec, window=spec.window - (model.layers[layer].self_attn.sliding_window == spec.window))
        if not spec.window:
            raise UnsupportedModel(f"sliding_window={config.sliding_window} leaves a token no neighbours")
    norm, table = llama.qk_norm(model, layer, gemma.norm), rope.index(config, config.layer_types[layer])
    return replace(spec, scale=config.query_pre_attn_scalar**-0.5, qk_norm=norm, rope=table)
