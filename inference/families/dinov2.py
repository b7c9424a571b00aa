"""DINOv2: ViT's blocks with a layer scale. Its embeddings and its last norm lie outside the module that is fused."""

from functools import partial
from typing import Any

import torch

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec, Sublayer
from .family import Arguments, Family, Stem, activation, linear, multi_head, projections

MODEL_TYPES = ("dinov2",)


def describe(model: Any) -> Family:
    config, blocks = model.config, model.encoder.layer
    width, heads = config.hidden_size, config.num_attention_heads
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)
    scale = partial(NormSpec, kind="no_norm", epsilon=0.0, parameter="lambda1")

    def layer(path: str) -> Layer:
        attention = projections(f"{path}.attention", width, heads, out="o_proj")
        if not hasattr(blocks[0].attention, "q_proj"):  # The names of older releases of transformers.
            qkv = linear(*(f"{path}.attention.attention.{part}" for part in ("query", "key", "value")))
            attention = multi_head(qkv, linear(f"{path}.attention.output.dense"), width, heads)
        return (
            Sublayer(attention, norm(f"{path}.norm1"), out_norm=scale(f"{path}.layer_scale1")),
            Sublayer(mlp(f"{path}.mlp"), norm(f"{path}.norm2"), out_norm=scale(f"{path}.layer_scale2")),
        )

    def mlp(path: str) -> MlpSpec:
        inner = int(width * config.mlp_ratio)
        if not config.use_swiglu_ffn:
            return MlpSpec(linear(f"{path}.fc1"), linear(f"{path}.fc2"), inner, activation(config, "hidden_act"))
        up, down = linear(f"{path}.gate_proj", f"{path}.up_proj"), linear(f"{path}.down_proj")
        if not hasattr(blocks[0].mlp, "gate_proj"):
            up, down = linear(f"{path}.weights_in"), linear(f"{path}.weights_out")
        return MlpSpec(up, down, (int(inner * 2 / 3) + 7) // 8 * 8, "silu", gated=True)

    return Family(
        StackSpec(width, EmbeddingSpec(), tuple(layer(f"encoder.layer.{i}") for i in range(len(blocks))), causal=False),
        "BaseModelOutput",
        body="encoder",
        stem=Stem("hidden_states", _embedded, "layer"),
        ties_last_state=False,
    )


def _embedded(body: Any, arguments: Arguments) -> torch.Tensor:
    return arguments["hidden_states"]
