"""ViT: pre-norm blocks over an image's patches."""

from functools import partial
from typing import Any

import torch

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Arguments, Family, Stem, activation, linear, pre_norm, projections

MODEL_TYPES = ("vit",)


def describe(model: Any) -> Family:
    config, heads = model.config, model.config.num_attention_heads
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)
    inner = heads * getattr(config, "head_dim", config.hidden_size // heads)

    def layer(path: str) -> Layer:
        up, down = linear(f"{path}.mlp.fc1"), linear(f"{path}.mlp.fc2")
        return pre_norm(
            projections(f"{path}.attention", inner, heads, out="o_proj"),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
            [norm(f"{path}.layernorm_before"), norm(f"{path}.layernorm_after")],
        )

    layers = tuple(layer(f"layers.{i}") for i in range(len(model.layers)))
    return Family(
        StackSpec(config.hidden_size, EmbeddingSpec(), layers, causal=False, final_norm=norm("layernorm")),
        "BaseModelOutputWithPooling",
        stem=Stem("pixel_values", _embed, "layers"),
        kept=("embeddings", "pooler"),
        ties_last_state=False,
    )


def _embed(body: Any, arguments: Arguments) -> torch.Tensor:
    pixels = arguments["pixel_values"].to(body.embeddings.patch_embeddings.projection.weight.dtype)
    options = {name: arguments.get(name) for name in ("bool_masked_pos", "interpolate_pos_encoding")}
    return body.embeddings(pixels, **options)
