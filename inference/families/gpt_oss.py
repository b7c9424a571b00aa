"""gpt-oss: attention with sinks and a window in some layers, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from ..spec import AttentionSpec, MlpSpec, MoeSpec, Ref
from ..spec.mlp import ClampedSwiglu
from . import llama
from .family import Family, is_sliding, linear, vector, window

MODEL_TYPES = ("gpt_oss",)


def describe(model: Any) -> Family:
    return llama.describe(model, attention=_attention, mlp=_moe, output="MoeModelOutputWithPast")


def _attention(model: Any, layer: int) -> AttentionSpec:
    size = window(model.config, "sliding_window") if is_sliding(model.config.layer_types[layer]) else 0
    sinks = vector(f"layers.{layer}.self_attn", "sinks")
    return replace(llama.attention(model, layer), window=size, sinks=sinks)


def _moe(model: Any, layer: int) -> MoeSpec:
    config, path, experts = model.config, f"layers.{layer}.mlp", model.layers[layer].mlp.experts

    def parameter(name: str, transposed: bool = False) -> Ref:
        return Ref((f"{path}.experts",), transposed, parameter=name, bias=False)

    up, down = parameter("gate_up_proj", transposed=True), parameter("down_proj", transposed=True)
    return MoeSpec(
        linear(f"{path}.router"),
        MlpSpec(up, down, config.intermediate_size, "silu", gated=True),
        config.num_local_experts,
        config.num_experts_per_tok,
        normalize=True,  # A softmax of the chosen logits alone is the same.
        interleaved=True,
        biases=(parameter("gate_up_proj_bias"), parameter("down_proj_bias")),
        swiglu=ClampedSwiglu(experts.alpha, experts.limit),
    )
