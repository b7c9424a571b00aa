"""GPT-2: learned positions, and matrices stored transposed."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, Ref, StackSpec
from .family import Family, activation, multi_head, pre_norm, require

MODEL_TYPES = ("gpt2",)


def describe(model: Any) -> Family:
    config, width = model.config, model.config.n_embd
    require(config, add_cross_attention=False)
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_epsilon)

    def layer(i: int) -> Layer:
        names = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
        qkv, out, up, down = (Ref((f"h.{i}.{name}",), transposed=True) for name in names)
        attention = multi_head(qkv, out, width, config.n_head)
        scale = attention.scale if config.scale_attn_weights else 1.0
        return pre_norm(
            replace(attention, scale=scale / (i + 1) if config.scale_attn_by_inverse_layer_idx else scale),
            MlpSpec(up, down, config.n_inner or 4 * width, activation(config, "activation_function")),
            [norm(f"h.{i}.ln_1"), norm(f"h.{i}.ln_2")],
        )

    layers = tuple(map(layer, range(len(model.h))))
    stack = StackSpec(width, EmbeddingSpec("wte", positions="wpe"), layers, final_norm=norm("ln_f"))
    return Family(stack, "BaseModelOutputWithPastAndCrossAttentions", types_are_tokens=True)
