"""DINOv3: DINOv2's blocks, with a rotary embedding on the patches. Its base model is the stack of blocks alone."""

from functools import partial
from typing import Any

import torch

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, RopeSpec, StackSpec, Sublayer
from .family import Arguments, Family, Stem, activation, linear, projections
from .rope import given_cos_sin

MODEL_TYPES = ("dinov3_vit",)


def describe(model: Any) -> Family:
    config = model.config
    width, heads = config.hidden_size, config.num_attention_heads
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)
    scale = partial(NormSpec, kind="no_norm", epsilon=0.0, parameter="lambda1")

    def layer(at: str) -> Layer:
        attention = projections(f"{at}.attention", width, heads, out="o_proj", rope=0)
        up = linear(*[f"{at}.mlp.gate_proj"] * config.use_gated_mlp, f"{at}.mlp.up_proj")
        down, act = linear(f"{at}.mlp.down_proj"), activation(config, "hidden_act")
        mlp = MlpSpec(up, down, config.intermediate_size, act, gated=config.use_gated_mlp)
        return (
            Sublayer(attention, norm(f"{at}.norm1"), out_norm=scale(f"{at}.layer_scale1")),
            Sublayer(mlp, norm(f"{at}.norm2"), out_norm=scale(f"{at}.layer_scale2")),
        )

    layers = tuple(layer(f"layer.{i}") for i in range(len(model.layer)))
    stack = StackSpec(width, EmbeddingSpec(), layers, causal=False, ropes=(RopeSpec.given(width // heads),))
    return Family(
        stack, "BaseModelOutput", stem=Stem("hidden_states", _embedded, "layer", _cos_sin), ties_last_state=False
    )


def _embedded(body: Any, arguments: Arguments) -> torch.Tensor:
    return arguments["hidden_states"]


def _cos_sin(arguments: Arguments) -> torch.Tensor:
    """The class token and the registers come before the patches, and are not rotated."""
    rows, length, _ = arguments["hidden_states"].shape
    patches = given_cos_sin(arguments["position_embeddings"])
    identity = torch.tensor([1.0, 0.0]).repeat_interleave(patches.shape[1] // 2).to(patches)
    return torch.cat([identity.expand(length - len(patches), -1), patches]).repeat(rows, 1)
