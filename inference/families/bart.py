"""BART and Marian, which are post-norm, and mBART, which is pre-norm. Positions count slots, padding too."""

from functools import partial
from typing import Any

import torch

from ..batching.packing import Inputs
from ..spec import CrossAttentionSpec, EmbeddingSpec, Layer, MlpSpec, NormSpec, Op, StackSpec, Sublayer
from .family import Family, activation, combine_stacks, linear, projections

MODEL_TYPES = ("bart", "mbart", "marian")

norm = partial(NormSpec, kind="layer_norm", epsilon=1e-5)


def describe(model: Any) -> Family:
    encoder, decoder = (_stack(model, name) if hasattr(model, name) else None for name in ("encoder", "decoder"))
    return combine_stacks(decoder, encoder=encoder)


def layers(model: Any, name: str, norms_first: bool) -> tuple[Layer, ...]:
    """Describe the layers of the "encoder" or the "decoder"."""
    config = model.config
    heads, inner = getattr(config, f"{name}_attention_heads"), getattr(config, f"{name}_ffn_dim")

    def layer(at: str) -> Layer:
        ops: dict[str, Op] = {"self_attn": projections(f"{at}.self_attn", config.d_model, heads)}
        if name == "decoder":
            size = config.d_model // heads
            q, k, v, out = (f"{at}.encoder_attn.{part}_proj" for part in ("q", "k", "v", "out"))
            ops["encoder_attn"] = CrossAttentionSpec(
                linear(q), linear(k, v), linear(out), heads, heads, size, size**-0.5
            )
        ops["final"] = MlpSpec(
            linear(f"{at}.fc1"), linear(f"{at}.fc2"), inner, activation(config, "activation_function")
        )
        norms = ((op, norm(f"{at}.{part}_layer_norm")) for part, op in ops.items())
        return tuple(Sublayer(op, pre_norm=each) if norms_first else Sublayer(op, post_norm=each) for op, each in norms)

    return tuple(layer(f"{name}.layers.{i}") for i in range(len(getattr(model, name).layers)))


def _stack(model: Any, name: str) -> Family:
    body, kind, decodes = getattr(model, name), model.config.model_type, name == "decoder"
    embedding = EmbeddingSpec(
        f"{name}.embed_tokens",
        positions=f"{name}.embed_positions",
        scale=float((body if kind == "marian" else body.embed_tokens).embed_scale),
        norm=None if kind == "marian" else norm(f"{name}.layernorm_embedding"),
    )
    final_norm = norm(f"{name}.layer_norm") if kind == "mbart" else None
    return Family(
        StackSpec(
            model.config.d_model, embedding, layers(model, name, kind == "mbart"), decodes, final_norm=final_norm
        ),
        "BaseModelOutputWithPastAndCrossAttentions" if decodes else "BaseModelOutput",
        body=name,
        positions=partial(_positions, getattr(body.embed_positions, "offset", 0)),
        ignores=("position_ids",),
        may_see_ahead=False,
        scales_embeddings=decodes and kind == "marian",
        logits_bias="final_logits_bias",
    )


def _positions(unused_rows: int, inputs: Inputs) -> torch.Tensor:
    return torch.arange(inputs.past, inputs.past + inputs.length, device="cpu") + unused_rows
