"""DeBERTa-v2 and v3: BERT's blocks, whose scores also pair each query and each key with their relative position."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..spec import DisentangledPositions, Layer, MlpSpec, NormSpec, StackSpec
from . import bert
from .family import Family, UnsupportedModel, activation, linear, multi_head, post_norm, require

MODEL_TYPES = ("deberta-v2",)


def describe(model: Any) -> Family:
    config, width, encoder = model.config, model.config.hidden_size, model.encoder
    heads, terms = config.num_attention_heads, {"c2p", "p2c"} & set(config.pos_att_type or ())
    require(config, conv_kernel_size=0, embedding_size=width, attention_head_size=width // heads)
    if encoder.relative_attention and len(terms) < 2:
        raise UnsupportedModel(f"pos_att_type={config.pos_att_type!r} is not supported: it must have c2p and p2c")
    norm = partial(NormSpec, kind="layer_norm", epsilon=config.layer_norm_eps)
    shared = None
    if encoder.relative_attention:
        table_norm = norm("encoder.LayerNorm") if "layer_norm" in encoder.norm_rel_ebd else None
        shared = DisentangledPositions("encoder.rel_embeddings", table_norm, _buckets(encoder))

    def layer(path: str) -> Layer:
        at, positions = f"{path}.attention.self", shared
        if positions is not None and not getattr(config, "share_att_key", False):
            positions = replace(positions, projection=linear(f"{at}.pos_query_proj", f"{at}.pos_key_proj"))
        qkv, out = linear(*(f"{at}.{part}_proj" for part in ("query", "key", "value"))), f"{path}.attention.output"
        scale = (width // heads * (1 + len(terms))) ** -0.5
        up, down = linear(f"{path}.intermediate.dense"), linear(f"{path}.output.dense")
        return post_norm(
            multi_head(
                qkv,
                linear(f"{out}.dense"),
                width,
                heads,
                scale=scale,
                disentangled=positions,
                masks_padded_queries=True,
            ),
            MlpSpec(up, down, config.intermediate_size, activation(config, "hidden_act")),
            [norm(f"{out}.LayerNorm"), norm(f"{path}.output.LayerNorm")],
        )

    embedding = replace(bert.embedding(config), zeroes_padding=True)
    if model.embeddings.position_embeddings is None:
        embedding = replace(embedding, positions=None)
    if model.embeddings.token_type_embeddings is None:
        embedding = replace(embedding, types=None)
    layers = tuple(layer(f"encoder.layer.{i}") for i in range(len(encoder.layer)))
    stack = StackSpec(width, embedding, layers, causal=False)
    return Family(stack, "BaseModelOutput", packed_sequences=False, ignores=("cache", "past_key_values"))


def _buckets(encoder: Any) -> tuple[int, ...]:
    """Return the table's row for each key slot less query slot, out to where the rows stop changing."""
    reach, middle = encoder.max_relative_positions, encoder.rel_embeddings.weight.shape[0] // 2
    keys, query = (torch.empty(length, 0, device="cpu") for length in (reach + 1, 1))
    ahead = encoder.get_rel_pos(keys, query).flatten()
    rows = (middle + torch.cat([-ahead[1:].flip(0), ahead])).clamp(0, 2 * middle - 1).tolist()
    if rows != sorted(rows, reverse=True) or (rows[0], rows[-1]) != (2 * middle - 1, 0):
        raise UnsupportedModel(
            f"position_buckets={encoder.position_buckets} is not supported with max_relative_positions={reach}: "
            "it must be even, and below twice that"
        )
    return tuple(rows)
