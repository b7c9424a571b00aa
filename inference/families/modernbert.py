"""ModernBERT: a pre-norm encoder with a gated MLP, two-sided windows and a rotary embedding for each kind of layer."""

from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from . import rope
from .family import Family, activation, is_sliding, linear, multi_head, pre_norm, window

MODEL_TYPES = ("modernbert",)


def describe(model: Any) -> Family:
    config, width = model.config, model.config.hidden_size
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.norm_eps)

    def layer(i: int) -> Layer:
        qkv, out, up, down = (linear(f"layers.{i}.{name}") for name in ("attn.Wqkv", "attn.Wo", "mlp.Wi", "mlp.Wo"))
        kind = model.layers[i].attention_type
        window_size = window(config, "sliding_window") if is_sliding(kind) else 0
        return pre_norm(
            multi_head(qkv, out, width, config.num_attention_heads, window=window_size, rope=rope.index(config, kind)),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_activation"), gated=True),
            [norm(f"layers.{i}.attn_norm") if i else None, norm(f"layers.{i}.mlp_norm")],
        )

    embedding = EmbeddingSpec("embeddings.tok_embeddings", norm=norm("embeddings.norm"))
    layers, ropes = tuple(map(layer, range(len(model.layers)))), rope.by_layer_type(model.rotary_emb, config)
    stack = StackSpec(width, embedding, layers, causal=False, ropes=ropes, final_norm=norm("final_norm"))
    return Family(stack, "BaseModelOutput", packed_sequences=False)
