"""T5, Flan-T5 and mT5: RMSNorms, unscaled attention, and a relative position bias that each stack's layers share."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..spec import (
    AttentionSpec,
    CrossAttentionSpec,
    EmbeddingSpec,
    Layer,
    LogitsSpec,
    MlpSpec,
    NormSpec,
    Op,
    RelativeBias,
    StackSpec,
    Sublayer,
)
from .family import Family, activation, combine_stacks, linear, require

MODEL_TYPES = ("t5", "mt5")


def describe(model: Any) -> Family:
    encoder, decoder = (_stack(model, name) if hasattr(model, name) else None for name in ("encoder", "decoder"))
    if (
        decoder is not None
        and getattr(model.config, "scale_decoder_outputs", False)
        and model.config.model_type == "t5"
    ):
        decoder = replace(decoder, logits=LogitsSpec(scale=model.config.d_model**-0.5))
    return combine_stacks(decoder, encoder=encoder)


def _stack(model: Any, name: str) -> Family:
    body, decodes = getattr(model, name), name == "decoder"
    config = body.config  # Each stack has a copy of its own.
    require(config, is_decoder=decodes)
    norm = partial(NormSpec, kind="rms_norm", epsilon=config.layer_norm_epsilon)
    reach = config.relative_attention_max_distance
    buckets = (
        body.block[0]
        .layer[0]
        .SelfAttention._relative_position_bucket(
            torch.arange(-reach, reach + 1, device="cpu"), not decodes, config.relative_attention_num_buckets, reach
        )
    )
    bias = RelativeBias(f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias", tuple(buckets.tolist()))

    def layer(at: str) -> Layer:
        own, cross, mlp = f"{at}.0.SelfAttention", f"{at}.1.EncDecAttention", f"{at}.{1 + decodes}.DenseReluDense"
        qkv, heads = linear(f"{own}.q", f"{own}.k", f"{own}.v"), config.num_heads
        ops: list[Op] = [AttentionSpec(qkv, linear(f"{own}.o"), heads, heads, config.d_kv, 1.0, relative_bias=bias)]
        if decodes:
            refs = linear(f"{cross}.q"), linear(f"{cross}.k", f"{cross}.v"), linear(f"{cross}.o")
            ops += [CrossAttentionSpec(*refs, heads, heads, config.d_kv, 1.0)]
        up = linear(f"{mlp}.wi_0", f"{mlp}.wi_1") if config.is_gated_act else linear(f"{mlp}.wi")
        kind = activation(config, "dense_act_fn")
        ops += [MlpSpec(up, linear(f"{mlp}.wo"), config.d_ff, kind, bool(config.is_gated_act), overflows_fp16=True)]
        return tuple(Sublayer(op, norm(f"{at}.{place}.layer_norm")) for place, op in enumerate(ops))

    layers = tuple(layer(f"{name}.block.{i}.layer") for i in range(len(body.block)))
    embedding, final_norm = EmbeddingSpec(f"{name}.embed_tokens"), norm(f"{name}.final_layer_norm")
    return Family(
        StackSpec(config.d_model, embedding, layers, decodes, final_norm=final_norm),
        "BaseModelOutputWithPastAndCrossAttentions",
        body=name,
        ignores=("position_ids",),
        may_see_ahead=False,
    )
