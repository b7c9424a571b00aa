"""GPT-J: one norm feeds both the attention and the MLP, and RoPE pairs neighbouring channels."""

from functools import partial
from typing import Any

from ..spec import EmbeddingSpec, Layer, MlpSpec, NormSpec, RopeSpec, StackSpec
from .family import Family, UnsupportedModel, activation, linear, multi_head, pre_norm

MODEL_TYPES = ("gptj",)


def describe(model: Any) -> Family:
    config, width = model.config, model.config.n_embd
    if not config.rotary_dim:
        raise UnsupportedModel(f"rotary_dim={config.rotary_dim!r} is not supported for gptj: give RoPE's channels")
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_epsilon)

    def layer(path: str) -> Layer:
        qkv, out = linear(*(f"{path}.attn.{part}_proj" for part in "qkv")), linear(f"{path}.attn.out_proj")
        up, down = linear(f"{path}.mlp.fc_in"), linear(f"{path}.mlp.fc_out")
        return pre_norm(
            multi_head(qkv, out, width, config.n_head, rope=0),
            MlpSpec(up, down, config.n_inner or 4 * width, activation(config, "activation_function")),
            [norm(f"{path}.ln_1")] * 2,
            parallel=True,
        )

    layers = tuple(layer(f"h.{i}") for i in range(len(model.h)))
    ropes = (RopeSpec.plain(config.rotary_dim, 10000.0, interleaved=True),)
    stack = StackSpec(width, EmbeddingSpec("wte"), layers, ropes=ropes, final_norm=norm("ln_f"))
    return Family(stack, types_are_tokens=True)
