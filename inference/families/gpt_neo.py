"""GPT-Neo: unscaled scores, and a window in the layers that are marked local."""

from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, StackSpec
from .family import Family, activation, linear, multi_head, pre_norm, window

MODEL_TYPES = ("gpt_neo",)


def describe(model: Any) -> Family:
    config, width = model.config, model.config.hidden_size
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_epsilon)

    def layer(i: int) -> Layer:
        path = f"h.{i}.attn.attention"
        qkv, out = linear(*(f"{path}.{part}_proj" for part in "qkv")), linear(f"{path}.out_proj")
        up, down = linear(f"h.{i}.mlp.c_fc"), linear(f"h.{i}.mlp.c_proj")
        window_size = window(config, "window_size") if model.h[i].attn.attention_type == "local" else 0
        return pre_norm(
            multi_head(qkv, out, width, config.num_heads, scale=1.0, window=window_size),
            MlpSpec(up, down, config.intermediate_size or 4 * width, activation(config, "activation_function")),
            [norm(f"h.{i}.ln_1"), norm(f"h.{i}.ln_2")],
        )

    layers = tuple(map(layer, range(len(model.h))))
    stack = StackSpec(width, EmbeddingSpec("wte", positions="wpe"), layers, final_norm=norm("ln_f"))
    return Family(stack, types_are_tokens=True, always_causal=True)
